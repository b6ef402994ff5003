"""Finds attention, forwards and backwards, in a gradient graph, and puts two native kernels in its place."""

from typing import NamedTuple, TypeVar

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.graph.edit import Nodes, attribute, remove_unused, replace_all, sort_nodes
from ortsweep.graph.facts import Facts
from ortsweep.graph.links import Links
from ortsweep.graph.native.operators import ABSENT, is_on_last_axis, kernel
from ortsweep.graph.rules import Op

T = TypeVar("T")
_NO_MASK = [*3 * [np.zeros(0, np.int32)], ABSENT]


class _View(NamedTuple):
    """`tensor.transpose(axes) * factor` is what the product reads; or the product's result times `factor` is that."""

    tensor: str
    axes: list[int]
    factor: float = 1.0


class _NoMatch(Exception):
    pass


def fuse_attention(model: ModelProto, facts: Facts) -> None:
    """Dropout must be native already. Anything unusual, such as a bias that is trained, is left as it is."""
    links = Links(model)
    replaced: set[str] = set()
    added: list[NodeProto] = []
    for node in model.graph.node:
        if node.op_type == "Softmax":
            nodes = Nodes(f"{node.output[0]}/Attention")
            try:
                replaced.update(_Matcher(links, facts).fuse(node, nodes))
            except _NoMatch:
                continue
            added += nodes.made
    replace_all(model.graph.node, [*(node for node in model.graph.node if replaced.isdisjoint(node.output)), *added])
    sort_nodes(model)
    remove_unused(model)


def _found(value: T | None) -> T:
    if not value:
        raise _NoMatch
    return value


class _Matcher:
    def __init__(self, links: Links, facts: Facts) -> None:
        self._links, self._facts = links, facts

    def fuse(self, softmax: NodeProto, n: Nodes) -> list[str]:
        """Returns the tensors that the new nodes write."""
        links, facts = self._links, self._facts
        shape = _found(facts.get(softmax.input[0])).shape
        _found(len(shape) in (3, 4) and is_on_last_axis(Op(softmax, facts), 0))
        scores, bias = self._without_bias(softmax.input[0])
        scores, scale = self._without_factors(scores)
        product = _found(links.source(scores, "MatMul"))
        query, key = product.input
        dropout = next(iter(links.readers(softmax.output[0], "MaskedDropout")), None)
        weights, mask = (dropout.output[0], list(dropout.input[1:])) if dropout else (softmax.output[0], _NO_MASK)
        mixing = _found([node for node in links.readers(weights, "MatMul") if node.input[0] == weights])[0]
        value = mixing.input[1]
        _found(all(_found(facts.get(name)).shape[:-2] == shape[:-2] for name in (scores, query, key, value)))
        _found(facts[scores].shape == shape)

        backward = _found(links.readers(softmax.output[0], "SoftmaxGrad_13"))[0]
        of_weights = backward.input[0]
        if dropout:
            of_weights = _found(links.source(of_weights, "MaskedDropout")).input[0]
        incoming = _found(links.source(of_weights, "FusedMatMul")).input[0]
        _found(self._product(incoming, value, "transB") == of_weights)
        of_scores = self._onwards(_View(backward.output[0], []), "Mul", "Div")
        _found(np.isclose(of_scores.factor, scale, rtol=1e-6, atol=0))
        of_query, of_key = (
            self._product(of_scores.tensor, key, "transB"),
            self._product(query, of_scores.tensor, "transA"),
        )
        of_value = self._product(weights, incoming, "transA")

        plain = list(range(len(shape)))
        swapped = [*plain[:-2], plain[-1], plain[-2]]
        q, k, v, dy = (self._backwards(_View(name, plain)) for name in (query, key, value, incoming))
        k = k._replace(axes=[k.axes[axis] for axis in swapped])
        _found(v.factor == dy.factor == 1)
        y, dv = (self._onwards(_View(name, plain), "Transpose") for name in (mixing.output[0], of_value))
        dq, dk = (self._onwards(each, "Transpose", "Mul") for each in (_View(of_query, plain), _View(of_key, swapped)))

        factors = np.array([q.factor * k.factor, k.factor * dq.factor, q.factor * dk.factor], np.float32) * scale
        shared = [q.tensor, k.tensor, v.tensor, bias or ABSENT, *mask]
        made = kernel(n, "Attention", 1, *shared, [each.axes for each in (q, k, v, y)], factors)
        layouts = [each.axes for each in (q, k, v, dy, dq, dk, dv)]
        made += kernel(n, "AttentionGrad", 3, *shared, layouts, factors, dy.tensor)
        for new, old in zip(made, (y, dq, dk, dv), strict=True):
            n.rename(new, old.tensor)
        return [each.tensor for each in (y, dq, dk, dv)]

    def _without_bias(self, scores: str) -> tuple[str, str | None]:
        if (addition := self._links.source(scores, "Add")) is None:
            return scores, None
        for own, bias in (addition.input, addition.input[::-1]):
            fits = bias in self._facts and self._facts[bias].shape[-1:] == self._facts[scores].shape[-1:]
            if fits and self._links.source(self._without_factors(own)[0], "MatMul"):
                return own, bias
        raise _NoMatch

    def _factor_of(self, node: NodeProto | None) -> float | None:
        known = node and node.op_type in ("Mul", "Div") and self._facts.get(node.input[1])
        if not node or not known or known.value is None or known.value.shape not in ((), (1,)):
            return None
        factor = float(known.value.item())
        return factor if node.op_type == "Mul" else 1 / factor if factor else None

    def _without_factors(self, tensor: str) -> tuple[str, float]:
        total = 1.0
        while (factor := self._factor_of(node := self._links.made_by.get(tensor))) is not None:
            tensor, total = _found(node).input[0], total * factor
        return tensor, total

    def _product(self, left: str, right: str, transposed: str) -> str:
        for node in self._links.readers(left, "FusedMatMul"):
            flags = {each.name for each in node.attribute if each.name.startswith("trans") and each.i}
            if list(node.input) == [left, right] and flags == {transposed} and attribute(node, "alpha", 1) == 1:
                return str(node.output[0])
        raise _NoMatch

    def _backwards(self, view: _View) -> _View:
        """The tensor before any transposes and constant factors."""
        tensor, factor = self._without_factors(view.tensor)
        if (node := self._links.source(tensor, "Transpose")) is None:
            return _View(tensor, view.axes, view.factor * factor)
        order = _found(attribute(node, "perm"))
        return self._backwards(_View(node.input[0], [order[axis] for axis in view.axes], view.factor * factor))

    def _onwards(self, view: _View, *operators: str) -> _View:
        """The tensor after such nodes, as far as nothing else needs those between."""
        while node := self._links.only_reader(view.tensor, *operators):
            if node.op_type == "Transpose":
                order = _found(attribute(node, "perm"))
                view = _View(node.output[0], [order.index(axis) for axis in view.axes], view.factor)
            elif (factor := self._factor_of(node)) is not None:
                view = _View(node.output[0], view.axes, view.factor * factor)
            else:
                break
        return view
