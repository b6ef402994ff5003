"""For each operator, the slices of its inputs from which a rank computes its slice of the result."""

from ortsweep.compiler.autodiff.expand.elementwise import DERIVATIVES
from ortsweep.compiler.partition.block import Slicer, SplitBlock
from ortsweep.compiler.partition.share import Unsplittable
from ortsweep.ir.dims import Dim
from ortsweep.ir.exported import mark_as_stop, stops_gradient
from ortsweep.ir.rewrite import Op
from ortsweep.ir.slicing import Slicing

ELEMENTWISE = [
    *("Abs", "Add", "Clip", "Cos", "Div", "Erf", "Exp", "Log", "Mul", "Neg", "Pow", "Reciprocal", "Sin", "Sqrt", "Sub"),
    *("FastGelu", "Gelu", "LeakyRelu", "Relu", "Sigmoid", "Tanh", "Where", "Cast", "Identity", *DERIVATIVES),
    *("And", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "Not", "Or"),
]


def _again(block: SplitBlock, op: Op, *inputs: object) -> list[str]:
    """The same node on other inputs."""
    made = block.n.several(op.type, len(op.node.output), *inputs, domain=op.node.domain)
    block.n.made[-1].attribute.extend(op.node.attribute)
    if stops_gradient(op.node):
        mark_as_stop(block.n.made[-1])
    return made


def _require(holds: bool) -> None:
    if not holds:
        raise Unsplittable


def _elementwise(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    return _again(block, op, *(name and block.broadcasting(name, len(op.output_shape), slicing) for name in op.inputs))


def _batched_product(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    _require(slicing.axis < len(op.output_shape) - 2)
    return _elementwise(block, op, slicing)


def _dense(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    x, weight, *bias = op.inputs
    _require(slicing.axis == 1 and weight in block.whole.weighted)
    columns = block.slice_of(weight, Slicing(1 - op.get("transB", 0), slicing.run))
    return _again(
        block, op, block.entering(x), columns, *(name and block.broadcasting(name, 2, slicing) for name in bias)
    )


def _reshape(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    source = block.slice_of(op.x, block.reshaped(slicing, op.output_shape, op.shape()))
    return [block.n.Reshape(source, block.shape_of_slice(op.output_shape, slicing))]


def _expand(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    source = block.broadcasting(op.x, len(op.output_shape), slicing)
    return [block.n.Expand(source, block.shape_of_slice(op.output_shape, slicing))]


def _transpose(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    order = op.get("perm") or range(len(op.shape()))[::-1]
    return _again(block, op, block.slice_of(op.x, Slicing(order[slicing.axis], slicing.run)))


def _softmax(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    _require(slicing.axis != op.axis(-1))
    return _again(block, op, block.slice_of(op.x, slicing))


def _layer_norm(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    _require(slicing.axis < op.axis(-1))
    return _again(block, op, block.slice_of(op.x, slicing), *map(block.entering, op.inputs[1:]))


def _sum(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    axes, rank = op.constant(1), len(op.shape())
    if axes is None or not axes.size:
        raise Unsplittable
    kept = [axis for axis in range(rank) if op.get("keepdims", 1) or axis not in axes % rank]
    _require(kept[slicing.axis] not in axes % rank)
    return _again(block, op, block.slice_of(op.x, Slicing(kept[slicing.axis], slicing.run)), op.inputs[1])


def _gather(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    axis, inserted = op.axis(), len(op.shape(1))
    _require(not axis <= slicing.axis < axis + inserted)
    own = Slicing(slicing.axis if slicing.axis < axis else slicing.axis - inserted + 1, slicing.run)
    return _again(block, op, block.slice_of(op.x, own), op.inputs[1])


def _concat(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    return _again(block, op, *(block.slice_of(name, slicing) for name in op.inputs))


def _split(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    """Along the split axis, as for fused query, key and value, a rank has its slice of each part."""
    source = block.slice_of(op.x, slicing)
    if op.axis() != slicing.axis:
        return _again(block, op, source, *op.inputs[1:])
    sizes = [block.divided(op.facts[name].shape[slicing.axis], slicing.run) for name in op.node.output]
    return block.n.several("Split", len(sizes), source, sizes, axis=slicing.axis)


def _slice(block: SplitBlock, op: Op, slicing: Slicing) -> list[str]:
    starts, axes, steps = (op.constant(slot) for slot in (1, 3, 4))
    if starts is None or (axes is None and op.input(3)):
        raise Unsplittable
    along = [axis % len(op.shape()) for axis in (range(len(starts)) if axes is None else axes.tolist())]
    source, size = block.slice_of(op.x, slicing), op.shape()[slicing.axis]
    if slicing.axis not in along:
        return _again(block, op, source, *op.inputs[1:])
    if along != [slicing.axis] or isinstance(size, Dim) or (op.input(4) and (steps is None or steps.item() != 1)):
        raise Unsplittable
    first = block.divided(slice(starts.item(), None).indices(size)[0], slicing.run)
    return [block.n.Slice(source, [first], [first + block.divided(op.output_shape[slicing.axis], slicing.run)], along)]


SLICERS: dict[str, Slicer] = dict.fromkeys(ELEMENTWISE, _elementwise)
SLICERS |= {"MatMul": _batched_product, "Gemm": _dense, "Softmax": _softmax, "LayerNormalization": _layer_norm}
SLICERS |= {"Reshape": _reshape, "Unsqueeze": _reshape, "Expand": _expand, "Transpose": _transpose, "ReduceSum": _sum}
SLICERS |= {"Gather": _gather, "Concat": _concat, "Split": _split, "Slice": _slice}
