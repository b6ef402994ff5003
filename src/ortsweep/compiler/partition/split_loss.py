"""Cross-entropy whose classes are spread over the tensor-parallel ranks, and its gradient.

A rank computes its logits for a few classes at a time, and keeps a few numbers of each chunk for each row. One small
sum over the ranks then gives every rank the loss. The backward pass computes each chunk again. All of it is in
standard operators, for either executor, any device and mixed precision.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.compiler.partition.markers import PREFIX, STAND_IN
from ortsweep.compiler.partition.share import spread
from ortsweep.data.loader.feed import LABELS
from ortsweep.ir.edit import Nodes, declare, replace_all
from ortsweep.ir.links import replace_writers
from ortsweep.ir.program import RANKS_DOMAIN, TENSOR_RANK

_FEWEST_AT_ONCE, _MOST_CHUNKS = 2048, 16
_IMPOSSIBLE = -1e30  # the logit of padding. Infinity would make NaN of a chunk that has nothing else
_OPERANDS = tuple(f"{PREFIX}loss/{role}" for role in ("input", "weight", "bias"))
_RESULT = f"{PREFIX}loss/result"


class Step(NamedTuple):
    """What a model does to all its logits: "Mul" by a factor, or "Tanh"."""

    operator: str
    factor: float = 1.0


class _Chunk(NamedTuple):
    """A few of a rank's classes. The tensors about labels are [rows, 1]."""

    first: int
    weight: str
    logits: str
    tanhs: list[str]  # the result of each such step
    has_label: str
    label: str  # its place in the chunk, or 0 if it is elsewhere


@dataclass(frozen=True)
class SplitLoss:
    """An output layer with `classes` classes, of which each rank has `run`, with padding on the last."""

    classes: int
    run: int
    ranks: int
    class_axis: int  # of the weight
    steps: Sequence[Step]
    offsets: np.ndarray | None  # added to the logits after the steps

    def stand_in(self, n: Nodes, operands: Sequence[str], result: str) -> None:
        """Adds nodes with the real ones' inputs and cost, and with markers by which their gradients are found again.

        `operands` are the rows, the weight and any bias. `result` stands for each row's log-probability of its label.
        """
        marked = [
            n.Div(name, marker, output=f"{STAND_IN}{slot}")
            for slot, (name, marker) in enumerate(zip(operands, _OPERANDS, strict=False))
        ]
        logits = n.Gemm(*marked, transB=1 - self.class_axis, output=f"{STAND_IN}logits")
        n.Div(n.ReduceSum(logits, [1], output=f"{STAND_IN}sum"), _RESULT, output=result)

    def resolve(self, model: ModelProto, forward_tensors: set[str], predicted: str = "") -> None:
        """Puts the real nodes in place of those that stand in, and of their gradients if the graph has any.

        With `predicted`, a tensor of that name holds each row's most likely class.
        """
        marked: dict[bool, dict[str, NodeProto]] = {True: {}, False: {}}
        for node in model.graph.node:
            if node.op_type == "Div" and node.input[1] in (*_OPERANDS, _RESULT):
                marked[node.output[0] in forward_tensors][node.input[1]] = node
        forward, backward, n = marked[True], marked[False], Nodes("ortsweep/split_loss")
        operands = [forward[marker].input[0] for marker in _OPERANDS if marker in forward]
        total, of_label, best = self._summarize(n, operands)
        results = {forward[_RESULT].output[0]: n.Sub(of_label, total)} | ({predicted: best} if predicted else {})
        if backward:
            wanted = [marker in backward for marker in _OPERANDS]
            gradients = self._gradients(n, operands, total, backward[_RESULT].input[0], wanted)
            results |= {backward[key].output[0]: each for key, each in zip(_OPERANDS, gradients, strict=True) if each}
        for name, tensor in results.items():
            n.Identity(tensor, output=name)
        if predicted:
            model.graph.output.append(declare(predicted, np.int64, [None, 1]))
        replace_writers(model, results, n.made)
        graph = model.graph
        replace_all(graph.input, (each for each in graph.input if each.name not in (*_OPERANDS, _RESULT)))
        left = [node.name for node in graph.node if not {*_OPERANDS, _RESULT}.isdisjoint(node.input)]
        assert not left, f"the gradient builder changed the markers in {left}"

    def _chunks(self, n: Nodes, operands: Sequence[str]) -> Iterator[_Chunk]:
        x, weight, *bias = operands
        width = _FEWEST_AT_ONCE * -(-self.run // (_FEWEST_AT_ONCE * _MOST_CHUNKS))
        labels = n.Sub(n.Reshape(LABELS, [-1, 1]), n.Mul(TENSOR_RANK, self.run))
        added = np.full(self.ranks * self.run, _IMPOSSIBLE, np.float32)
        added[: self.classes] = 0 if self.offsets is None else np.maximum(self.offsets, _IMPOSSIBLE)
        for first in range(0, self.run, width):
            end = min(first + width, self.run)
            part = n.Slice(weight, [first], [end], [self.class_axis])
            logits = n.Gemm(x, part, *(n.Slice(name, [first], [end]) for name in bias), transB=1 - self.class_axis)
            logits, tanhs = _wide(n, logits), []
            for step in self.steps:
                logits = n.Tanh(logits) if step.operator == "Tanh" else n.Mul(logits, np.float32(step.factor))
                tanhs += [logits] * (step.operator == "Tanh")
            if (by_rank := added.reshape(self.ranks, -1)[:, first:end]).any():
                logits = n.Add(logits, n.Gather(by_rank, TENSOR_RANK))
            has_label = n.And(n.Not(n.Less(labels, first)), n.Less(labels, end))
            yield _Chunk(first, part, logits, tanhs, has_label, n.Where(has_label, n.Sub(labels, first), 0))

    def _summarize(self, n: Nodes, operands: Sequence[str]) -> tuple[str, str, str]:
        """Each row's log-sum-exp over all ranks' classes, the logit of its label, and its most likely class."""
        summaries = []
        for chunk in self._chunks(n, operands):
            total, highest, best = _log_sum_exp(n, chunk.logits)
            of_label = n.Where(chunk.has_label, n.GatherElements(chunk.logits, chunk.label, axis=1), np.float32(0))
            best = n.Cast(n.Add(best, n.Add(n.Mul(TENSOR_RANK, self.run), chunk.first)), to=TensorProto.FLOAT)
            summaries.append(n.Concat(total, of_label, highest, best, axis=1))
        own = n.Reshape(n.Concat(*summaries, axis=1), [-1, len(summaries), 4])
        of_all = n.Transpose(n.AllReduce(spread(n, own, self.ranks, 3), domain=RANKS_DOMAIN), perm=[3, 1, 0, 2])
        of_all = n.Reshape(of_all, [4, -1, self.ranks * len(summaries)])
        totals, of_labels, highests, bests = (n.Gather(of_all, number) for number in range(4))
        total, _, _ = _log_sum_exp(n, totals)
        best = n.Cast(n.GatherElements(bests, n.ArgMax(highests, axis=1), axis=1), to=TensorProto.INT64)
        return total, n.ReduceSum(of_labels, [1]), best

    def _gradients(
        self, n: Nodes, operands: Sequence[str], total: str, incoming: str, wanted: Sequence[bool]
    ) -> list[str]:
        """The gradients of the rows, the weight and the bias, or "" where none is wanted."""
        x, of_x, of_weight, of_bias = operands[0], "", [], []
        factors = n.Mul(incoming, np.float32(-np.prod([step.factor for step in self.steps])))
        for chunk in self._chunks(n, operands):
            one = n.Neg(n.Cast(chunk.has_label, to=TensorProto.FLOAT))
            errors = n.ScatterElements(n.Exp(n.Sub(chunk.logits, total)), chunk.label, one, axis=1, reduction="add")
            errors = n.Mul(errors, factors)
            for tanh in chunk.tanhs:
                errors = n.Mul(errors, n.Sub(np.float32(1), n.Mul(tanh, tanh)))
            if wanted[0]:
                term = _wide(n, n.Gemm(errors, chunk.weight, transB=self.class_axis))
                of_x = n.Add(of_x, term) if of_x else term
                total = _after(n, total, of_x)
            if wanted[1]:
                of_weight.append(_wide(n, n.Gemm(*((x, errors) if self.class_axis else (errors, x)), transA=1)))
                total = _after(n, total, of_weight[-1])
            if wanted[2]:
                of_bias.append(n.ReduceSum(errors, [0], keepdims=0))
                total = _after(n, total, of_bias[-1])
        return [
            of_x and n.Add(of_x, n.Sub(total, total)),  # after the last chunk's other gradients too
            n.Concat(*of_weight, axis=self.class_axis) if of_weight else "",
            n.Concat(*of_bias, axis=0) if of_bias else "",
        ]


def _log_sum_exp(n: Nodes, logits: str) -> tuple[str, str, str]:
    """For each row that, its highest logit, and where this is. LogSoftmax has a faster kernel than ReduceLogSumExp."""
    best = n.ArgMax(logits, axis=1)
    highest = n.GatherElements(logits, best, axis=1)
    return n.Sub(highest, n.GatherElements(n.LogSoftmax(logits, axis=1), best, axis=1)), highest, best


def _wide(n: Nodes, product: str) -> str:
    """Under mixed precision, this keeps what follows a product in float32. Otherwise it does nothing."""
    return n.Cast(product, to=TensorProto.FLOAT)


def _after(n: Nodes, tensor: str, other: str) -> str:
    """The same values, but only once `other` exists.

    Nodes run when an output first needs them. Without this, every chunk would wait in memory for the last output.
    """
    return n.Add(tensor, n.Mul(n.Slice(n.Reshape(other, [-1]), [0], [1]), np.float32(0)))
