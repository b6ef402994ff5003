"""Dropout and other random operators, whose draws depend only on the seed, the update, the sample and the node.

ONNX Runtime's own Dropout draws from a generator with hidden state, which a resume cannot restore.

Each element of a sample gets a random odd int32 from its index and the node. Each sample brings a random odd int32 of
its own, in DROPOUT_KEYS. Their product, wrapping around, is uniform, and is compared with a threshold (multiply-shift
hashing). So the costly mixing is done once for the whole batch, and needs no bitwise operator, which CUDA lacks.
"""

import itertools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, helper

from ortsweep.data.loader.randomness import Stream, hashed
from ortsweep.errors import UserError
from ortsweep.ir.dims import (
    BATCH,
    BATCH_SIZE,
    CONTEXT,
    LENGTH,
    Dim,
    Shape,
    bound,
    elements_per_sample,
    fixed_sizes,
    is_fixed,
    is_regular,
    symbol,
    symbols_in,
)
from ortsweep.ir.edit import Nodes, copy_of, declare, label
from ortsweep.ir.facts import Facts
from ortsweep.ir.program import DROPOUT_KEYS, UPDATE_KEY
from ortsweep.ir.rewrite import Op, apply_rewrites
from ortsweep.ir.sizes import are_at_hand

# An odd number times this key is the key itself. Every dropout then keeps all, and every draw is one of the two below.
NEUTRAL_KEY = np.int32(-(2**31))
_STEPS = 2**23  # of a uniform draw, which lies in the middle of its step, and so is never 0 or 1
NEUTRAL_UNIFORM = 0.5 + 0.5 / _STEPS
NEUTRAL_NORMAL = math.sqrt(-2 * math.log(NEUTRAL_UNIFORM)) * math.cos(2 * math.pi * NEUTRAL_UNIFORM)
_DRAWING = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli")
_TABLE = "ortsweep/odd_numbers/"  # how a table's name begins
LARGEST_STORED_TABLE = 1 << 16  # elements. A larger one stays the nodes that compute it, so that graphs stay small
_FIRST_DRAW = 2**32  # numbered apart from the dropouts, whose masks then do not depend on them


class Table(NamedTuple):
    """The odd numbers behind one node's draws. Its tensor's name says all of this, for the passes that come later."""

    node_number: int
    # Of one sample's part, if they hold a text's length. Each target then numbers the elements as in a whole row.
    sizes: Shape = ()

    @classmethod
    def named(cls, tensor: str) -> "Table | None":
        """Returns None if the tensor is no such table."""
        if not (match := re.fullmatch(rf"{_TABLE}(\d+)((?:,[^,/]+)*)", tensor)):
            return None
        return cls(int(match[1]), tuple(int(x) if x.isdecimal() else Dim.parse(x) for x in match[2].split(",")[1:]))

    @property
    def name(self) -> str:
        return ",".join(map(str, [f"{_TABLE}{self.node_number}", *self.sizes]))

    @property
    def sizes_with_padding(self) -> Shape:
        return tuple(bound(size, {LENGTH: symbol(CONTEXT)}) for size in self.sizes)

    @property
    def step(self) -> np.int64:
        """That of its Weyl sequence."""
        return np.int64((hashed(Stream.NODE, self.node_number) | np.uint64(1)).view(np.int64).item())


def remove_dropout(model: ModelProto) -> None:
    """Makes every Dropout of the model pass its input on, as in evaluation."""
    apply_rewrites(model, {"Dropout": _pass_through}, {})


def _pass_through(op: Op, n: Nodes) -> list[str]:
    return [n.Identity(op.x), n.Expand(np.True_, n.Shape(op.x))]


def make_draws_reproducible(model: ModelProto, facts: Facts, fixed_batch_size: int | None = None) -> None:
    """Replaces each Dropout, and each uniform, normal or Bernoulli draw, by our counter-based generator.

    Every Dropout node is on, whatever its `training_mode` input says.
    """
    numbers, draws = itertools.count(), itertools.count(_FIRST_DRAW)

    def table_for(op: Op, number: int) -> Table:
        sizes = tuple(bound(size, {BATCH_SIZE: 1}) for size in op.output_shape)
        return Table(number, sizes if LENGTH in symbols_in(sizes) and are_at_hand(sizes) else ())

    def masked(op: Op, n: Nodes) -> list[str]:
        if (ratio := _ratio(op)) == 0:
            return _pass_through(op, n)
        bits = _random_bits(n, op.x, _batch_axis(op.shape(), fixed_batch_size), table_for(op, next(numbers)))
        kept = n.Less(bits, np.int32(min(round((1 - ratio) * 2**32), 2**32 - 1) - 2**31))
        return [n.Mul(op.x, n.Mul(n.Cast(kept, to=TensorProto.FLOAT), np.float32(1 / (1 - ratio)))), kept]

    def drawn(op: Op, n: Nodes) -> str:
        like, axis = _shaped_like(op, n), _batch_axis(op.output_shape, fixed_batch_size)
        dtype = helper.np_dtype_to_tensor_dtype(facts[op.node.output[0]].dtype)
        return n.Cast(_draw(op, n, lambda: _random_bits(n, like, axis, table_for(op, next(draws)))), to=dtype)

    apply_rewrites(model, {"Dropout": masked} | dict.fromkeys(_DRAWING, drawn), facts)
    read = {name for node in model.graph.node for name in node.input}
    shapes: dict[str, Shape] = {DROPOUT_KEYS: (BATCH,), UPDATE_KEY: (1,)}
    for name, shape in shapes.items():
        if name in read:
            model.graph.input.append(declare(name, np.int32, shape))


def with_neutral_draws(model: ModelProto) -> ModelProto:
    """Returns a copy whose Dropouts and draws give what our generator gives for the neutral key."""

    def drawn(op: Op, n: Nodes) -> str:
        values = _draw(op, n, lambda: n.Expand(NEUTRAL_KEY, n.Shape(_shaped_like(op, n))))
        return n.Cast(values, to=op.get("dtype")) if op.get("dtype") else values

    def scaled(op: Op, n: Nodes) -> list[str]:
        return [n.Div(op.x, n.Sub(np.float32(1), op.input(1))), _pass_through(op, n)[1]]

    neutral = copy_of(model)
    apply_rewrites(neutral, {"Dropout": scaled} | dict.fromkeys(_DRAWING, drawn), {})
    return neutral


def draw_dropout_masks(model: ModelProto) -> None:
    """Writes a Dropout that stays on in evaluation as a draw, since runtimes take that operator out of a graph."""

    def masked(op: Op, n: Nodes) -> list[str]:
        chance = n.Sub(np.float32(1), op.input(1))
        kept = n.Bernoulli(n.Expand(chance, n.Shape(op.x)))
        return [n.Mul(op.x, n.Div(kept, chance)), n.Cast(kept, to=TensorProto.BOOL)]

    apply_rewrites(model, {"Dropout": masked}, {})


def _shaped_like(op: Op, n: Nodes) -> str:
    return op.x if op.inputs else n.Expand(np.float32(0), np.array(op.get("shape"), np.int64))


def _draw(op: Op, n: Nodes, fresh_bits: Callable[[], str]) -> str:
    """The operator's result in float32."""

    def from_zero(bits: str) -> str:
        return n.Add(n.Cast(bits, to=TensorProto.INT64), 2**31)

    def uniform(turn: int) -> str:
        step = n.Mod(n.Add(n.Div(from_zero(fresh_bits()), 2**32 // _STEPS), turn), _STEPS)
        return n.Div(n.Add(n.Cast(step, to=TensorProto.FLOAT), np.float32(0.5)), np.float32(_STEPS))

    if op.type == "Bernoulli":
        return n.Cast(n.Less(uniform(0), n.Cast(op.x, to=TensorProto.FLOAT)), to=TensorProto.FLOAT)
    middle = _STEPS // 2  # to which the neutral key is turned
    if op.type.startswith("RandomUniform"):
        low = op.real("low", 0)
        return n.Add(n.Mul(uniform(middle), op.real("high", 1) - low), low)
    radius = n.Sqrt(n.Mul(n.Log(uniform(middle)), np.float32(-2)))  # Box and Muller's method
    normal = n.Mul(radius, n.Cos(n.Mul(uniform(middle), np.float32(2 * math.pi))))
    return n.Add(n.Mul(normal, op.real("scale", 1)), op.real("mean", 0))


def _batch_axis(shape: Shape, fixed_batch_size: int | None) -> int | None:
    """The axis that grows with the batch. A weight, for example, has none."""
    if fixed_batch_size:
        return next((axis for axis, size in enumerate(fixed_sizes(shape)) if size % fixed_batch_size == 0), None)
    return next(
        (axis for axis, size in enumerate(shape) if is_regular([size]) and BATCH_SIZE in symbols_in([size])), None
    )


def _ratio(op: Op) -> float:
    ratio = op.constant(1) if op.input(1) else np.array(0.5)
    if ratio is None or not 0 <= ratio.item() < 1:
        raise UserError(f"The ratio of {label(op.node)} must be a constant from 0 to below 1. Export it so.")
    return float(ratio.item())


def _random_bits(nodes: Nodes, tensor: str, axis: int | None, table: Table) -> str:
    """Uniform int32 values in the tensor's shape, viewed as [before the batch axis, sample, rest]."""
    keys = UPDATE_KEY if axis is None else DROPOUT_KEYS
    shape = nodes.Shape(tensor)
    per_sample = nodes.Div(nodes.Size(tensor), nodes.Size(keys))
    before = nodes.ReduceProd(nodes.Slice(shape, [0], [axis])) if axis else [1]
    elements = nodes.Reshape(
        odd_numbers(nodes, per_sample, table),
        nodes.Concat(before, [1, -1], axis=0),
        output=table.name,
    )
    return nodes.Reshape(nodes.Mul(elements, nodes.Reshape(keys, [1, -1, 1])), shape)


def is_part_of_large_table(tensor: str, facts: Facts) -> bool:
    """Whether this is a table of odd numbers, or a step towards one, that is too large to be folded into a constant."""
    is_part = tensor.startswith(_TABLE) and tensor in facts and is_fixed(facts[tensor].shape)
    return is_part and elements_per_sample(facts[tensor].shape) > LARGEST_STORED_TABLE


def odd_numbers(outer: Nodes, count: str, table: Table) -> str:
    """The middle-square method on a Weyl sequence. Division stands in for the shift. csrc/dropout.h does the same."""
    nodes = Nodes(table.name)
    nodes.made = outer.made  # only the names differ
    weyl = state = nodes.Mul(nodes.Range(1, nodes.Add(count, 1), 1), table.step)
    for _ in range(3):
        state = nodes.Div(nodes.Add(nodes.Mul(state, state), weyl), 2**32)
    narrow = nodes.Cast(state, to=TensorProto.INT32)
    return nodes.Add(nodes.Add(narrow, narrow), np.int32(1))
