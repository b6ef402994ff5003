"""Builds the gradient graph. This is the only module that calls onnxruntime-training."""

import contextlib
import json
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, helper, numpy_helper

from ortsweep.compiler.autodiff.expand.elementwise import DERIVATIVES
from ortsweep.compiler.autodiff.gradient_path import nodes_between
from ortsweep.errors import UserError
from ortsweep.ir.edit import Nodes, copy_of, declare, inputs_to_initializers, remove_unused, replace_all
from ortsweep.ir.exported import stops_gradient
from ortsweep.ir.links import sort_nodes
from ortsweep.ir.program import TRAINING_MODEL, gradient_of
from ortsweep.logs import without_native_logging

try:
    from onnxruntime.capi import _pybind_state as native
    from onnxruntime.training.artifacts import generate_artifacts
except ImportError:
    raise UserError(
        "Building artifacts needs onnxruntime-training-cpu. Install it in place of this onnxruntime, "
        "or run Snakemake with `--sdm conda`."
    ) from None

_PLACEHOLDER = "ortsweep/placeholder"


def differentiate(
    model: ModelProto, trainable: Collection[str], weights: Mapping[str, np.ndarray], folder: Path
) -> ModelProto:
    """Writes ONNX Runtime's artifacts, and returns the graph with each weight's gradient as a further output.

    The weights are inputs of `model`. The gradient is that of its first output.
    """
    _register_gradients()
    whole, destination = copy_of(model), folder.resolve()
    stops = _cut_at_stops(whole)
    _separate_untrained_operands(whole, trainable)
    inputs_to_initializers(whole, weights)
    untrained = [name for name in weights if name not in trainable]
    # generate_artifacts deletes any temp.onnx in the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), without_native_logging():
        try:
            generate_artifacts(whole, list(trainable), untrained, artifact_directory=destination)
        except Exception as error:
            raise UserError(f"onnxruntime-training cannot differentiate the model: {error}") from None
    built = onnx.load(folder / TRAINING_MODEL)
    built.graph.node.extend(stops)
    built.graph.value_info.extend(each for each in built.graph.input if any(each.name in n.output for n in stops))
    built.graph.value_info.extend(each for each in built.graph.output if any(each.name in n.input for n in stops))
    return _with_gradients_as_outputs(built, model, trainable)


def _cut_at_stops(model: ModelProto) -> list[onnx.NodeProto]:
    """The builder knows no `detach()`. So each ends in an output and starts again at an input, until it has built.

    Returns the nodes that join them again.
    """
    graph, joints = model.graph, []
    declared = {each.name: each for each in graph.value_info}
    for node in graph.node:
        if stops_gradient(node) and (name := node.output[0]) in declared:
            node.output[0] = f"{name}/detached"
            graph.output.append(helper.make_value_info(node.output[0], declared[name].type))
            graph.input.append(declared.pop(name))
            joints.append(helper.make_node("Identity", node.output, [name]))
    replace_all(graph.value_info, declared.values())
    return joints


def _register_gradients() -> None:
    for operator, derivative in DERIVATIVES.items():
        nodes = Nodes("derivative")
        nodes.Mul("GO(0)", derivative(nodes, "I(0)", "O(0)"), output="GI(0)")
        native.register_gradient_definition(f"::{operator}", [_definition(node) for node in nodes.made])


def _definition(node: onnx.NodeProto) -> object:
    definition = native.GradientNodeDefinition()
    definition.op_type, definition.inputs, definition.outputs = node.op_type, list(node.input), list(node.output)
    if node.op_type == "Constant":
        value = native.GradientNodeAttributeDefinition()
        value.name, value.dtype, value.is_tensor = "value", "float", True
        value.value_json = json.dumps(numpy_helper.to_array(node.attribute[0].t).item())
        definition.attributes = [value]
    return definition


def _separate_untrained_operands(model: ModelProto, trainable: Collection[str]) -> None:
    """The builder names a gradient for untrained operands of a norm or a Concat, and fails if two nodes share one.

    It also merges equal constants. So each such operand gets an input of its own added to it, until the graph is built.
    """
    graph, nodes = model.graph, Nodes(_PLACEHOLDER)
    trained = {
        *trainable,
        *(name for node in nodes_between(model, trainable, graph.output[0].name) for name in node.output),
    }
    for node in graph.node:
        is_norm = node.op_type.endswith("Normalization") and node.input[0] in trained
        is_concat = node.op_type == "Concat" and node.output[0] in trained
        for slot, name in enumerate(node.input[:3] if is_norm else node.input if is_concat else []):
            if name not in trained:
                graph.input.append(declare(f"{_PLACEHOLDER}_{len(graph.input)}", np.float32, []))
                node.input[slot] = nodes.Add(name, graph.input[-1].name)
        nodes.made.append(node)
    replace_all(graph.node, nodes.made)


def _with_gradients_as_outputs(built: ModelProto, forward: ModelProto, trainable: Collection[str]) -> ModelProto:
    graph = built.graph
    declared = {each.name: each for each in forward.graph.input}
    gradients = [helper.make_value_info(gradient_of(name), declared[name].type) for name in trainable]
    replace_all(graph.output, [*forward.graph.output[1:], *gradients])
    inputs_to_initializers(
        built, {each.name: np.zeros((), np.float32) for each in graph.input if _PLACEHOLDER in each.name}
    )
    replace_all(graph.input, forward.graph.input)
    known = {each.name for each in graph.output}
    replace_all(graph.value_info, (each for each in graph.value_info if each.name not in known))
    sort_nodes(built)
    remove_unused(built)
    return built
