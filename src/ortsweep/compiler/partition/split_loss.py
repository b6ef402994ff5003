"""Cross-entropy whose classes are spread over the tensor-parallel ranks, and its gradient.

A rank computes its logits for a few classes at a time, and keeps a few numbers of each chunk for each row. One small
sum over the ranks then gives every rank the loss. The backward pass computes each chunk again. All of it is in
standard operators, for either executor, any device and mixed precision.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.compiler.partition.markers import PREFIX, STAND_IN
from ortsweep.compiler.partition.share import spread
from ortsweep.data.loader.feed import LABELS
from ortsweep.ir import places
from ortsweep.ir.dims import COUNTED, Shape, Size, symbol
from ortsweep.ir.edit import Nodes, declare, replace_all
from ortsweep.ir.links import replace_writers
from ortsweep.ir.output_layer import Shaping, log_sum_exp
from ortsweep.ir.places import COUNTED_PLACES, declare_places
from ortsweep.ir.program import RANKS_DOMAIN, TENSOR_RANK

_FEWEST_AT_ONCE, _MOST_CHUNKS = 2048, 16
_IMPOSSIBLE = -1e30  # the logit of padding. Infinity would make NaN of a chunk that has nothing else
_OPERANDS = tuple(f"{PREFIX}loss/{role}" for role in ("input", "weight", "bias"))
_RESULT = f"{PREFIX}loss/result"


class _Chunk(NamedTuple):
    """A few of a rank's classes. The tensors about labels are [rows, 1]."""

    first: int
    classes: int
    weight: str
    logits: str
    tanh: str  # or "" without a cap
    has_label: str
    label: str  # its place in the chunk, or 0 if it is elsewhere
    floors: str  # with label smoothing, each class's, which is 0 for padding


@dataclass(frozen=True)
class SplitLoss:
    """An output layer with `classes` classes, of which each rank has `run`, with padding on the last."""

    rows: Size
    features: int
    classes: int
    run: int
    ranks: int
    class_axis: int  # of the weight
    shaping: Shaping
    offsets: np.ndarray | None  # added to the logits after the shaping
    floor: float  # with label smoothing, this multiple of the sum of a row's log-probabilities is added to its label's

    @property
    def mass(self) -> np.float32:
        """What a row's targets add up to."""
        return np.float32(1 + self.floor * self.classes)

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
        forward, backward = marked[True], marked[False]
        n, (x, *weights) = Nodes("ortsweep/split_loss"), (forward[key].input[0] for key in _OPERANDS if key in forward)
        declare_places(model, [COUNTED_PLACES])
        x, labels = (n.Gather(name, COUNTED_PLACES) for name in (x, n.Reshape(LABELS, [-1, 1])))
        builder = _Builder(n, replace(self, rows=symbol(COUNTED)), model, [x, *weights], labels)
        put_back = partial(places.spread, n, places=COUNTED_PLACES, rows=self.rows)
        total, of_label, best = builder.summarize()
        chosen = n.Sub(of_label, n.Mul(total, self.mass) if self.floor else total)
        results = {forward[_RESULT].output[0]: put_back(chosen)}
        results |= {predicted: put_back(best, dtype=np.int64)} if predicted else {}
        if backward:
            wanted = [marker in backward for marker in _OPERANDS]
            of_x, *others = builder.gradients(total, n.Gather(backward[_RESULT].input[0], COUNTED_PLACES), wanted)
            gradients = of_x and put_back(of_x), *others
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


class _Builder:
    """Builds the real nodes. It declares the large tensors, whose sizes later passes and the memory prediction need."""

    def __init__(self, n: Nodes, loss: SplitLoss, model: ModelProto, operands: Sequence[str], labels: str) -> None:
        self.n, self._loss, self._model, self._operands, self._labels = n, loss, model, operands, labels

    def summarize(self) -> tuple[str, str, str]:
        """Each row's log-sum-exp over all ranks' classes, its logits times their targets, and its most likely class."""
        n, loss, summaries = self.n, self._loss, []
        for chunk in self._chunks():
            total, highest, best = log_sum_exp(n, chunk.logits)
            of_label = n.Where(chunk.has_label, n.GatherElements(chunk.logits, chunk.label, axis=1), np.float32(0))
            if chunk.floors:
                of_label = n.Add(of_label, n.ReduceSum(n.Mul(chunk.logits, chunk.floors), [1]))
            best = n.Cast(n.Add(best, n.Add(n.Mul(TENSOR_RANK, loss.run), chunk.first)), to=TensorProto.FLOAT)
            summaries.append(n.Concat(total, of_label, highest, best, axis=1))
        own = n.Reshape(n.Concat(*summaries, axis=1), [-1, len(summaries), 4])
        of_all = n.AllReduce(spread(n, own, loss.ranks, 3), domain=RANKS_DOMAIN)
        of_all = n.Transpose(self._declared(of_all, loss.ranks, loss.rows, len(summaries), 4), perm=[3, 1, 0, 2])
        of_all = n.Reshape(of_all, [4, -1, loss.ranks * len(summaries)])
        totals, of_labels, highests, bests = (n.Gather(of_all, number) for number in range(4))
        total, _, _ = log_sum_exp(n, totals)
        best = n.Cast(n.GatherElements(bests, n.ArgMax(highests, axis=1), axis=1), to=TensorProto.INT64)
        return total, n.ReduceSum(of_labels, [1]), best

    def gradients(self, total: str, incoming: str, wanted: Sequence[bool]) -> list[str]:
        """The gradients of the rows, the weight and the bias, or "" where none is wanted."""
        n, loss, x = self.n, self._loss, self._operands[0]
        of_x, of_weight, of_bias = "", [], []
        for chunk in self._chunks():
            one = n.Neg(n.Cast(chunk.has_label, to=TensorProto.FLOAT))
            errors = n.Exp(n.Sub(chunk.logits, total))
            errors = n.Sub(n.Mul(errors, loss.mass), chunk.floors) if chunk.floors else errors
            errors = n.ScatterElements(errors, chunk.label, one, axis=1, reduction="add")
            errors = loss.shaping.gradient(n, errors, incoming, chunk.tanh, partial(self._like_logits, chunk.classes))
            if wanted[0]:
                term = self._product((loss.rows, loss.features), errors, chunk.weight, transB=loss.class_axis)
                of_x = self._declared(n.Add(of_x, term), loss.rows, loss.features) if of_x else term
                total = self._after(total, of_x)
            if wanted[1]:
                operands = (x, errors) if loss.class_axis else (errors, x)
                of_weight.append(self._product(self._weight_shape(chunk.classes), *operands, transA=1))
                total = self._after(total, of_weight[-1])
            if wanted[2]:
                of_bias.append(n.ReduceSum(errors, [0], keepdims=0))
                total = self._after(total, of_bias[-1])
        return [
            of_x and n.Add(of_x, n.Sub(total, total)),  # after the last chunk's other gradients too
            n.Concat(*of_weight, axis=loss.class_axis) if of_weight else "",
            n.Concat(*of_bias, axis=0) if of_bias else "",
        ]

    def _chunks(self) -> Iterator[_Chunk]:
        n, loss, (x, weight, *bias) = self.n, self._loss, self._operands
        width = _FEWEST_AT_ONCE * -(-loss.run // (_FEWEST_AT_ONCE * _MOST_CHUNKS))
        labels = n.Sub(self._labels, n.Mul(TENSOR_RANK, loss.run))
        added = np.full(loss.ranks * loss.run, _IMPOSSIBLE, np.float32)
        added[: loss.classes] = 0 if loss.offsets is None else np.maximum(loss.offsets, _IMPOSSIBLE)
        floors = np.float32(loss.floor) * (np.arange(len(added)) < loss.classes).reshape(loss.ranks, -1)
        for first in range(0, loss.run, width):
            end = min(first + width, loss.run)
            part = self._declared(n.Slice(weight, [first], [end], [loss.class_axis]), *self._weight_shape(end - first))
            of_bias = [self._declared(n.Slice(name, [first], [end]), end - first) for name in bias]
            logits = self._product((loss.rows, end - first), x, part, *of_bias, transB=1 - loss.class_axis)
            logits, tanh = loss.shaping.apply(n, logits)
            if (by_rank := added.reshape(loss.ranks, -1)[:, first:end]).any():
                logits = n.Add(logits, n.Gather(by_rank, TENSOR_RANK))
            has_label = n.And(n.Not(n.Less(labels, first)), n.Less(labels, end))
            label = n.Where(has_label, n.Sub(labels, first), 0)
            own_floors = n.Gather(floors[:, first:end], TENSOR_RANK) if loss.floor else ""
            yield _Chunk(first, end - first, part, logits, tanh, has_label, label, own_floors)

    def _weight_shape(self, classes: int) -> Shape:
        return (self._loss.features, classes) if self._loss.class_axis else (classes, self._loss.features)

    def _declared(self, tensor: str, *shape: Size) -> str:
        self._model.graph.value_info.append(declare(tensor, np.float32, shape))
        return tensor

    def _like_logits(self, classes: int, tensor: str) -> str:
        return self._declared(tensor, self._loss.rows, classes)

    def _product(self, shape: Shape, *operands: str, **attributes: int) -> str:
        """Under mixed precision, the Cast keeps what follows in float32. Otherwise it does nothing."""
        product = self._declared(self.n.Gemm(*operands, **attributes), *shape)
        return self._declared(self.n.Cast(product, to=TensorProto.FLOAT), *shape)

    def _after(self, column: str, other: str) -> str:
        """The same values for each row, but only once `other` exists.

        Nodes run when an output first needs them. Without this, every chunk would wait in memory for the last output.
        """
        n = self.n
        zero = n.Mul(self._declared(n.Slice(n.Reshape(other, [-1]), [0], [1]), 1), np.float32(0))
        return self._declared(n.Add(column, zero), self._loss.rows, 1)
