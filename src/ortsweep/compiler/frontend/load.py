"""Reads a user's ONNX file, of any age, as one graph at one opset and IR version."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto

from ortsweep.compiler.frontend import repair
from ortsweep.errors import UserError
from ortsweep.ir.edit import OPSET, label, remove_unused, replace_all, sort_nodes

NEWEST_IR_VERSION = 10  # that onnxruntime-training reads
LARGEST_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the gradient graph


def read_model(path: Path) -> ModelProto:
    """The file as it is, with its external data."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        for tensor in _tensors(model):
            if tensor.data_location == TensorProto.EXTERNAL:
                _load_external_data(tensor, path)
    except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
        raise UserError(f"{path} cannot be read as an ONNX model: {error}. Export or copy it again.") from None
    if not model.graph.node or not model.graph.output:
        raise UserError(f"{path} holds no ONNX graph. Export or copy it again.")
    return model


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Wherever they are: onnx's own walk misses some, such as sparse ones, which ONNX Runtime would then load."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from _tensors(each)


def _load_external_data(tensor: TensorProto, path: Path) -> None:
    """A file from a stranger must not copy other files of this machine into its weights."""
    folder = path.parent.resolve()
    for entry in (each for each in tensor.external_data if each.key == "location"):
        target = Path(os.path.realpath(folder / entry.value))
        if not target.is_relative_to(folder):
            raise UserError(
                f"{path}: the external data of '{tensor.name}' is {entry.value!r}, which leads outside the model's "
                "folder. If you trust it, copy the model and its data into one folder, as files and not as links."
            )
        entry.value = str(target.relative_to(folder))  # onnx refuses links, also those that stay inside
    onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def load_model(path: Path) -> ModelProto:
    model = read_model(path)
    if sum(len(initializer.raw_data) for initializer in model.graph.initializer) > LARGEST_BYTES:
        raise UserError(f"{path} is larger than 2 GB, which this version cannot train. Use a smaller model.")

    model.ir_version = NEWEST_IR_VERSION
    initialized = {initializer.name for initializer in model.graph.initializer}
    replace_all(model.graph.input, (each for each in model.graph.input if each.name not in initialized))
    for each in [*model.graph.input, *model.graph.output]:
        for axis in each.type.tensor_type.shape.dim:
            if axis.dim_value < 0:  # how some converters write "any size"
                axis.ClearField("dim_value")
    for initializer in model.graph.initializer:
        initializer.data_location = TensorProto.DEFAULT
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    for node in model.graph.node:
        if not node.domain and not onnx.defs.has(node.op_type):
            raise UserError(f"{path}: {label(node)} is not an ONNX operator. Export the model with standard ones.")
    sort_nodes(model)
    repair.restore_weights(model)
    model = _at_our_opset(model, path)
    model.ir_version = NEWEST_IR_VERSION
    del model.graph.value_info[:]
    remove_unused(model)
    return model


def _at_our_opset(model: ModelProto, path: Path) -> ModelProto:
    given = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), OPSET)
    try:
        if given < OPSET:
            model = onnx.version_converter.convert_version(model, OPSET)
        model = _without_composite_operators(model)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.checker.ValidationError) as error:
        raise UserError(
            f"{path} cannot be converted from opset {given}: {error}. Export it with opset {OPSET}."
        ) from None
    # Later opsets changed the older operators only by adding types, and attributes for those types.
    for node in model.graph.node:
        replace_all(node.attribute, (each for each in node.attribute if each.name != "round_mode"))
    used = {node.domain for node in model.graph.node} - {"", "ai.onnx"}
    others = [each for each in model.opset_import if each.domain in used]
    replace_all(model.opset_import, [onnx.helper.make_opsetid("", OPSET), *others])
    return model


def _without_composite_operators(model: ModelProto) -> ModelProto:
    """ONNX defines its newer operators, such as Attention and RMSNormalization, in terms of the older ones."""
    operators = {node.op_type for node in model.graph.node if not node.domain}
    composite = [("", name) for name in operators if name == "GroupNormalization" or not onnx.defs.has(name, OPSET)]
    if not composite:
        return model
    model.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in model.graph.initializer
    )
    for node in (node for node in model.graph.node if (node.domain, node.op_type) in composite):
        if onnx.defs.has(node.op_type):  # before 1.24, onnx's inliner leaves out the attributes that have their default
            given, known = {each.name for each in node.attribute}, onnx.defs.get_schema(node.op_type).attributes
            node.attribute.extend(
                each.default_value for key, each in known.items() if key not in given and each.default_value.name
            )
    typed = onnx.shape_inference.infer_shapes(model)
    return onnx.inliner.inline_selected_functions(typed, composite, inline_schema_functions=True)
