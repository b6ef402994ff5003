"""Splits one block over the tensor-parallel ranks, by asking backwards from its last dense layer.

That layer takes only a rank's share of its input's features. Each operator before it says what share of its own inputs
it then needs, until dense layers are reached that make such a share from whole inputs and a share of their weights. So
no pattern is matched: MLPs, gated MLPs and attention of any arrangement come out of the same few rules.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.compiler.partition.markers import INTO_BLOCK, OUT_OF_BLOCK
from ortsweep.ir.edit import Nodes, attribute
from ortsweep.ir.facts import BATCH, Facts, Shape
from ortsweep.ir.links import Links
from ortsweep.ir.program import TENSOR_RANK
from ortsweep.ir.rules import Op
from ortsweep.ir.split import Split
from ortsweep.ir.tidy import sizes_at_run_time

_SOME_BATCH = 10007  # a prime, so that no share can cut through the batch


class Unsplittable(Exception):
    pass


@dataclass(frozen=True)
class Whole:
    """The model before any split."""

    model: ModelProto
    facts: Facts
    links: Links
    weights: Collection[str]
    weighted: set[str]  # the tensors that depend on a weight
    trained: set[str]  # and on one that is trained


def sizes_of(shape: Shape) -> list[int]:
    def size_of(size: int | str) -> int:
        name, _, factor = str(size).partition("*")
        if isinstance(size, str) and name != BATCH:
            raise Unsplittable
        return size if isinstance(size, int) else _SOME_BATCH * int(factor or 1)

    return [size_of(size) for size in shape]


# Takes the node and the split of one of its outputs. Returns a rank's share of each output.
SplitRule = Callable[["Block", Op, Split], Sequence[str]]


class Block:
    """Raises Unsplittable unless `last`, a Gemm, ends a block that `ranks` can share. Changes nothing in the model."""

    def __init__(self, whole: Whole, last: NodeProto, ranks: int, rules: dict[str, SplitRule]) -> None:
        self.whole, self.ranks, self._rules = whole, ranks, rules
        self.n = n = Nodes(f"{last.output[0]}/share")
        self.splits: dict[str, Split] = {}  # of the weights
        self.members: dict[str, NodeProto] = {last.output[0]: last}  # the nodes that it replaces, by first output
        self._shares: dict[str, tuple[Split, str]] = {}
        self._entered: dict[str, str] = {}

        x, weight, *bias = last.input
        is_plain = not attribute(last, "transA") and attribute(last, "alpha", 1) == attribute(last, "beta", 1) == 1
        if not is_plain or x not in whole.weighted or weight not in whole.weighted:
            raise Unsplittable
        transposed = attribute(last, "transB", 0)
        features = Split(1, self.divided(whole.facts[x].shape[1]))
        operands = self.share(x, features), self.share(weight, Split(transposed, features.run))
        total = n.Div(n.Gemm(*operands, transB=transposed), OUT_OF_BLOCK)
        n.rename(n.Add(total, *bias) if any(bias) else total, last.output[0])
        self._check_closed()

    def count(self, operator: str) -> int:
        return sum(node.op_type == operator for node in self.members.values())

    def _check_closed(self) -> None:
        """If anything else read a whole tensor of the block, every rank would have to compute or hold that too."""
        links = self.whole.links
        for name in self._shares:
            readers = (node.output[0] for node in links.read_by[name])
            is_needed = name in links.outputs or name in self._entered or not all(r in self.members for r in readers)
            if name in self.whole.weighted and is_needed:
                raise Unsplittable
        if self.count("Gemm") < 2:
            raise Unsplittable

    def share(self, tensor: str, split: Split) -> str:
        if tensor not in self._shares:
            if sizes_of(self.whole.facts[tensor].shape)[split.axis] % (split.run * self.ranks):
                raise Unsplittable
            self._make_share(tensor, split)
        made_as, name = self._shares[tensor]
        if made_as != split:
            raise Unsplittable
        return name

    def _make_share(self, tensor: str, split: Split) -> None:
        node = self.whole.links.made_by.get(tensor)
        if tensor in self.whole.weights:
            self.splits[tensor], self._shares[tensor] = split, (split, tensor)
            return
        try:
            if node is None or node.op_type not in self._rules:
                raise Unsplittable
            made = self._rules[node.op_type](self, Op(node, self.whole.facts), split)
        except Unsplittable:
            if tensor in self.whole.weighted:
                raise
            self._shares[tensor] = split, self._picked(tensor, split)
            return
        self.members[node.output[0]] = node
        self._shares |= {name: (split, own) for name, own in zip(node.output, made, strict=False)}

    def _picked(self, tensor: str, split: Split) -> str:
        """For what all ranks have anyway, such as a mask for each head, or the numbers behind dropout."""
        size = self.whole.facts[tensor].shape[split.axis]
        if isinstance(size, str):
            raise Unsplittable
        by_rank = np.arange(size).reshape(-1, self.ranks, split.run).swapaxes(0, 1).reshape(self.ranks, -1)
        return self.n.Gather(tensor, self.n.Gather(by_rank, TENSOR_RANK), axis=split.axis)

    def entering(self, tensor: str) -> str:
        """A tensor that every rank reads whole."""
        if tensor not in self.whole.trained:
            return tensor
        if tensor not in self._entered:
            # Query, key and value each flatten the same input, whose gradient then needs one sum and not three.
            reshape = self.whole.links.source(tensor, "Reshape")
            self._entered[tensor] = (
                self.n.Reshape(self.entering(reshape.input[0]), reshape.input[1])
                if reshape
                else self.n.Div(tensor, INTO_BLOCK)
            )
        return self._entered[tensor]

    def broadcasting(self, tensor: str, rank: int, split: Split) -> str:
        """What an operand contributes to a share of a result with `rank` axes."""
        shape = self.whole.facts[tensor].shape
        axis = split.axis - rank + len(shape)
        return self.entering(tensor) if axis < 0 or shape[axis] == 1 else self.share(tensor, Split(axis, split.run))

    def divided(self, size: int | str, run: int = 1) -> int:
        if isinstance(size, str) or size % (self.ranks * run):
            raise Unsplittable
        return size // self.ranks

    def shape_of_share(self, shape: Shape, split: Split) -> str:
        size = shape[split.axis]
        own = (
            self.divided(size) if isinstance(size, int) else f"{BATCH}*{self.divided(int(size.partition('*')[2] or 1))}"
        )
        if (
            made := sizes_at_run_time(self.n, self.whole.model, (*shape[: split.axis], own, *shape[split.axis + 1 :]))
        ) is None:
            raise Unsplittable
        return made

    def reshaped(self, split: Split, shape: Shape, other: Shape) -> Split:
        """The same elements in another shape."""
        elements, sizes = split.run * math.prod(sizes_of(shape)[split.axis + 1 :]), sizes_of(other)
        for axis, size in enumerate(sizes):
            stride = math.prod(sizes[axis + 1 :])
            if elements % stride == 0 and stride * size % (elements * self.ranks) == 0:
                return Split(axis, elements // stride)
        raise Unsplittable
