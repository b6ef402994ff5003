"""Operators that move, copy or choose elements."""

import itertools
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from ortsweep.ir.edit import Nodes
from ortsweep.ir.rewrite import Op, Rewrites, like

REWRITES = Rewrites()


def positions(n: Nodes, shape: str, first: str | int = 0) -> str:
    """A tensor of this shape in which each element is its own flat index."""
    return n.Reshape(n.Range(first, n.Add(first, n.ReduceProd(shape, keepdims=0)), 1), shape)


def _flat(n: Nodes, x: str) -> str:
    return n.Reshape(x, [-1])


@REWRITES.of("Transpose")
def _with_order(op: Op, n: Nodes) -> str | None:
    """The gradient builder does not know the default order, which reverses the axes."""
    return None if op.get("perm") else n.Transpose(op.x, perm=list(reversed(range(len(op.shape())))))


@REWRITES.of("GatherND", "Tile")
def _as_gather(op: Op, n: Nodes) -> str:
    """Applied to the positions of the elements, the operator says where each element of its result comes from."""
    sources = getattr(n, op.type)(positions(n, n.Shape(op.x)), *op.inputs[1:], **op.attributes)
    return n.Gather(_flat(n, op.x), sources)


@REWRITES.of("ScatterND", "ScatterElements")
def _scatter(op: Op, n: Nodes) -> str:
    data, indices, updates = op.inputs
    reduction = op.get("reduction", "none")
    if reduction != "none":
        raise op.unsupported(f"uses the reduction '{reduction}'")
    written = positions(n, n.Shape(updates), n.Size(data))
    sources = getattr(n, op.type)(positions(n, n.Shape(data)), indices, written, **op.attributes)
    return n.Gather(n.Concat(_flat(n, data), _flat(n, updates), axis=0), sources)


def scatter_elements(trained: set[str], op: Op, n: Nodes) -> Sequence[str | None] | None:
    """The stock gradient of an adding scatter is right for the updates, but not for what they are added to."""
    if op.get("reduction") != "add":
        return _scatter(op, n)
    if op.x not in trained:
        return None
    return n.Add(op.x, n.ScatterElements(n.Expand(np.float32(0), n.Shape(op.x)), *op.inputs[1:], **op.attributes))


@REWRITES.of("Pad")
def _pad(op: Op, n: Nodes) -> str | None:
    rank, pads, mode = len(op.shape()), op.required_constant(1).reshape(2, -1), op.get("mode", "constant")
    axes = op.required_constant(3) % rank if op.input(3) else np.arange(rank)
    if mode == "constant":
        full = np.zeros((2, rank), np.int64)
        full[:, axes] = pads
        return n.Pad(op.x, full.ravel(), op.input(2)) if op.input(3) else None
    result = op.x
    for axis, (before, after) in zip(axes.tolist(), pads.T.tolist(), strict=True):
        if before or after:
            (size,) = op.fixed(op.shape()[axis : axis + 1])
            kept = np.arange(size)[max(-before, 0) : size - max(-after, 0)]
            result = n.Gather(result, np.pad(kept, (max(before, 0), max(after, 0)), mode), axis=axis)
    return result


def split_with_unused_part(reaching_loss: set[str], op: Op, n: Nodes) -> list[str] | None:
    """Rewrites a Split of which some output does not reach the loss.

    The stock gradient joins the parts that have one, and leaves the others out instead of filling in zeros.
    """
    if reaching_loss.issuperset(op.node.output):
        return None
    edges = np.cumsum([0, *op.fixed([op.facts[part].shape[op.axis()] for part in op.node.output])])
    return [n.Slice(op.x, [start], [end], [op.axis()]) for start, end in itertools.pairwise(edges)]


@REWRITES.of("Trilu")
def _triangle(op: Op, n: Nodes) -> str:
    everything = n.Expand(np.float32(1), n.Shape(op.x, start=-2))
    return n.Where(
        n.Cast(n.Trilu(everything, *op.inputs[1:], **op.attributes), to=TensorProto.BOOL), op.x, np.float32(0)
    )


@REWRITES.of("TopK")
def _top(op: Op, n: Nodes) -> list[str]:
    _, indices = n.several("TopK", 2, *op.inputs, **op.attributes)
    return [n.GatherElements(op.x, indices, axis=op.axis(-1)), indices]


@REWRITES.of("DepthToSpace", "SpaceToDepth")
def _blocks(op: Op, n: Nodes) -> str:
    (channels, height, width), block = op.fixed(op.shape()[1:]), op.get("blocksize")
    if op.type == "SpaceToDepth":
        parts, order = [channels, height // block, block, width // block, block], [3, 5, 1, 2, 4]
    elif op.get("mode", "DCR") == "DCR":
        parts, order = [block, block, channels // block**2, height, width], [3, 4, 1, 5, 2]
    else:
        parts, order = [channels // block**2, block, block, height, width], [1, 4, 2, 5, 3]
    moved = n.Transpose(n.Reshape(op.x, [-1, *parts]), perm=[0, *order])
    return n.Reshape(moved, [-1, *op.fixed(op.output_shape[1:])])


@REWRITES.of("Flatten", "Squeeze", "Unsqueeze")
def _as_reshape(op: Op, n: Nodes) -> str:
    return like(n, op.x, getattr(n, op.type)(*op.inputs, **op.attributes))
