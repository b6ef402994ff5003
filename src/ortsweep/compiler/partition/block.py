"""Splits one block over the tensor-parallel ranks, by asking backwards from its last dense layer.

That layer takes only a rank's slice of its input's features. Each operator before it says what slice of its own inputs
it then needs, until dense layers are reached that make such a slice from whole inputs and a slice of their weights. So
no pattern is matched: MLPs, gated MLPs and attention of any arrangement come out of the same few functions.

So do LoRA's adapters. Where a layer's columns are split, so are the rows of its B. Beside the last layer, A is a second
end of the block, whose small result the ranks sum too. The other matrix of each adapter stays whole.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from onnx import NodeProto

from ortsweep.compiler.frontend.dropout import Table
from ortsweep.compiler.partition.fused import FusedLayer
from ortsweep.compiler.partition.markers import INTO_BLOCK, OUT_OF_BLOCK
from ortsweep.compiler.partition.share import Share, Unsplittable, WholeModel, joined
from ortsweep.ir.dims import (
    BATCH_SIZE,
    LENGTH,
    RANK,
    Dim,
    Shape,
    Size,
    is_regular,
    product,
    sizes_at,
    symbol,
    symbols_in,
)
from ortsweep.ir.edit import attribute
from ortsweep.ir.program import TENSOR_RANK
from ortsweep.ir.rewrite import Op, reshaped
from ortsweep.ir.sizes import are_at_hand, sizes_tensor
from ortsweep.ir.slicing import Slicing

_PRIMES = {BATCH_SIZE: 10007, LENGTH: 10009, RANK: 10037}  # so that no slice can cut through one of them
_LONGEST_PATH = 100  # in nodes. A search that goes further has left the block, and would run through every layer


def _sizes_of(shape: Shape) -> list[int]:
    if not is_regular(shape):
        raise Unsplittable
    return sizes_at(shape, _PRIMES)


def _with_symbols(size: int) -> Size:
    """The inverse of that."""
    for name, prime in _PRIMES.items():
        if size % prime == 0:
            return product([symbol(name), _with_symbols(size // prime)])
    return size


# Takes the node and the split of one of its outputs. Returns a rank's slice of each output.
Slicer = Callable[["SplitBlock", Op, Slicing], Sequence[str]]


class SplitBlock(Share):
    """The nodes and weights of an attention or MLP block, as the tensor-parallel ranks would divide them.

    Raises Unsplittable unless `last`, a Gemm, ends a block that `ranks` can share. Changes nothing in the model.
    """

    def __init__(self, whole: WholeModel, last: NodeProto, ranks: int, slicers: dict[str, Slicer]) -> None:
        super().__init__(whole, last, ranks)
        self._slicers = slicers
        self._slices: dict[str, tuple[Slicing, str]] = {}
        self._entered: dict[str, str] = {}
        self._fused_parts: dict[str, str] = {}  # a rank's columns of each result of a fused layer
        self._depth = 0
        self.is_self_contained = True
        """Whether it has no fused layer of unequal parts, and shares no weight with another block."""

        ends = list(filter(None, [last, whole.adapter_beside(last)]))
        self.members |= {end.output[0]: end for end in ends}
        self.results = list(self.members)
        for end in ends:
            self._sum_over_ranks(end)
        self._check_closed(last.input[2:])
        self._join_whole_parts()
        self.kind = "attention block" if self.count("Softmax") else "MLP block"

    def _sum_over_ranks(self, dense: NodeProto) -> None:
        """Each rank multiplies its slice of the features by its slice of the weight."""
        (x, weight, *bias), whole, n = dense.input, self.whole, self.n
        is_plain = not attribute(dense, "transA") and attribute(dense, "alpha", 1) == attribute(dense, "beta", 1) == 1
        if not is_plain or x not in whole.weighted or weight not in whole.weighted:
            raise Unsplittable
        transposed = attribute(dense, "transB", 0)
        features = Slicing(1, self.divided(whole.facts[x].shape[1]))
        operands = self.slice_of(x, features), self.slice_of(weight, Slicing(transposed, features.run))
        total = n.Div(n.Gemm(*operands, transB=transposed), OUT_OF_BLOCK)
        n.rename(n.Add(total, *bias) if any(bias) else total, dense.output[0])

    def count(self, operator: str) -> int:
        return sum(node.op_type == operator for node in self.members.values())

    def _check_closed(self, read_whole: Sequence[str]) -> None:
        """If anything else read a whole tensor of the block, every rank would have to compute or hold that too."""
        links = self.whole.links
        for name in self.whole.weighted.intersection(self._slices):
            if name in links.outputs or name in self._entered or name in read_whole:
                raise Unsplittable
            if not all(node.output[0] in self.members for node in links.consumers(name)):
                if name in self.whole.after_layers:
                    raise Unsplittable
                # Such as T5's position bias. Its other readers may be blocks that need the same slice.
                self.is_self_contained = False
        if sum(map(self.whole.is_layer, self.members.values())) < 2:
            raise Unsplittable

    def _join_whole_parts(self) -> None:
        """The one key and value of multi-query attention serve all ranks. Each computes some of their columns."""
        for name, own in self._fused_parts.items():
            if name not in self._slices:
                columns = self.n.Transpose(joined(self.n, own, self.ranks, 2), perm=[1, 0, 2])
                self.n.rename(reshaped(self.n, columns, self.whole.facts[name].shape), name)
                self.results.append(name)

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
        if tensor in self.whole.after_layers and self._outlives_the_block(tensor):  # such as the residual stream
            raise Unsplittable
        if node and (layer := FusedLayer.before(self.whole, node)):
            self._slices[tensor] = slicing, self._part_of(layer, tensor, slicing)
            return
        self._depth += 1
        try:
            if node is None or node.op_type not in self._slicers or self._depth > _LONGEST_PATH:
                raise Unsplittable
            if Table.named(tensor):  # the native kernels know a part of a whole table
                raise Unsplittable
            made = self._slicers[node.op_type](self, Op(node, self.whole.facts), slicing)
        except Unsplittable:
            if tensor in self.whole.weighted:
                raise
            self._slices[tensor] = slicing, self._picked(tensor, slicing)
            return
        finally:
            self._depth -= 1
        self.members[node.output[0]] = node
        self._slices |= {name: (slicing, own) for name, own in zip(node.output, made, strict=False)}

    def _outlives_the_block(self, tensor: str) -> bool:
        position = self.whole.position
        return any(position[node.output[0]] > position[self.results[-1]] for node in self.whole.links.consumers(tensor))

    def _part_of(self, layer: FusedLayer, tensor: str, slicing: Slicing) -> str:
        """A rank has a share of each part's columns, and computes them all in one product."""
        shape = self.whole.facts[tensor].shape
        if self.reshaped(slicing, shape, (layer.rows, layer.widths[tensor])) != (1, self.divided(layer.widths[tensor])):
            raise Unsplittable
        if tensor not in self._fused_parts:
            turns = tuple(map(self.divided, layer.widths.values()))
            columns = functools.reduce(self.n.Add, [self._columns_of(dense, turns) for dense in layer.terms])
            parts = self.n.several("Split", len(turns), columns, turns, axis=1)
            self._fused_parts |= zip(layer.widths, parts, strict=True)
            self.members |= {node.output[0]: node for node in layer.nodes}
            self.is_self_contained = False
        return self.n.Reshape(self._fused_parts[tensor], self.shape_of_slice(shape, slicing))

    def _columns_of(self, dense: Op, turns: tuple[int, ...]) -> str:
        x, weight, *bias = filter(None, dense.inputs)
        operands = [self.entering(x), self.slice_of(weight, Slicing(1 - dense.get("transB", 0), turns))]
        operands += [self.slice_of(name, Slicing(0, turns)) for name in bias]
        return self.n.Gemm(*operands, **dense.attributes)

    def _picked(self, tensor: str, slicing: Slicing) -> str:
        """For what all ranks have anyway, such as a mask for each head, or the numbers behind dropout."""
        shape, axis, n = self.whole.facts[tensor].shape, slicing.axis, self.n
        rounds = _with_symbols(_sizes_of(shape)[axis] // (slicing.run * self.ranks))
        parted = *shape[:axis], rounds, self.ranks, _with_symbols(slicing.run), *shape[axis + 1 :]
        if not are_at_hand(parted) or BATCH_SIZE in symbols_in(shape[axis : axis + 1]):
            raise Unsplittable
        own = n.Gather(n.Reshape(tensor, sizes_tensor(parted)), TENSOR_RANK, axis=axis + 1)
        return n.Reshape(own, self.shape_of_slice(shape, slicing))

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
        own = self.divided(size) if isinstance(size, int) else replace(size, factor=self.divided(int(size.factor)))
        if not are_at_hand(shape):
            raise Unsplittable
        return sizes_tensor([*shape[: slicing.axis], own, *shape[slicing.axis + 1 :]])

    def reshaped(self, slicing: Slicing, shape: Shape, other: Shape) -> Slicing:
        """The same elements in another shape."""
        elements, sizes = slicing.run * math.prod(_sizes_of(shape)[slicing.axis + 1 :]), _sizes_of(other)
        for axis, size in enumerate(sizes):
            stride = math.prod(sizes[axis + 1 :])
            if elements % stride == 0 and stride * size % (elements * self.ranks) == 0:
                return Slicing(axis, elements // stride)
        raise Unsplittable
