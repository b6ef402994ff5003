"""The file in which a trial leaves its weights: the user's model, or under LoRA only the tensors that changed."""

from collections import ChainMap
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from ortsweep.ir.adapters import Read
from ortsweep.ir.edit import NEWEST_IR_VERSION, OPSET, declare
from ortsweep.ir.hollow import hollow, values_of
from ortsweep.ir.model_file import (
    Weights,
    initializers_in,
    read_delivered,
    read_weights,
    weight_names,
    write_model,
    write_with_weights,
)
from ortsweep.ir.program import INFERENCE_MODEL, Program


def write_trained(artifacts: Path, program: Program, changed: Collection[str], weights: Weights, path: Path) -> None:
    """Writes a trial's weights. `weights` yields those in `changed`, and all others are still the initial ones."""
    if not program.adapters:
        write_with_weights(artifacts / INFERENCE_MODEL, program, weights, path)
        return
    # A graph that only returns its initializers, so that the file is read, copied and kept as any model is.
    shapes = {name: shape for name, shape in program.shapes.items() if name in changed and 0 not in shape}
    nodes = [helper.make_node("Identity", [name], [f"{name}/value"]) for name in shapes]
    outputs = [declare(f"{name}/value", np.float32, shape) for name, shape in shapes.items()]
    graph = helper.make_graph(nodes, "adapters", [], outputs, [hollow(*each) for each in shapes.items()])
    model = helper.make_model(graph, ir_version=NEWEST_IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])
    write_model(model, path, weights)


def read_trained(artifacts: Path, program: Program, path: Path) -> dict[str, np.ndarray]:
    """Returns all of the program's weights, as the trial that wrote `path` left them. Large ones are mapped."""
    files = [path, artifacts / INFERENCE_MODEL] if program.adapters else [path]
    return dict(ChainMap(*(read_weights(file, program) for file in files)))


def trained_tensor(artifacts: Path, program: Program, path: Path, name: str) -> TensorProto:
    """Returns the initializer of one of those weights."""
    is_initial = name in program.frozen and name not in weight_names(path)
    return initializers_in(artifacts / INFERENCE_MODEL if is_initial else path)[name]


def read_trained_weight(artifacts: Path, program: Program, path: Path, name: str) -> np.ndarray:
    """Returns its values. Their memory is released with them, whatever becomes of the others."""
    return values_of(trained_tensor(artifacts, program, path, name))


def merged_tensors(artifacts: Path, program: Program | None, path: Path) -> tuple[dict[str, list[int]], Read]:
    """Returns the shape of each tensor in the trained model, and what reads one. Only adapters need `program`."""
    if not program:
        whole = initializers_in(path)
        return {name: [*each.dims] for name, each in whole.items()}, lambda name: values_of(whole[name])
    tensors = {each.name: each for each in read_delivered(artifacts / INFERENCE_MODEL, program).graph.initializer}
    weights, trained = program.shapes, partial(read_trained_weight, artifacts, program, path)

    def read(name: str) -> np.ndarray:
        return program.adapters.merged(name, trained) if name in weights else values_of(tensors[name])

    return {name: [*each.dims] for name, each in tensors.items()}, read


def write_merged(artifacts: Path, program: Program, path: Path, destination: Path) -> None:
    """Writes the user's model with the weights in `path`, and each adapter added to its layer, a tensor at a time."""
    read = partial(read_trained_weight, artifacts, program, path)
    weights = ((name, program.adapters.merged(name, read)) for name in program.shapes_when_merged)
    write_with_weights(artifacts / INFERENCE_MODEL, program, weights, destination)
