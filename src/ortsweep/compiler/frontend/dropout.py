"""Dropout whose masks depend only on the seed, the update, the sample's place in the global batch and the node.

ONNX Runtime's own Dropout draws from a generator with hidden state, which a resume cannot restore.

Each element of a sample gets a random odd int32 from its index and the node. Each sample brings a random odd int32 of
its own, in DROPOUT_KEYS. Their product, wrapping around, is uniform, and is compared with a threshold (multiply-shift
hashing). So the costly mixing is done once for the whole batch, and needs no bitwise operator, which CUDA lacks.
"""

import itertools

import numpy as np
from onnx import ModelProto, TensorProto

from ortsweep.data.loader.randomness import Stream, hashed
from ortsweep.errors import UserError
from ortsweep.ir.dims import BATCH, Dim, Shape, fixed_sizes
from ortsweep.ir.edit import Nodes, declare, label
from ortsweep.ir.facts import Facts
from ortsweep.ir.program import DROPOUT_KEYS, UPDATE_KEY
from ortsweep.ir.rewrite import Op, apply_rewrites


def remove_dropout(model: ModelProto) -> None:
    """Makes every Dropout of the model pass its input on, as in evaluation."""
    apply_rewrites(model, {"Dropout": _pass_through}, {})


def _pass_through(op: Op, n: Nodes) -> list[str]:
    return [n.Identity(op.x), n.Expand(np.True_, n.Shape(op.x))]


def make_dropout_reproducible(model: ModelProto, facts: Facts, fixed_batch_size: int | None = None) -> None:
    """Replaces each Dropout by a mask from our counter-based generator.

    Every Dropout node is on, whatever its `training_mode` input says.
    """
    numbers = itertools.count()

    def masked(op: Op, n: Nodes) -> list[str]:
        if (ratio := _ratio(op)) == 0:
            return _pass_through(op, n)
        bits = _random_bits(n, op.x, _batch_axis(op.shape(), fixed_batch_size), next(numbers))
        kept = n.Less(bits, np.int32(min(round((1 - ratio) * 2**32), 2**32 - 1) - 2**31))
        return [n.Mul(op.x, n.Mul(n.Cast(kept, to=TensorProto.FLOAT), np.float32(1 / (1 - ratio)))), kept]

    apply_rewrites(model, {"Dropout": masked}, facts)
    read = {name for node in model.graph.node for name in node.input}
    shapes: dict[str, Shape] = {DROPOUT_KEYS: (BATCH,), UPDATE_KEY: (1,)}
    for name, shape in shapes.items():
        if name in read:
            model.graph.input.append(declare(name, np.int32, shape))


def _batch_axis(shape: Shape, fixed_batch_size: int | None) -> int | None:
    """The axis that grows with the batch. A weight, for example, has none."""
    if fixed_batch_size:
        return next((axis for axis, size in enumerate(fixed_sizes(shape)) if size % fixed_batch_size == 0), None)
    return next((axis for axis, size in enumerate(shape) if isinstance(size, Dim) and size.is_multiple_of_batch), None)


def _ratio(op: Op) -> float:
    ratio = op.constant(1) if op.input(1) else np.array(0.5)
    if ratio is None or not 0 <= ratio.item() < 1:
        raise UserError(f"The ratio of {label(op.node)} must be a constant from 0 to below 1. Export it so.")
    return float(ratio.item())


def _random_bits(nodes: Nodes, tensor: str, axis: int | None, node_number: int) -> str:
    """Uniform int32 values in the tensor's shape, viewed as [before the batch axis, sample, rest]."""
    keys = UPDATE_KEY if axis is None else DROPOUT_KEYS
    shape = nodes.Shape(tensor)
    per_sample = nodes.Div(nodes.Size(tensor), nodes.Size(keys))
    before = nodes.ReduceProd(nodes.Slice(shape, [0], [axis])) if axis else [1]
    elements = nodes.Reshape(_odd_numbers(nodes, per_sample, node_number), nodes.Concat(before, [1, -1], axis=0))
    return nodes.Reshape(nodes.Mul(elements, nodes.Reshape(keys, [1, -1, 1])), shape)


def _odd_numbers(nodes: Nodes, count: str, node_number: int) -> str:
    """The middle-square method on a Weyl sequence. Division stands in for the shift."""
    step = (hashed(Stream.NODE, node_number) | np.uint64(1)).view(np.int64)
    weyl = state = nodes.Mul(nodes.Range(1, nodes.Add(count, 1), 1), step)
    for _ in range(3):
        state = nodes.Div(nodes.Add(nodes.Mul(state, state), weyl), 2**32)
    narrow = nodes.Cast(state, to=TensorProto.INT32)
    return nodes.Add(nodes.Add(narrow, narrow), np.int32(1))
