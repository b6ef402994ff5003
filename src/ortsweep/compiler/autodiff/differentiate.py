"""Builds the gradient graph. This is the only module that calls onnxruntime-training."""

import json
from collections.abc import Collection

import numpy as np
import onnx
from onnx import ModelProto, helper, numpy_helper

from ortsweep.compiler.autodiff.expand.elementwise import DERIVATIVES
from ortsweep.compiler.frontend.dropout import is_part_of_large_table
from ortsweep.compiler.fusions.experts import gradients as of_experts
from ortsweep.errors import UserError, list_some
from ortsweep.ir.edit import Nodes, copy_of, declare, inputs_to_initializers, remove_unused, replace_all
from ortsweep.ir.exported import stops_gradient
from ortsweep.ir.facts import declared_facts
from ortsweep.ir.gradient_path import nodes_between
from ortsweep.ir.links import sort_nodes
from ortsweep.ir.program import gradient_of
from ortsweep.logs import without_native_logging
from ortsweep.runtime.onnxruntime.importing import onnxruntime

native = onnxruntime.capi._pybind_state
if not hasattr(native, "GradientGraphBuilder"):
    raise UserError(
        "Building artifacts needs onnxruntime-training-cpu. Install it in place of this onnxruntime, "
        "or run Snakemake with `--sdm conda`."
    )

_PLACEHOLDER = "ortsweep/placeholder"


def differentiate(
    model: ModelProto, trainable: Collection[str], weights: Collection[str], training_model: ModelProto | None = None
) -> ModelProto:
    """Returns the graph with the gradient of its first output for each trainable weight, as further outputs.

    The weights are inputs of `model`. `training_model` receives the graph as onnxruntime-training runs it.
    """
    _register_gradients()
    whole = copy_of(model)
    stops = _cut_at_stops(whole)
    ranges = _hide_dropout_tables(whole)
    _separate_untrained_operands(whole, trainable)
    of_experts.disguise(whole)
    replace_all(whole.graph.input, sorted(whole.graph.input, key=lambda each: each.name in weights))
    with without_native_logging():
        try:
            built = _built(whole, set(trainable))
        except Exception as error:
            raise UserError(f"onnxruntime-training cannot differentiate the model: {error}") from None
    of_experts.reveal(built)
    _restore(built, ranges)
    if training_model is not None:
        training_model.CopyFrom(_with_accumulators(built, whole, set(trainable)))
    built.graph.node.extend(stops)
    built.graph.value_info.extend(each for each in built.graph.input if any(each.name in n.output for n in stops))
    built.graph.value_info.extend(each for each in built.graph.output if any(each.name in n.input for n in stops))
    return _with_gradients_as_outputs(built, model, trainable)


def _built(model: ModelProto, trainable: set[str]) -> ModelProto:
    """Takes the steps of `generate_artifacts`, which itself wants the weights' values in the graph."""
    loss, options = model.graph.output[0].name, onnxruntime.SessionOptions()
    typed = onnx.shape_inference.infer_shapes(model).SerializeToString()
    optimized = native.get_optimized_model(typed, trainable, options)
    builder = native.GradientGraphBuilder(optimized, {loss}, trainable, loss, options)
    builder.build()
    built = onnx.load_from_string(builder.get_model())
    if lacking := set(map(gradient_of, trainable)).difference(each.name for each in built.graph.output):
        raise ValueError(f"it finds no {list_some(sorted(lacking))}")
    return built


def _with_accumulators(built: ModelProto, forward: ModelProto, trainable: set[str]) -> ModelProto:
    """Returns a copy with the inputs and outputs that onnxruntime-training's `Module` expects."""
    model, reset = copy_of(built), declare("lazy_reset_grad", bool, [1])
    graph, outputs = model.graph, {each.name: each for each in built.graph.output}
    replace_all(graph.output, (outputs[each.name] for each in forward.graph.output))
    for gradient in (gradient_of(each.name) for each in built.graph.input if each.name in trainable):
        buffer, done = f"{gradient}.accumulation.buffer", f"{gradient}.accumulation.out"
        inputs = [buffer, gradient, reset.name]
        graph.node.append(helper.make_node("InPlaceAccumulatorV2", inputs, [done], done, domain="com.microsoft"))
        graph.input.append(helper.make_value_info(buffer, outputs[gradient].type))
        graph.output.append(declare(done, bool, [1]))
    graph.input.append(reset)
    return model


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


def _hide_dropout_tables(model: ModelProto) -> list[onnx.NodeProto]:
    """The builder would fold them into constants, which for attention grow with the square of the context.

    So the Range from which each starts is an input, until it has built. Returns the nodes that compute those.
    """
    graph, facts, nodes = model.graph, declared_facts(model), Nodes("ortsweep/table_range")
    hidden = set()
    for node in graph.node:
        if node.op_type == "Range" and is_part_of_large_table(name := node.output[0], facts):
            hidden.add(nodes.Range(*(facts[each].value for each in node.input), output=name))
            graph.input.append(declare(name, facts[name].dtype, facts[name].shape))
    if hidden:
        replace_all(graph.node, (node for node in graph.node if hidden.isdisjoint(node.output)))
        replace_all(graph.value_info, (each for each in graph.value_info if each.name not in hidden))
    return nodes.made


def _restore(built: ModelProto, nodes: list[onnx.NodeProto]) -> None:
    """Has these nodes compute what were inputs of the graph."""
    graph, made = built.graph, {name for node in nodes for name in node.output}
    graph.value_info.extend(each for each in graph.input if each.name in made)
    replace_all(graph.input, (each for each in graph.input if each.name not in made))
    for node in reversed(nodes):
        graph.node.insert(0, node)


def _register_gradients() -> None:
    for operator, derivative in DERIVATIVES.items():
        nodes = Nodes("derivative")
        nodes.Mul("GO(0)", derivative(nodes, "I(0)", "O(0)"), output="GI(0)")
        native.register_gradient_definition(f"::{operator}", [_definition(node) for node in nodes.made])
    for key, made in of_experts.definitions():
        native.register_gradient_definition(key, list(map(_definition, made)))


def _definition(node: onnx.NodeProto) -> object:
    definition = native.GradientNodeDefinition()
    definition.op_type, definition.inputs, definition.outputs = node.op_type, list(node.input), list(node.output)
    definition.domain, definition.attributes = node.domain, list(map(_attribute_definition, node.attribute))
    return definition


def _attribute_definition(attribute: onnx.AttributeProto) -> object:
    """It is a constant's one number, or a text."""
    definition, is_tensor = native.GradientNodeAttributeDefinition(), attribute.HasField("t")
    definition.name, definition.dtype, definition.is_tensor = (
        attribute.name,
        "float" if is_tensor else "string",
        is_tensor,
    )
    definition.value_json = json.dumps(numpy_helper.to_array(attribute.t).item() if is_tensor else attribute.s.decode())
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
        is_norm = node.op_type.endswith("Normalization") and node.output[0] in trained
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
