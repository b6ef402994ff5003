"""Loads a user's ONNX file and brings it into the form that the other passes and onnxruntime-training expect."""

import logging
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, numpy_helper

from ortsweep.errors import UserError, list_some
from ortsweep.graph.edit import Nodes, remove_unused, replace_all, rewrite

logger = logging.getLogger(__name__)

BATCH = "batch"
OPSET = 17  # the first with LayerNormalization, and what the gradient builder knows best
NEWEST_OPSET = 21  # of onnxruntime-training 1.19.2
NEWEST_IR_VERSION = 10
LARGEST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the gradient graph
_OUTPUTS_THAT_GRADIENTS_READ = {"LayerNormalization": 3, "SoftmaxCrossEntropyLoss": 2, "MaxPool": 2}


def load_model(path: Path) -> ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
        raise UserError(f"{path} cannot be read as an ONNX model: {error}. Export or copy it again.") from None
    if not model.graph.node or not model.graph.output:
        raise UserError(f"{path} holds no ONNX graph. Export or copy it again.")
    if sum(len(initializer.raw_data) for initializer in model.graph.initializer) > LARGEST_BYTES:
        raise UserError(f"{path} is larger than 2 GB, which this version cannot train. Use a smaller model.")

    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    model = _with_known_opset(model, path)
    model.ir_version = NEWEST_IR_VERSION
    initialized = {initializer.name for initializer in model.graph.initializer}
    replace_all(model.graph.input, (each for each in model.graph.input if each.name not in initialized))
    free_batch_size(model)
    split_merged_initializers(model)
    remove_unused(model)
    return model


def opset_of(model: ModelProto) -> int:
    return int(next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), OPSET))


def _with_known_opset(model: ModelProto, path: Path) -> ModelProto:
    given = opset_of(model)
    wanted = min(max(given, OPSET), NEWEST_OPSET)
    try:
        converted = model if given == wanted else onnx.version_converter.convert_version(model, wanted)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise UserError(
            f"{path} cannot be converted from opset {given} to {wanted}: {error}. Export it with opset {OPSET}."
        ) from None
    return converted


def free_batch_size(model: ModelProto) -> None:
    """Makes the first axis of every input the batch, of any size."""
    graph = model.graph
    was_fixed = False
    for each in graph.input:
        dimensions = each.type.tensor_type.shape.dim
        if not dimensions:
            raise UserError(f"The model's input '{each.name}' has no batch axis. Export it with one, as the first.")
        was_fixed |= dimensions[0].HasField("dim_value")
        if not dimensions[0].dim_param:
            dimensions[0].dim_param = BATCH
    del graph.value_info[:]
    for each in graph.output if was_fixed else []:
        for dimension in each.type.tensor_type.shape.dim[:1]:
            dimension.Clear()


def split_merged_initializers(model: ModelProto) -> None:
    """torch stores equal weights, such as fresh biases, once, and reaches the others through Identity nodes.

    Weights that are tied on purpose look the same, but are not filled with a single value.
    """
    initializers = {each.name: each for each in model.graph.initializer}
    outputs = {each.name for each in model.graph.output}
    split = []
    for node in model.graph.node:
        if node.op_type == "Identity" and node.input[0] in initializers and node.output[0] not in outputs:
            values = numpy_helper.to_array(initializers[node.input[0]])
            if values.size and (values == values.flat[0]).all():
                model.graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
                split.append(node.output[0])
    if split:
        replace_all(model.graph.node, (node for node in model.graph.node if node.output[0] not in split))
        logger.info("Separated from the equal initializers they were merged with: %s", list_some(split))


def make_differentiable(model: ModelProto) -> None:
    """Works around gaps in the gradient builder."""
    rewrite(model, _as_additions, "Sum")
    for node in model.graph.node:
        for slot in range(1, _OUTPUTS_THAT_GRADIENTS_READ.get(node.op_type, 1)):
            if slot == len(node.output):
                node.output.append("")
            node.output[slot] = node.output[slot] or f"{node.output[0]}/output_{slot}"


def _as_additions(node: NodeProto, nodes: Nodes) -> None:
    total, *others = node.input
    for other in others:
        total = nodes.Add(total, other)
    nodes.Identity(total, output=node.output[0])
