"""Computes a large output layer and its cross-entropy in chunks of rows, in standard operators.

This is for ONNX Runtime where the native kernel cannot run: on a GPU, in mixed precision, or without a C++ compiler.
"""

from functools import partial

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
from ortsweep.ir.sizes import sizes_tensor

# Each chunk adds to the weight's whole gradient, so small ones cost more time than they save memory.
_FEWEST_CLASSES, _FEWEST_ROWS_OF_A_SAMPLE, _MOST_CHUNKS = 4096, 32, 8


def fuse_output_layer(model: ModelProto, facts: Facts) -> None:
    """Has the graph hold only a part of the logits at a time, if there are many. Changes the model."""

    def fuse(found: CrossEntropy, n: Nodes) -> list[str]:
        if (layer := found.layer) is None or facts[found.logits].dtype != np.float32:
            return []
        classes, count = layer.gemm.output_shape[1], elements_per_sample((layer.rows,)) // _FEWEST_ROWS_OF_A_SAMPLE
        if not isinstance(classes, int) or classes < _FEWEST_CLASSES or not is_regular([layer.rows]):
            return []
        return on_counted_rows(model, found, n, partial(_in_chunks, model, min(max(count, 1), _MOST_CHUNKS)))

    replace_cross_entropy(model, facts, fuse)


def _in_chunks(model: ModelProto, count: int, found: CrossEntropy, n: Nodes) -> list[str]:
    """Rows of zeros, which have no gradient, make the chunks equal."""
    layer = found.layer
    assert layer, "only a dense one comes here"
    rows = sizes_tensor([layer.rows])
    pads = n.Concat([0, 0], added := n.Mod(n.Neg(rows), count), [0], axis=0)
    labels = n.Concat(found.labels, n.Expand(0, n.Concat(added, [1], axis=0)), axis=0)  # CUDA pads no whole numbers
    operands = n.Pad(layer.x, pads), labels, n.Pad(found.incoming, pads)
    parts = [n.several("Split", count, name, axis=0, num_outputs=count) for name in operands]
    size = product([layer.rows, Dim((), 1 / count, "chunk")])
    chunks = _Chunks(model, n, layer, found.floor)
    for each in zip(*parts, strict=True):
        chunks.add(size, *each)
    chosen, of_x, *others = chunks.results()
    return [*(name and n.Slice(name, [0], rows, [0]) for name in (chosen, of_x)), *others]


class _Chunks:
    """Builds the nodes of one chunk after the other, and declares the large tensors."""

    def __init__(self, model: ModelProto, n: Nodes, layer: LoneLayer, floor: float) -> None:
        self._model, self._n, self._layer, self._floor = model, n, layer, floor
        self._chosen: list[str] = []
        self._of_x: list[str] = []
        self._of_weight = self._of_bias = ""

    def add(self, rows: Size, x: str, labels: str, incoming: str) -> None:
        n, (gemm, _, _, shaping, wanted) = self._n, self._layer
        is_transposed, weight = gemm.get("transB", 0), gemm.inputs[1]
        of_rows, of_logits = (rows, gemm.shape()[1]), (rows, gemm.output_shape[1])
        logits = partial(self._declared, of_logits)
        x = self._declared(of_rows, self._after_the_last(x))
        scores, tanh = shaping.apply(n, self._product(of_logits, x, *gemm.inputs[1:], transB=is_transposed), logits)
        logs = logits(n.LogSoftmax(scores, axis=1))
        chosen, errors = n.GatherElements(logs, labels, axis=1), logits(n.Exp(logs))
        of_label = n.Exp(chosen)
        if floor := np.float32(self._floor):
            chosen = n.Add(chosen, n.Mul(n.ReduceSum(logs, [1]), floor))
            mass = np.float32(1 + self._floor * fixed_sizes(of_logits[1:])[0])
            errors = logits(n.Sub(logits(n.Mul(errors, mass)), floor))
            of_label = n.GatherElements(errors, labels, axis=1)
        self._chosen.append(chosen)
        errors = logits(n.ScatterElements(errors, labels, n.Sub(of_label, np.float32(1)), axis=1))
        errors = shaping.gradient(n, errors, incoming, tanh, logits)
        if wanted[0]:
            self._of_x.append(self._product(of_rows, errors, weight, transB=1 - is_transposed))
        if wanted[1]:
            term = self._product(gemm.shape(1), *((errors, x) if is_transposed else (x, errors)), transA=1)
            self._of_weight = self._declared(gemm.shape(1), n.Add(self._of_weight, term)) if self._of_weight else term
        if wanted[2]:
            term = n.ReduceSum(errors, [0], keepdims=0)
            self._of_bias = n.Add(self._of_bias, term) if self._of_bias else term

    def results(self) -> list[str]:
        """The chosen log-probabilities, and the gradients of the layer's inputs."""
        n = self._n
        of_x = n.Concat(*self._of_x, axis=0) if self._of_x else ""
        self._of_x = [of_x]  # before the loss too, or recomputation would run the chunks again for it
        return [self._after_the_last(n.Concat(*self._chosen, axis=0)), of_x, self._of_weight, self._of_bias]

    def _declared(self, shape: Shape, tensor: str) -> str:
        self._model.graph.value_info.append(declare(tensor, np.float32, shape))
        return tensor

    def _product(self, shape: Shape, *operands: str, **attributes: int) -> str:
        """Under mixed precision, the Cast keeps what follows in float32."""
        product = self._declared(shape, self._n.Gemm(*operands, **attributes))
        return self._declared(shape, self._n.Cast(product, to=TensorProto.FLOAT))

    def _after_the_last(self, matrix: str) -> str:
        """The same matrix, but only once the last chunk is done with its logits.

        Nodes are ordered by when an output first needs them, which would keep every chunk for the backward pass.
        """
        n, done = self._n, filter(None, [*self._chosen[-1:], *self._of_x[-1:], self._of_weight, self._of_bias])
        nothing = [n.Shape(name, end=0) for name in done]
        return n.Reshape(matrix, n.Concat([0, 0], *nothing, axis=0)) if nothing else matrix
