"""Gradients of operators that choose, join or broadcast elements."""

import math

import numpy as np
from onnx import TensorProto

from ortsweep.compiler.autodiff.expand.movement import positions
from ortsweep.ir.edit import Nodes
from ortsweep.ir.rewrite import Op, Rewrites

REWRITES = Rewrites()
_MOST_ROWS_BY_PRODUCT = 512


def _zeros(n: Nodes, shape: str | list[int]) -> str:
    return n.Expand(np.float32(0), shape)


def _added_at(n: Nodes, values: str, places: str, shape: str) -> str:
    """A tensor of zeros, with each value added at its flat index."""
    flat = _zeros(n, n.ReduceProd(shape))
    return n.Reshape(n.ScatterElements(flat, n.Reshape(places, [-1]), n.Reshape(values, [-1]), reduction="add"), shape)


@REWRITES.of("GatherGrad")
def _gather(op: Op, n: Nodes) -> str:
    shape, indices, gradient = op.inputs
    axis, known = op.get("axis", 0), op.constant(0)
    if (index := op.constant(1)) is not None and index.ndim == 0:
        start = n.Mod([int(index)], n.Gather(shape, [axis]))
        return _padded(n, n.Unsqueeze(gradient, [axis]), shape, start, [axis])
    if axis != 0 or known is None:
        return _added_at(n, gradient, n.Gather(positions(n, shape), indices, axis=axis), shape)
    rows, width = int(known[0]), math.prod(known[1:].tolist())
    chosen, values = n.Reshape(n.Cast(indices, to=TensorProto.INT64), [-1, 1]), n.Reshape(gradient, [-1, width])
    if rows <= _MOST_ROWS_BY_PRODUCT:
        one_hot = n.Cast(n.Equal(n.Mod(chosen, rows), np.arange(rows)), to=TensorProto.FLOAT)
        return n.Reshape(n.Gemm(one_hot, values, transA=1), shape)
    # ScatterND would be shorter, but its threads race where a row is chosen twice.
    places = n.Expand(chosen, n.Shape(values))
    return n.Reshape(n.ScatterElements(_zeros(n, [rows, width]), places, values, reduction="add"), shape)


@REWRITES.of("GatherElementsGrad")
def _gather_elements(op: Op, n: Nodes) -> str:
    gradient, shape, indices = op.inputs
    return n.ScatterElements(_zeros(n, shape), indices, gradient, axis=op.get("axis", 0), reduction="add")


def _padded(n: Nodes, part: str, shape: str, starts: str, axes: list[int]) -> str:
    """Pads are given for all axes: when ONNX Runtime moves a Transpose through a Pad, it overlooks the input `axes`."""
    before = n.ScatterElements(n.Mul(shape, 0), axes, starts)
    return n.Pad(part, n.Concat(before, n.Sub(n.Sub(shape, n.Shape(part)), before), axis=0))


@REWRITES.of("SliceGrad")
def _slice(op: Op, n: Nodes) -> str:
    gradient, shape, *window = op.inputs
    starts, axes, steps = (op.constant(slot) for slot in (2, 4, 5))
    is_contiguous = not op.input(5) or (steps is not None and (steps == 1).all())
    if starts is None or axes is None or not is_contiguous:
        return _added_at(n, gradient, n.Slice(positions(n, shape), *window), shape)
    sizes = n.Gather(shape, axes.astype(np.int64))
    first = n.Add(n.Mul(sizes, (starts < 0).astype(np.int64)), starts.astype(np.int64))
    return _padded(n, gradient, shape, n.Min(n.Max(first, 0), sizes), axes.tolist())


@REWRITES.of("MaxPoolGrad")
def _max_pool(op: Op, n: Nodes) -> str:
    return _added_at(n, op.x, op.inputs[1], op.inputs[2])


@REWRITES.of("ConcatTraining")
def _concat_forward(op: Op, n: Nodes) -> list[str]:
    lengths = (n.Gather(n.Shape(x), [op.get("axis")]) for x in op.inputs)
    return [n.Concat(*op.inputs, axis=op.get("axis")), n.Concat(*lengths, axis=0)]


@REWRITES.of("SplitTraining")
def _split(op: Op, n: Nodes) -> list[str]:
    return n.several("Split", len(op.node.output), *op.inputs, axis=op.get("axis", 0))


@REWRITES.of("ReduceSumTraining")
def _sum(op: Op, n: Nodes) -> str:
    return n.ReduceSum(*op.inputs, **op.attributes)


@REWRITES.of("BroadcastGradientArgs")
def _broadcast_axes(op: Op, n: Nodes) -> list[str]:
    """For each of two shapes, the axes of their broadcast over which its gradient is summed."""
    rank = n.Max(*(n.Shape(shape) for shape in op.inputs))
    padded = (n.Concat(n.Expand(1, n.Sub(rank, n.Shape(shape))), shape, axis=0) for shape in op.inputs)
    return [n.Reshape(n.NonZero(n.Equal(shape, 1)), [-1]) for shape in padded]


@REWRITES.of("DivGrad")
def _division(op: Op, n: Nodes) -> list[str]:
    gradient, numerator, denominator = op.inputs
    quotient = n.Div(gradient, denominator)
    full = {1: quotient, 2: n.Neg(n.Div(n.Mul(quotient, numerator), denominator))}
    rank, summed = max(len(op.shape(1)), len(op.shape(2))), []
    for slot, values in full.items():
        shape = (1,) * (rank - len(op.shape(slot))) + op.shape(slot)
        axes = [axis for axis, size in enumerate(shape) if size == 1]
        summed.append(n.Reshape(n.ReduceSum(values, axes) if axes else values, n.Shape(op.inputs[slot])))
    return summed
