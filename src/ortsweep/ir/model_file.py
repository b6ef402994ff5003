"""Weights into and out of an ONNX file, one at a time at known offsets, so that no rank needs the whole model."""

import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto

from ortsweep.files import atomically
from ortsweep.ir.edit import inputs_to_initializers
from ortsweep.ir.program import Program


def write_model(model: ModelProto, weights: Mapping[str, np.ndarray], path: Path) -> dict[str, int]:
    """Writes the model with `weights` as initializers in place of inputs. Returns where each lies in the file."""
    inputs_to_initializers(model, weights)
    content = model.SerializeToString()
    path.write_bytes(content)
    offsets, position = {}, 0
    for initializer in model.graph.initializer:
        encoded = initializer.SerializeToString()
        position = content.index(encoded, position) + len(encoded)
        if initializer.name in weights:  # raw_data is the last field that these have
            offsets[initializer.name] = position - weights[initializer.name].nbytes
    return offsets


def read_weight(path: Path, program: Program, name: str) -> np.ndarray:
    """Reads one weight from the inference model, or from a trial's copy of it, without parsing the file."""
    shape = program.shapes[name]
    return np.fromfile(path, "<f4", math.prod(shape), offset=program.offsets[name]).reshape(shape)


def read_weights(path: Path, program: Program) -> dict[str, np.ndarray]:
    """Reads all of a program's weights by parsing the file, which any tool may have saved again."""
    wanted = (each for each in onnx.load(path).graph.initializer if each.name in program.offsets)
    return {each.name: onnx.numpy_helper.to_array(each) for each in wanted}


def write_with_weights(
    template: Path, program: Program, weights: Iterable[tuple[str, np.ndarray]], destination: Path
) -> None:
    """Copies the inference model `template` to `destination`, with these values in place of its weights."""
    with atomically(destination) as partial:
        shutil.copyfile(template, partial)
        with partial.open("r+b") as file:
            for name, values in weights:
                assert values.dtype == "<f4" and list(values.shape) == program.shapes[name], name
                file.seek(program.offsets[name])
                values.tofile(file)
