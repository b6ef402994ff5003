"""Computes a large output layer and its loss in chunks of rows, in standard operators.

For cross-entropy, this is for ONNX Runtime where the native kernel cannot run: on a GPU, in mixed precision, or without
a C++ compiler.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from ortsweep.compiler.fusions.cross_entropy.pattern import (
    CrossEntropy,
    LoneLayer,
    on_counted_rows,
    replace_cross_entropy,
)
from ortsweep.ir.dims import Dim, Shape, Size, elements_per_sample, fixed_sizes, is_regular, product
from ortsweep.ir.edit import Nodes, declare
from ortsweep.ir.facts import Facts
from ortsweep.ir.rewrite import Op
from ortsweep.ir.sizes import sizes_tensor

# Each chunk adds to the weight's whole gradient, so small ones cost more time than they save memory.
_FEWEST_CLASSES, _FEWEST_ROWS_OF_A_SAMPLE, _MOST_CHUNKS = 4096, 32, 8


class Chunk(NamedTuple):
    """Some of the rows. The large tensors of their nodes are declared, for later passes and the memory prediction."""

    model: ModelProto
    n: Nodes
    rows: Size
    classes: int

    def declared(self, shape: Shape, tensor: str) -> str:
        self.model.graph.value_info.append(declare(tensor, np.float32, shape))
        return tensor

    def like_logits(self, tensor: str) -> str:
        return self.declared((self.rows, self.classes), tensor)

    def product(self, shape: Shape, *operands: str, **attributes: int) -> str:
        """Under mixed precision, the Cast keeps what follows in float32."""
        product = self.declared(shape, self.n.Gemm(*operands, **attributes))
        return self.declared(shape, self.n.Cast(product, to=TensorProto.FLOAT))

    def layer(self, gemm: Op, x: str) -> str:
        """Returns what that dense layer makes of these rows of its input."""
        self.declared((self.rows, gemm.shape()[1]), x)
        return self.product((self.rows, gemm.output_shape[1]), x, *gemm.inputs[1:], transB=gemm.get("transB", 0))


# Takes a chunk, its logits, its labels and its rows of any further tensors. Returns each row's result, which is high
# for good logits, and the negative of that result's gradient.
OfChunk = Callable[..., tuple[str, str]]


def fuse_output_layer(model: ModelProto, facts: Facts) -> None:
    """Has the graph hold only a part of the logits at a time, if there are many. Changes the model."""

    def fuse(found: CrossEntropy, n: Nodes) -> list[str]:
        if not found.layer or facts[found.logits].dtype != np.float32 or not (count := count_chunks(found.layer)):
            return []
        return on_counted_rows(model, found, n, partial(in_chunks, model, count, partial(_cross_entropy, found.floor)))

    replace_cross_entropy(model, facts, fuse)


def count_chunks(layer: LoneLayer) -> int:
    """Returns 0 for a layer that is better left whole."""
    classes, count = layer.gemm.output_shape[1], elements_per_sample((layer.rows,)) // _FEWEST_ROWS_OF_A_SAMPLE
    if not isinstance(classes, int) or classes < _FEWEST_CLASSES or not is_regular([layer.rows]):
        return 0
    return min(max(count, 1), _MOST_CHUNKS)


def in_chunks(model: ModelProto, count: int, loss: OfChunk, found: CrossEntropy, n: Nodes, *further: str) -> list[str]:
    """Returns the rows' results and the layer's gradients. Rows of zeros, which have none, make the chunks equal."""
    layer = found.layer
    assert layer, "only a dense one comes here"
    rows = sizes_tensor([layer.rows])
    pads = n.Concat([0, 0], added := n.Mod(n.Neg(rows), count), [0], axis=0)
    labels = n.Concat(found.labels, n.Expand(0, n.Concat(added, [1], axis=0)), axis=0)  # CUDA pads no whole numbers
    operands = labels, *(n.Pad(name, pads) for name in (found.incoming, layer.x, *further))
    parts = [n.several("Split", count, name, axis=0, num_outputs=count) for name in operands]
    size, (classes,) = product([layer.rows, Dim((), 1 / count, "chunk")]), fixed_sizes(layer.gemm.output_shape[1:])
    chunks = _Chunks(Chunk(model, n, size, classes), layer, loss)
    for each in zip(*parts, strict=True):
        chunks.add(*each)
    chosen, of_x, *others = chunks.results()
    return [*(name and n.Slice(name, [0], rows, [0]) for name in (chosen, of_x)), *others]


def less_the_labels(chunk: Chunk, probabilities: str, labels: str) -> str:
    """Takes 1 from each row, at its label."""
    lowered = chunk.n.Sub(chunk.n.GatherElements(probabilities, labels, axis=1), np.float32(1))
    return chunk.like_logits(chunk.n.ScatterElements(probabilities, labels, lowered, axis=1))


def _cross_entropy(floor: float, chunk: Chunk, logits: str, labels: str) -> tuple[str, str]:
    n, like_logits = chunk.n, chunk.like_logits
    logs = like_logits(n.LogSoftmax(logits, axis=1))
    chosen, errors = n.GatherElements(logs, labels, axis=1), like_logits(n.Exp(logs))
    if floor:
        chosen = n.Add(chosen, n.Mul(n.ReduceSum(logs, [1]), np.float32(floor)))
        mass = np.float32(1 + floor * chunk.classes)
        errors = like_logits(n.Sub(like_logits(n.Mul(errors, mass)), np.float32(floor)))
    return chosen, less_the_labels(chunk, errors, labels)


class _Chunks:
    """Builds the nodes of one chunk after the other."""

    def __init__(self, chunk: Chunk, layer: LoneLayer, loss: OfChunk) -> None:
        self._chunk, self._n, self._layer, self._loss = chunk, chunk.n, layer, loss
        self._chosen: list[str] = []
        self._of_x: list[str] = []
        self._of_weight = self._of_bias = ""

    def add(self, labels: str, incoming: str, *matrices: str) -> None:
        n, chunk, (gemm, _, _, shaping, wanted) = self._n, self._chunk, self._layer
        is_transposed, weight = gemm.get("transB", 0), gemm.inputs[1]
        x, *further = map(self._after_the_last, matrices)
        logits, tanh = shaping.apply(n, chunk.layer(gemm, x), chunk.like_logits)
        chosen, errors = self._loss(chunk, logits, labels, *further)
        self._chosen.append(chosen)
        errors = shaping.gradient(n, errors, incoming, tanh, chunk.like_logits)
        if wanted[0]:
            self._of_x.append(chunk.product((chunk.rows, gemm.shape()[1]), errors, weight, transB=1 - is_transposed))
        if wanted[1]:
            term = chunk.product(gemm.shape(1), *((errors, x) if is_transposed else (x, errors)), transA=1)
            self._of_weight = chunk.declared(gemm.shape(1), n.Add(self._of_weight, term)) if self._of_weight else term
        if wanted[2]:
            term = n.ReduceSum(errors, [0], keepdims=0)
            self._of_bias = n.Add(self._of_bias, term) if self._of_bias else term

    def results(self) -> list[str]:
        """The rows' results, and the gradients of the layer's inputs."""
        n = self._n
        of_x = n.Concat(*self._of_x, axis=0) if self._of_x else ""
        self._of_x = [of_x]  # before the loss too, or recomputation would run the chunks again for it
        return [self._after_the_last(n.Concat(*self._chosen, axis=0)), of_x, self._of_weight, self._of_bias]

    def _after_the_last(self, matrix: str) -> str:
        """The same matrix, but only once the last chunk is done with its logits.

        Nodes are ordered by when an output first needs them, which would keep every chunk for the backward pass.
        """
        n, done = self._n, filter(None, [*self._chosen[-1:], *self._of_x[-1:], self._of_weight, self._of_bias])
        nothing = [n.Shape(name, end=0) for name in done]
        return n.Reshape(matrix, n.Concat([0, 0], *nothing, axis=0)) if nothing else matrix
