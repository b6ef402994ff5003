"""Routing and the experts' products in standard operators, which have no product of groups of unequal size."""

from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from ortsweep.compiler.autodiff.expand.movement import positions
from ortsweep.ir.dims import Dim, Size, product
from ortsweep.ir.edit import Nodes, declare
from ortsweep.ir.rewrite import Op

_USUAL_EXCESS = 2  # of the busiest expert's rows over the mean. Only the prediction of memory reads it


def route(op: Op, n: Nodes) -> list[str]:
    """Of equal elements TopK takes the first, so it is a stable sort."""
    shape, picks = n.Shape(op.x), n.Reshape(op.x, [-1])
    chosen, order = n.several("TopK", 2, picks, n.Shape(picks), largest=0)
    places = n.ScatterElements(order, order, positions(n, n.Shape(picks)))
    is_before_end = n.LessOrEqual(picks, np.arange(op.get("experts")).reshape(-1, 1))
    ends = n.ReduceSum(n.Cast(is_before_end, to=TensorProto.INT64), [1], keepdims=0)
    tokens = n.Div(order, n.Shape(op.x, start=1))
    return [*(n.Reshape(each, shape) for each in (tokens, order, places, chosen)), ends]


class _Slots(NamedTuple):
    starts: str  # of each expert's rows
    most: str  # rows of one expert
    rows: str  # [experts, most]
    is_own: str  # likewise. The others repeat rows of later experts


class PaddedProducts:
    """One batched product, in which each expert has as many rows as the busiest."""

    def __init__(self, model: ModelProto) -> None:
        self._model, self._slots = model, dict[str, _Slots]()

    def product(self, op: Op, n: Nodes) -> str:
        _, stack, _, chosen = op.inputs
        slots = self._slots_of(op, n)
        result = n.FusedMatMul(self._padded(op, n, op.x), stack, transB=op.get("transB"), domain="com.microsoft")
        self._declare(op, result, like=op.node.output[0])
        within = n.Sub(positions(n, n.Shape(chosen)), n.Gather(slots.starts, chosen))
        return n.Gather(n.Flatten(result, axis=2), n.Add(n.Mul(chosen, slots.most), within))

    def weight_gradient(self, op: Op, n: Nodes) -> str:
        a, b = (self._padded(op, n, name) for name in op.inputs[:2])
        own = n.Mul(a, n.Cast(n.Unsqueeze(self._slots_of(op, n).is_own, [2]), to=TensorProto.FLOAT))
        self._declare(op, own, like=op.x)
        return n.FusedMatMul(own, b, transA=1, domain="com.microsoft")

    def _padded(self, op: Op, n: Nodes, rows: str) -> str:
        self._declare(op, padded := n.Gather(n.Flatten(rows, axis=2), self._slots_of(op, n).rows), like=rows)
        return padded

    def _slots_of(self, op: Op, n: Nodes) -> _Slots:
        if (ends := op.inputs[2]) not in self._slots:
            starts = n.Concat([0], n.Slice(ends, [0], [-1]), axis=0)
            most = n.ReduceMax(n.Sub(ends, starts), keepdims=0)
            rows = n.Add(n.Unsqueeze(starts, [1]), n.Range(0, most, 1))
            last = n.Sub(n.Slice(ends, [-1], [np.iinfo(np.int64).max]), 1)
            self._slots[ends] = _Slots(starts, most, n.Min(rows, last), n.Less(rows, n.Unsqueeze(ends, [1])))
        return self._slots[ends]

    def _declare(self, op: Op, tensor: str, like: str) -> None:
        if like in op.facts and op.inputs[2] in op.facts:
            (*picks, width), (experts,) = op.facts[like].shape, op.fixed(op.shape(2))
            most: Size = product(
                [*picks, Dim((), _USUAL_EXCESS / experts, f"busiest{[*self._slots].index(op.inputs[2])}")]
            )
            self._model.graph.value_info.append(declare(tensor, np.float32, [experts, most, width]))
