"""For each operator, the shares of its inputs from which a rank computes its share of the result."""

from ortsweep.compiler.autodiff.expand.elementwise import DERIVATIVES
from ortsweep.compiler.partition.block import Block, SplitRule, Unsplittable
from ortsweep.ir.rules import Op
from ortsweep.ir.split import Split

_ELEMENTWISE = [
    *("Abs", "Add", "Clip", "Cos", "Div", "Erf", "Exp", "Log", "Mul", "Neg", "Pow", "Reciprocal", "Sin", "Sqrt", "Sub"),
    *("FastGelu", "Gelu", "LeakyRelu", "Relu", "Sigmoid", "Tanh", "Where", "Cast", "Identity", *DERIVATIVES),
    *("And", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "Not", "Or"),
]


def _again(block: Block, op: Op, *inputs: object) -> list[str]:
    """The same node on other inputs."""
    made = block.n.several(op.type, len(op.node.output), *inputs, domain=op.node.domain)
    block.n.made[-1].attribute.extend(op.node.attribute)
    return made


def _require(holds: bool) -> None:
    if not holds:
        raise Unsplittable


def _elementwise(block: Block, op: Op, split: Split) -> list[str]:
    return _again(block, op, *(name and block.broadcasting(name, len(op.output_shape), split) for name in op.inputs))


def _batched_product(block: Block, op: Op, split: Split) -> list[str]:
    _require(split.axis < len(op.output_shape) - 2)
    return _elementwise(block, op, split)


def _dense(block: Block, op: Op, split: Split) -> list[str]:
    x, weight, *bias = op.inputs
    _require(split.axis == 1 and weight in block.whole.weighted)
    columns = block.share(weight, Split(1 - op.get("transB", 0), split.run))
    return _again(
        block, op, block.entering(x), columns, *(name and block.broadcasting(name, 2, split) for name in bias)
    )


def _reshape(block: Block, op: Op, split: Split) -> list[str]:
    source = block.share(op.x, block.reshaped(split, op.output_shape, op.shape()))
    return [block.n.Reshape(source, block.shape_of_share(op.output_shape, split))]


def _expand(block: Block, op: Op, split: Split) -> list[str]:
    source = block.broadcasting(op.x, len(op.output_shape), split)
    return [block.n.Expand(source, block.shape_of_share(op.output_shape, split))]


def _transpose(block: Block, op: Op, split: Split) -> list[str]:
    order = op.get("perm") or range(len(op.shape()))[::-1]
    return _again(block, op, block.share(op.x, Split(order[split.axis], split.run)))


def _softmax(block: Block, op: Op, split: Split) -> list[str]:
    _require(split.axis != op.axis(-1))
    return _again(block, op, block.share(op.x, split))


def _layer_norm(block: Block, op: Op, split: Split) -> list[str]:
    _require(split.axis < op.axis(-1))
    return _again(block, op, block.share(op.x, split), *map(block.entering, op.inputs[1:]))


def _sum(block: Block, op: Op, split: Split) -> list[str]:
    axes, rank = op.constant(1), len(op.shape())
    if axes is None or not axes.size:
        raise Unsplittable
    kept = [axis for axis in range(rank) if op.get("keepdims", 1) or axis not in axes % rank]
    _require(kept[split.axis] not in axes % rank)
    return _again(block, op, block.share(op.x, Split(kept[split.axis], split.run)), op.inputs[1])


def _gather(block: Block, op: Op, split: Split) -> list[str]:
    axis, inserted = op.axis(), len(op.shape(1))
    _require(not axis <= split.axis < axis + inserted)
    own = Split(split.axis if split.axis < axis else split.axis - inserted + 1, split.run)
    return _again(block, op, block.share(op.x, own), op.inputs[1])


def _concat(block: Block, op: Op, split: Split) -> list[str]:
    return _again(block, op, *(block.share(name, split) for name in op.inputs))


def _split(block: Block, op: Op, split: Split) -> list[str]:
    """Along the split axis, as for fused query, key and value, a rank has its share of each part."""
    source = block.share(op.x, split)
    if op.axis() != split.axis:
        return _again(block, op, source, *op.inputs[1:])
    sizes = [block.divided(op.facts[name].shape[split.axis], split.run) for name in op.node.output]
    return block.n.several("Split", len(sizes), source, sizes, axis=split.axis)


def _slice(block: Block, op: Op, split: Split) -> list[str]:
    starts, axes, steps = (op.constant(slot) for slot in (1, 3, 4))
    if starts is None or (axes is None and op.input(3)):
        raise Unsplittable
    along = [axis % len(op.shape()) for axis in (range(len(starts)) if axes is None else axes.tolist())]
    source, size = block.share(op.x, split), op.shape()[split.axis]
    if split.axis not in along:
        return _again(block, op, source, *op.inputs[1:])
    if along != [split.axis] or isinstance(size, str) or (op.input(4) and (steps is None or steps.item() != 1)):
        raise Unsplittable
    first = block.divided(slice(starts.item(), None).indices(size)[0], split.run)
    return [block.n.Slice(source, [first], [first + block.divided(op.output_shape[split.axis], split.run)], along)]


RULES: dict[str, SplitRule] = dict.fromkeys(_ELEMENTWISE, _elementwise)
RULES |= {"MatMul": _batched_product, "Gemm": _dense, "Softmax": _softmax, "LayerNormalization": _layer_norm}
RULES |= {"Reshape": _reshape, "Unsqueeze": _reshape, "Expand": _expand, "Transpose": _transpose, "ReduceSum": _sum}
RULES |= {"Gather": _gather, "Concat": _concat, "Split": _split, "Slice": _slice}
