"""Computes a large output layer and its cross-entropy in chunks of rows, in standard operators.

This is for ONNX Runtime where the native kernel cannot run: on a GPU, in mixed precision, or without a C++ compiler.
"""

import itertools
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto

from ortsweep.compiler.targets.cross_entropy_pattern import CrossEntropy, OutputLayer, replace_cross_entropy
from ortsweep.compiler.tidy import sizes_at_run_time
from ortsweep.ir.dims import Dim, Shape, Size, elements_per_sample, fixed_sizes, is_regular
from ortsweep.ir.edit import Nodes, copy_of, declare
from ortsweep.ir.facts import declared_facts

# Each chunk adds to the weight's whole gradient, so small ones cost more time than they save memory.
_FEWEST_CLASSES, _FEWEST_ROWS_OF_A_SAMPLE, _MOST_CHUNKS = 4096, 32, 8


def with_loss_in_chunks(gradient_graph: ModelProto) -> ModelProto:
    """Returns a copy of the graph that holds only a part of the logits at a time, if there are many."""
    model = copy_of(gradient_graph)
    replace_cross_entropy(model, declared_facts(model), partial(_in_chunks, model))
    return model


def _in_chunks(model: ModelProto, found: CrossEntropy, n: Nodes) -> list[str]:
    if (layer := found.layer) is None or layer.gemm.facts[found.logits].dtype != np.float32:
        return []
    rows, classes = layer.gemm.output_shape
    per_sample = elements_per_sample((rows,))
    count = min(per_sample // _FEWEST_ROWS_OF_A_SAMPLE, _MOST_CHUNKS)
    if not isinstance(classes, int) or classes < _FEWEST_CLASSES or count < 2 or not is_regular([rows]):
        return []
    edges = itertools.pairwise(per_sample * number // count for number in range(count + 1))
    sizes = tuple(end - first if isinstance(rows, int) else Dim.of_batch(end - first) for first, end in edges)
    split = sizes_at_run_time(n, model, sizes)
    parts = (n.several("Split", count, name, split, axis=0) for name in (layer.gemm.x, found.labels, found.incoming))
    chunks = _Chunks(model, n, layer, found.floor)
    for size, *operands in zip(sizes, *parts, strict=True):
        chunks.add(size, *operands)
    return chunks.results()


class _Chunks:
    """Builds the nodes of one chunk after the other, and declares the large tensors."""

    def __init__(self, model: ModelProto, n: Nodes, layer: OutputLayer, floor: float) -> None:
        self._model, self._n, self._layer, self._floor = model, n, layer, floor
        self._chosen: list[str] = []
        self._of_x: list[str] = []
        self._of_weight = self._of_bias = ""

    def add(self, rows: Size, x: str, labels: str, incoming: str) -> None:
        n, (gemm, scale, cap, wanted) = self._n, self._layer
        is_transposed, weight = gemm.get("transB", 0), gemm.inputs[1]
        of_rows, of_logits = (rows, gemm.shape()[1]), (rows, gemm.output_shape[1])
        logits = partial(self._declared, of_logits)
        x = self._declared(of_rows, self._after_the_last(x))
        scores = self._product(of_logits, x, *gemm.inputs[1:], transB=is_transposed)
        if scale != 1:
            scores = logits(n.Mul(scores, np.float32(scale)))
        if cap:
            scores = logits(n.Mul(bounded := logits(n.Tanh(scores)), np.float32(cap)))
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
        errors = logits(n.Mul(errors, n.Mul(incoming, np.float32(-scale * (cap or 1)))))
        if cap:
            errors = logits(n.Mul(errors, logits(n.Sub(np.float32(1), logits(n.Mul(bounded, bounded))))))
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
