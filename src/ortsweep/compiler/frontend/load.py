"""Reads a user's ONNX file, of any age, as one graph at one opset and IR version."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from onnx import ModelProto, TensorProto

from ortsweep.compiler.frontend import repair
from ortsweep.errors import UserError
from ortsweep.ir.edit import NEWEST_IR_VERSION, OPSET, Nodes, label, remove_unused, replace_all
from ortsweep.ir.exported import STATE_KEY, read_metadata, take_evaluation_graph
from ortsweep.ir.hollow import is_hollow
from ortsweep.ir.links import sort_nodes
from ortsweep.ir.model_file import LARGEST_BYTES
from ortsweep.ir.reading import read_model
from ortsweep.ir.rewrite import Op, apply_rewrites
from ortsweep.ir.wire import state_location


def load_model(path: Path, is_ours: bool = False) -> tuple[ModelProto, ModelProto | None]:
    """Reads an ONNX file, and returns it as one sorted graph at the opset that the passes expect.

    The second result is the graph of evaluation mode, if the file is our own export and has one. `read_model` explains
    `is_ours`.
    """
    model = read_model(path, is_ours)
    refuse_large_constants([each for each in model.graph.initializer if not is_hollow(each)], path)
    evaluation = take_evaluation_graph(model)
    return _normalized(model, path), evaluation and _normalized(evaluation, path)


def refuse_large_constants(constants: Sequence[TensorProto], path: Path) -> None:
    """Raises UserError if these initializers, which must stay in the graph, are more than a graph can hold."""
    sizes = (math.prod(each.dims) * onnx.helper.tensor_dtype_to_np_dtype(each.data_type).itemsize for each in constants)
    if sum(sizes) > LARGEST_BYTES:
        raise UserError(
            f"{path} has more than 2 GB of initializers that are not float32 weights. Export the model in float32, "
            "and name in `weights_to_train` any weight that is taken for a constant."
        )


def _normalized(model: ModelProto, path: Path) -> ModelProto:
    model.ir_version = NEWEST_IR_VERSION
    initialized = {initializer.name for initializer in model.graph.initializer}
    replace_all(model.graph.input, (each for each in model.graph.input if each.name not in initialized))
    for each in [*model.graph.input, *model.graph.output]:
        for axis in each.type.tensor_type.shape.dim:
            if axis.dim_value < 0:  # how some converters write "any size"
                axis.ClearField("dim_value")
    for initializer in itertools.filterfalse(is_hollow, model.graph.initializer):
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
    apply_rewrites(model, {"AveragePool": _average_without_overhang}, {})
    state = [each for each in model.graph.initializer if each.name in read_metadata(model, STATE_KEY, [])]
    remove_unused(model)
    kept = {each.name for each in model.graph.initializer}
    model.graph.initializer.extend(each for each in state if each.name not in kept)  # written, but never read
    return model


def _average_without_overhang(op: Op, n: Nodes) -> str | None:
    """Under `ceil_mode`, ONNX Runtime 1.19 also counts the part of a window that lies beyond the padding."""
    if not op.get("ceil_mode") or not op.get("count_include_pad") or op.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    window, pads = op.get("kernel_shape"), op.get("pads", [])
    others = {key: value for key, value in op.attributes.items() if key != "count_include_pad"}
    mean = n.AveragePool(op.x, **others)
    if not any(pads):
        return mean
    # Of each window's places within the padded input, this share is not padding. The last may lie in padding alone.
    axes = list(range(2, 2 + len(window)))
    inside = n.Pad(n.Expand(np.float32(1), n.Shape(op.x)), [0, 0, *pads[: len(window)], 0, 0, *pads[len(window) :]])
    share = n.AveragePool(inside, **{key: value for key, value in others.items() if key != "pads"})
    return n.Mul(mean, n.Slice(share, [0] * len(axes), n.Shape(mean, start=2), axes))


def _at_our_opset(model: ModelProto, path: Path) -> ModelProto:
    given = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), OPSET)
    try:
        if given < OPSET:
            model = onnx.version_converter.convert_version(model, OPSET)
        else:  # the model's hash includes this field, which the converter drops
            for each in filter(is_hollow, model.graph.initializer):
                state_location(each)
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
