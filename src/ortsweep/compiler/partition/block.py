"""Splits one block over the tensor-parallel ranks, by asking backwards from its last dense layer.

That layer takes only a rank's slice of its input's features. Each operator before it says what slice of its own inputs
it then needs, until dense layers are reached that make such a slice from whole inputs and a slice of their weights. So
no pattern is matched: MLPs, gated MLPs and attention of any arrangement come out of the same few functions.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.compiler.partition.markers import INTO_BLOCK, OUT_OF_BLOCK
from ortsweep.compiler.tidy import sizes_at_run_time
from ortsweep.ir.dims import Dim, Shape, Size, is_regular, sizes_at
from ortsweep.ir.edit import Nodes, attribute
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links
from ortsweep.ir.program import TENSOR_RANK
from ortsweep.ir.rewrite import Op
from ortsweep.ir.slicing import Slicing

_SOME_BATCH = 10007  # a prime, so that no slice can cut through the batch


class Unsplittable(Exception):
    """A block has no division over the tensor-parallel ranks that gives the same result."""


@dataclass(frozen=True)
class WholeModel:
    """The model before it is split."""

    model: ModelProto
    facts: Facts
    links: Links
    weights: Collection[str]
    weighted: set[str]  # the tensors that depend on a weight
    trained: set[str]  # and on one that is trained


def _sizes_of(shape: Shape) -> list[int]:
    if not is_regular(shape):
        raise Unsplittable
    return sizes_at(shape, _SOME_BATCH)


# Takes the node and the split of one of its outputs. Returns a rank's slice of each output.
Slicer = Callable[["Block", Op, Slicing], Sequence[str]]


class Block:
    """The nodes and weights of an attention or MLP block, as the tensor-parallel ranks would divide them.

    Raises Unsplittable unless `last`, a Gemm, ends a block that `ranks` can share. Changes nothing in the model.
    """

    def __init__(self, whole: WholeModel, last: NodeProto, ranks: int, slicers: dict[str, Slicer]) -> None:
        self.whole, self.ranks, self._slicers = whole, ranks, slicers
        self.n = n = Nodes(f"{last.output[0]}/share")
        self.slicings: dict[str, Slicing] = {}  # of the weights
        self.members: dict[str, NodeProto] = {last.output[0]: last}  # the nodes that it replaces, by first output
        self._slices: dict[str, tuple[Slicing, str]] = {}
        self._entered: dict[str, str] = {}

        x, weight, *bias = last.input
        is_plain = not attribute(last, "transA") and attribute(last, "alpha", 1) == attribute(last, "beta", 1) == 1
        if not is_plain or x not in whole.weighted or weight not in whole.weighted:
            raise Unsplittable
        transposed = attribute(last, "transB", 0)
        features = Slicing(1, self.divided(whole.facts[x].shape[1]))
        operands = self.slice_of(x, features), self.slice_of(weight, Slicing(transposed, features.run))
        total = n.Div(n.Gemm(*operands, transB=transposed), OUT_OF_BLOCK)
        n.rename(n.Add(total, *bias) if any(bias) else total, last.output[0])
        self._check_closed()

    def count(self, operator: str) -> int:
        return sum(node.op_type == operator for node in self.members.values())

    def _check_closed(self) -> None:
        """If anything else read a whole tensor of the block, every rank would have to compute or hold that too."""
        links = self.whole.links
        for name in self._slices:
            readers = (node.output[0] for node in links.consumers(name))
            is_needed = name in links.outputs or name in self._entered or not all(r in self.members for r in readers)
            if name in self.whole.weighted and is_needed:
                raise Unsplittable
        if self.count("Gemm") < 2:
            raise Unsplittable

    def slice_of(self, tensor: str, slicing: Slicing) -> str:
        if tensor not in self._slices:
            if _sizes_of(self.whole.facts[tensor].shape)[slicing.axis] % (slicing.run * self.ranks):
                raise Unsplittable
            self._make_slice(tensor, slicing)
        made_as, name = self._slices[tensor]
        if made_as != slicing:
            raise Unsplittable
        return name

    def _make_slice(self, tensor: str, slicing: Slicing) -> None:
        node = self.whole.links.producer(tensor)
        if tensor in self.whole.weights:
            self.slicings[tensor], self._slices[tensor] = slicing, (slicing, tensor)
            return
        try:
            if node is None or node.op_type not in self._slicers:
                raise Unsplittable
            made = self._slicers[node.op_type](self, Op(node, self.whole.facts), slicing)
        except Unsplittable:
            if tensor in self.whole.weighted:
                raise
            self._slices[tensor] = slicing, self._picked(tensor, slicing)
            return
        self.members[node.output[0]] = node
        self._slices |= {name: (slicing, own) for name, own in zip(node.output, made, strict=False)}

    def _picked(self, tensor: str, slicing: Slicing) -> str:
        """For what all ranks have anyway, such as a mask for each head, or the numbers behind dropout."""
        size = self.whole.facts[tensor].shape[slicing.axis]
        if isinstance(size, Dim):
            raise Unsplittable
        by_rank = np.arange(size).reshape(-1, self.ranks, slicing.run).swapaxes(0, 1).reshape(self.ranks, -1)
        return self.n.Gather(tensor, self.n.Gather(by_rank, TENSOR_RANK), axis=slicing.axis)

    def entering(self, tensor: str) -> str:
        """A tensor that every rank reads whole."""
        if tensor not in self.whole.trained:
            return tensor
        if tensor not in self._entered:
            # Query, key and value each flatten the same input, whose gradient then needs one sum and not three.
            reshape = self.whole.links.producer(tensor, "Reshape")
            self._entered[tensor] = (
                self.n.Reshape(self.entering(reshape.input[0]), reshape.input[1])
                if reshape
                else self.n.Div(tensor, INTO_BLOCK)
            )
        return self._entered[tensor]

    def broadcasting(self, tensor: str, rank: int, slicing: Slicing) -> str:
        """What an operand contributes to a slice of a result with `rank` axes."""
        shape = self.whole.facts[tensor].shape
        axis = slicing.axis - rank + len(shape)
        return (
            self.entering(tensor) if axis < 0 or shape[axis] == 1 else self.slice_of(tensor, Slicing(axis, slicing.run))
        )

    def divided(self, size: Size, run: int = 1) -> int:
        if isinstance(size, Dim) or size % (self.ranks * run):
            raise Unsplittable
        return size // self.ranks

    def shape_of_slice(self, shape: Shape, slicing: Slicing) -> str:
        size = shape[slicing.axis]
        own = self.divided(size) if isinstance(size, int) else Dim.of_batch(self.divided(size.factor))
        if (
            made := sizes_at_run_time(
                self.n, self.whole.model, (*shape[: slicing.axis], own, *shape[slicing.axis + 1 :])
            )
        ) is None:
            raise Unsplittable
        return made

    def reshaped(self, slicing: Slicing, shape: Shape, other: Shape) -> Slicing:
        """The same elements in another shape."""
        elements, sizes = slicing.run * math.prod(_sizes_of(shape)[slicing.axis + 1 :]), _sizes_of(other)
        for axis, size in enumerate(sizes):
            stride = math.prod(sizes[axis + 1 :])
            if elements % stride == 0 and stride * size % (elements * self.ranks) == 0:
                return Slicing(axis, elements // stride)
        raise Unsplittable
