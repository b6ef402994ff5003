"""Finds attention in a graph, with its backward pass if it has one, so that a kernel can take its place."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.ir.attention import MASKING
from ortsweep.ir.dims import Shape
from ortsweep.ir.edit import Nodes, attribute
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links, replace_writers
from ortsweep.ir.rewrite import Op

T = TypeVar("T")


class View(NamedTuple):
    """An operand or result of attention, as a transposed and scaled tensor of the graph.

    `tensor.transpose(axes) * factor` is what the product reads; or the product's result times `factor` is that.
    """

    tensor: str
    axes: list[int]
    factor: float = 1.0


class Mask(NamedTuple):
    """An Add or a Where between the scores and the softmax."""

    node: NodeProto
    slot: int  # of the scores


class Gradients(NamedTuple):
    """The tensors in which the gradients of one attention flow. A field is None where the graph needs none."""

    incoming: View
    query: View | None
    key: View | None
    value: View | None


class Attention(NamedTuple):
    """One attention found in a graph. Its views put the axes in the order [..., length, width]."""

    shape: Shape  # of the scores
    query: View
    key: View
    value: View
    result: View
    scale: float  # on the product of query and key, besides their own factors
    masks: list[Mask]
    zeroes_empty_rows: bool  # where every key is masked, and the softmax is NaN
    dropout: list[str]  # the other inputs of MaskedDropout
    gradients: Gradients | None


class _NoMatch(Exception):
    pass


def replace_attention(
    model: ModelProto, facts: Facts, fuse: Callable[[Attention, Links, Nodes], Iterable[str]]
) -> None:
    """Finds each attention with its gradient, and has `fuse` build the nodes that replace it.

    `fuse` returns the tensors that its nodes write, or none to leave the attention as it is.

    Dropout must be MaskedDropout already. Anything unusual, such as a bias that is trained, is not found.
    """
    links, replaced, added = Links(model), set[str](), []
    for node in model.graph.node:
        if node.op_type == "Softmax":
            nodes = Nodes(f"{node.output[0]}/Attention")
            try:
                replaced.update(fuse(_Matcher(links, facts).match(node), links, nodes))
            except _NoMatch:
                continue
            added += nodes.made
    replace_writers(model, replaced, added)


def before_repeating(links: Links, facts: Facts, view: View, gradient: View | None) -> tuple[str, str | None] | None:
    """Keys or values before their heads are repeated, as [batch, groups, 1, length, width]; and their gradient."""
    merging = links.producer(view.tensor, "Reshape")
    repeating = merging and links.producer(merging.input[0], "Expand")
    if not repeating or view.axes != [0, 1, 2, 3] or not {repeating.input[0], repeating.output[0]} <= facts.keys():
        return None
    before, after, merged = (facts[name].shape for name in (repeating.input[0], repeating.output[0], view.tensor))
    if len(after) != 5 or before != (*after[:2], 1, *after[3:]) or (merged[0], *merged[2:]) != (after[0], *after[3:]):
        return None
    if gradient is None:
        return repeating.input[0], None
    parting = links.only_consumer(gradient.tensor, "Reshape") if gradient.axes == view.axes else None
    total = parting and links.only_consumer(parting.output[0], "ReduceSum")
    is_that_sum = total and (op := Op(total, facts)).is_constant(1, [2]) and op.get("keepdims", 1)
    return (repeating.input[0], total.output[0]) if total and is_that_sum else None


def _found(value: T | None) -> T:
    if not value:
        raise _NoMatch
    return value


class _Matcher:
    def __init__(self, links: Links, facts: Facts) -> None:
        self._links, self._facts = links, facts
        self._inner: set[str] = set()  # tensors that a kernel never makes
        self._ends: set[str] = set()  # the products that read those

    def match(self, softmax: NodeProto) -> Attention:
        links, facts = self._links, self._facts
        shape = _found(facts.get(softmax.input[0])).shape
        _found(len(shape) in (3, 4) and Op(softmax, facts).axis(-1) == len(shape) - 1)
        scores, masks = _found(self._without_masks(softmax.input[0]))
        scores, scale = self._without_factors(scores)
        query, key = _found(links.producer(scores, "MatMul")).input

        weights, conditions = softmax.output[0], {mask.node.input[0] for mask in masks if mask.node.op_type == "Where"}
        self._inner.add(weights)
        if guard := self._guard(weights):
            weights = guard.output[0]
            conditions.add(guard.input[0])
            self._inner |= {weights, guard.input[0]}
        if dropout := next(iter(links.consumers(weights, "MaskedDropout")), None):
            self._inner.add(weights := dropout.output[0])
        mixing = _found([node for node in links.consumers(weights, "MatMul") if node.input[0] == weights])[0]
        self._ends.add(mixing.output[0])
        value = mixing.input[1]
        _found(all(_found(facts.get(name)).shape[:-2] == shape[:-2] for name in (scores, query, key, value)))
        _found(facts[scores].shape == shape)

        plain = list(range(len(shape)))
        swapped = [*plain[:-2], plain[-1], plain[-2]]
        q, k, v = (self._backwards(View(name, plain)) for name in (query, key, value))
        k = k._replace(axes=[k.axes[axis] for axis in swapped])
        _found(v.factor == 1)

        of_query = of_key = incoming = None
        for backward in links.consumers(softmax.output[0], "SoftmaxGrad_13")[:1]:
            incoming = self._incoming(backward.input[0], value, conditions, bool(dropout))
            of_scores = self._of_scores(backward.output[0], conditions, scale)
            of_query, of_key = self._product(of_scores, key, "transB"), self._product(query, of_scores, "transA")
        incoming = incoming or next((node.input[1] for node in links.consumers(weights, "FusedMatMul")), None)
        gradients = None
        if incoming:
            of_value = self._product(weights, incoming, "transA")
            gradients = Gradients(
                self._backwards(View(incoming, plain)),
                self._onwards(View(of_query, plain), "Transpose", "Mul") if of_query else None,
                self._onwards(View(of_key, swapped), "Transpose", "Mul") if of_key else None,
                self._onwards(View(of_value, plain), "Transpose") if of_value else None,
            )
            _found(gradients.incoming.factor == 1)
        readers = {node.output[0] for name in self._inner for node in links.consumers(name)}
        _found(readers <= self._inner | self._ends and links.outputs.isdisjoint(self._inner))
        result = self._onwards(View(mixing.output[0], plain), "Transpose")
        dropping = list(dropout.input[1:]) if dropout else []
        return Attention(shape, q, k, v, result, scale, masks, bool(guard), dropping, gradients)

    def _number(self, tensor: str) -> float | None:
        known = self._facts.get(tensor)
        return float(known.value.item()) if known and known.value is not None and known.value.size == 1 else None

    def _without_masks(self, tensor: str) -> tuple[str, list[Mask]] | None:
        """The scaled product that the tensor comes from, and the masks in their order."""
        if self._links.producer(self._without_factors(tensor)[0], "MatMul"):
            return tensor, []
        if (node := self._links.producer(tensor, "Add", "Where")) is None:
            return None
        for own, other in [(0, 1), (1, 0)] if node.op_type == "Add" else [(1, 2), (2, 1)]:
            is_mask = node.op_type == "Add" or (self._number(node.input[other]) or 0) <= MASKING
            if is_mask and (earlier := self._without_masks(node.input[own])):
                return earlier[0], [*earlier[1], Mask(node, own)]
        return None

    def _guard(self, weights: str) -> NodeProto | None:
        """`Where(IsNaN(weights), 0, weights)`, which PyTorch exports for its own attention."""
        for node in self._links.consumers(weights, "Where"):
            test = self._links.producer(node.input[0], "IsNaN")
            if test and test.input[0] == weights and self._number(node.input[1]) == 0:
                return node
        return None

    def _passed(self, node: NodeProto | None, conditions: set[str]) -> str | None:
        """The gradient that a mask's backward pass lets through."""
        if node is None or node.op_type != "Where" or node.input[0] not in conditions:
            return None
        return next((node.input[own] for own in (1, 2) if self._number(node.input[3 - own]) == 0), None)

    def _incoming(self, of_weights: str, value: str, conditions: set[str], has_dropout: bool) -> str:
        self._inner.add(of_weights)
        of_weights = self._passed(self._links.producer(of_weights), conditions) or of_weights
        if has_dropout:
            of_weights = _found(self._links.producer(of_weights, "MaskedDropout")).input[0]
        incoming = _found(self._links.producer(of_weights, "FusedMatMul")).input[0]
        _found(self._product(incoming, value, "transB") == of_weights)
        return str(incoming)

    def _of_scores(self, gradient: str, conditions: set[str], scale: float) -> str:
        self._inner.add(gradient)
        factor = 1.0
        while node := self._links.only_consumer(gradient, "Where", "Mul", "Div"):
            factor *= 1 if self._passed(node, conditions) else _found(self._factor_of(node))
            self._inner.add(gradient := node.output[0])
        _found(np.isclose(factor, scale, rtol=1e-6, atol=0))
        return gradient

    def _factor_of(self, node: NodeProto | None) -> float | None:
        known = node and node.op_type in ("Mul", "Div") and self._facts.get(node.input[1])
        if not node or not known or known.value is None or known.value.shape not in ((), (1,)):
            return None
        factor = float(known.value.item())
        return factor if node.op_type == "Mul" else 1 / factor if factor else None

    def _without_factors(self, tensor: str) -> tuple[str, float]:
        total = 1.0
        while (factor := self._factor_of(node := self._links.producer(tensor))) is not None:
            tensor, total = _found(node).input[0], total * factor
        return tensor, total

    def _product(self, left: str, right: str, transposed: str) -> str | None:
        for node in self._links.consumers(left, "FusedMatMul"):
            flags = {each.name for each in node.attribute if each.name.startswith("trans") and each.i}
            if list(node.input) == [left, right] and flags == {transposed} and attribute(node, "alpha", 1) == 1:
                self._ends.add(node.output[0])
                return str(node.output[0])
        return None

    def _backwards(self, view: View) -> View:
        """The tensor before any transposes and constant factors."""
        tensor, factor = self._without_factors(view.tensor)
        if (node := self._links.producer(tensor, "Transpose")) is None:
            return View(tensor, view.axes, view.factor * factor)
        order = _found(attribute(node, "perm"))
        return self._backwards(View(node.input[0], [order[axis] for axis in view.axes], view.factor * factor))

    def _onwards(self, view: View, *operators: str) -> View:
        """The tensor after such nodes, as far as nothing else needs those between."""
        while node := self._links.only_consumer(view.tensor, *operators):
            if node.op_type == "Transpose":
                order = _found(attribute(node, "perm"))
                view = View(node.output[0], [order.index(axis) for axis in view.axes], view.factor)
            elif (factor := self._factor_of(node)) is not None:
                view = View(node.output[0], view.axes, view.factor * factor)
            else:
                break
        return view
