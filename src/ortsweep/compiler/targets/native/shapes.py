"""Declares the results of the native kernels, of which ONNX can infer nothing. Memory is predicted from these."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from onnx import ModelProto, numpy_helper

from ortsweep.ir.dims import Shape, product
from ortsweep.ir.edit import declare
from ortsweep.ir.facts import Fact, Facts
from ortsweep.ir.program import NATIVE_DOMAIN
from ortsweep.ir.rewrite import Op

_EMPTY = (0,)


def _like(*slots: int) -> Callable[[Op], list[Shape]]:
    return lambda op: [op.shape(slot) for slot in slots]


def _product(op: Op) -> list[Shape]:
    left, right = op.required_constant(2)
    return [(op.shape(0)[left], op.shape(1)[1 - right])]


def _loss(op: Op) -> list[Shape]:
    (has_row_per_class, *logits), wanted = (op.required_constant(slot).tolist() for slot in (5, 6))
    gradients = op.shape(0), op.shape(1), (op.shape(1)[1 - has_row_per_class],)
    return [
        op.shape(3),
        *(each if needed else _EMPTY for each, needed in zip(gradients, wanted, strict=True)),
        (*logits,),
    ]


def _attention(op: Op) -> list[Shape]:
    layouts = op.required_constant(8).tolist()
    q, k, v = (tuple(op.shape(slot)[axis] for axis in layouts[slot]) for slot in range(3))

    def in_memory(shape: Shape, axes: Sequence[int]) -> Shape:
        return tuple(shape[axes.index(place)] for place in range(len(axes)))

    if op.type == "Attention":
        return [in_memory((*q[:-1], v[-1]), layouts[3])]
    each = zip((q, k, v), layouts[4:], op.required_constant(14), strict=True)
    shapes = [in_memory(shape, axes) if needed else _EMPTY for shape, axes, needed in each]
    if len(op.node.output) > 3:
        widths = op.fixed([k[-1], v[-1]])
        shapes.append((*q[:2], product([k[-2], sum(width + -width % 16 for width in widths)])))
    return shapes


# The other kernels each stand for one node, whose results are declared already.
_SHAPES: dict[str, Callable[[Op], list[Shape]]] = {
    "Attention": _attention,
    "AttentionGrad": _attention,
    "BatchNorm": _like(0, 1, 1, 1),
    "BatchNormGrad": _like(1, 2, 2),
    "ChunkedCrossEntropy": _loss,
    "LayerNorm": lambda op: [op.shape(), *2 * [(*op.shape()[:-1], 1)]],
    "LayerNormGrad": _like(1, 2, 2),
    "MatrixProduct": _product,
    "RmsNorm": lambda op: [op.shape(), (*op.shape()[:-1], 1)],
    "RmsNormGrad": _like(1, 2),
    "SwigluGrad": _like(1, 2),
    **dict.fromkeys(("ExactGelu", "TanhGelu", "MaskedDropout", "Rotary", "RotaryGrad", "Swiglu"), _like(0)),
    **dict.fromkeys(("ExactGeluGrad", "TanhGeluGrad", "RectifierGrad", "RowSoftmaxGrad"), _like(1)),
}


def declare_results(model: ModelProto, facts: Facts) -> None:
    """Adds each kernel's results to the graph's `value_info`, and to `facts`."""
    graph = model.graph
    declared = {each.name for each in [*graph.value_info, *graph.output]}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            value = numpy_helper.to_array(node.attribute[0].t)
            facts[node.output[0]] = Fact(value.dtype, value.shape, value)
        if node.domain != NATIVE_DOMAIN:
            continue
        with suppress(KeyError):  # an operand's shape is unknown, or this kernel has no entry
            for name, shape in zip(node.output, _SHAPES[node.op_type](Op(node, facts)), strict=True):
                facts.setdefault(name, Fact(np.dtype(np.float32), shape))
        if node.op_type == "Pool":
            facts[node.output[1]] = Fact(np.dtype(np.int64), facts[node.output[0]].shape)
        for name in node.output:
            if name in facts and name not in declared:
                graph.value_info.append(declare(name, facts[name].dtype, facts[name].shape))
