"""Rewrites each mixture that runs every expert on every token, as one that runs only the chosen experts."""

import logging
from collections.abc import Callable, Iterator

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortsweep.compiler.partition.operators import ELEMENTWISE
from ortsweep.ir.edit import Nodes, label, remove_unused, replace_all
from ortsweep.ir.experts import EXPERTS_DOMAIN
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links
from ortsweep.ir.mixtures import Mixture, find_mixtures, inner_nodes, stack_of
from ortsweep.ir.rewrite import Op

logger = logging.getLogger(__name__)

_POINTWISE = (*ELEMENTWISE, "Celu", "Elu", "HardSigmoid", "HardSwish", "Max", "Min", "Mish", "Selu", "Softplus")


class _Unroutable(Exception):
    """An expert does something else than products, and work within each row."""


def route_experts(model: ModelProto, facts_of: Callable[[ModelProto], Facts]) -> None:
    """Changes a forward graph. Its facts are asked for only if it seems to have a mixture."""
    if not (mixtures := list(find_mixtures(model))):
        return
    links, facts, replacements = Links(model), facts_of(model), {}
    for mixture in (each for each in mixtures if _has_the_shapes(each, facts)):
        try:
            replacements[mixture.total.output[0]] = _Routed(mixture, links, facts).n.made
        except _Unroutable as obstacle:
            logger.warning("Every expert of a mixture runs on every token, because of %s.", obstacle)
    if replacements:
        replace_all(
            model.graph.node, (x for node in model.graph.node for x in replacements.get(node.output[0], [node]))
        )
        model.opset_import.append(helper.make_opsetid(EXPERTS_DOMAIN, 1))
        remove_unused(model)


def chosen_shares(model: ModelProto, facts: Facts) -> Iterator[tuple[str, float]]:
    """Yields each tensor of the dense form that has rows for all experts, and the share of them that is computed."""
    links = Links(model)
    for mixture in (each for each in find_mixtures(model) if _has_the_shapes(each, facts)):
        experts, picks = Op(mixture.total, facts).fixed(
            [facts[mixture.results].shape[0], facts[mixture.picks].shape[1]]
        )
        for name in [mixture.total.input[0], *(x for node in inner_nodes(links, mixture) for x in node.output)]:
            yield name, picks / experts


def _has_the_shapes(mixture: Mixture, facts: Facts) -> bool:
    results, index, numbers = facts[mixture.results], facts[mixture.picks], facts[mixture.numbers]
    if len(results.shape) != 3 or len(index.shape) != 2 or numbers.value is None:
        return False
    total, of_shares = Op(mixture.total, facts), Op(mixture.of_shares, facts)
    return (
        (results.dtype, index.dtype) == (np.float32, np.int64)
        and (index.shape[0], index.shape) == (results.shape[1], facts[mixture.shares].shape)
        and isinstance(index.shape[1], int)
        and numbers.shape == (results.shape[0], 1, 1)
        and np.array_equal(numbers.value.ravel(), np.arange(numbers.value.size))
        and (total.is_constant(1, [0]) and not total.get("keepdims", 1))
        and (any(of_shares.is_constant(1, [axis]) for axis in (-1, 2)) and bool(of_shares.get("keepdims", 1)))
    )


class _Routed:
    """Builds one mixture's nodes, backwards from its result. [experts, tokens, width] becomes [tokens, k, width]."""

    def __init__(self, mixture: Mixture, links: Links, facts: Facts) -> None:
        self._links, self._facts, result = links, facts, mixture.total.output[0]
        self.n = n = Nodes(f"{result}/routed")
        self._experts, self._count, _ = facts[mixture.results].shape
        self._made: dict[tuple[str, bool], str] = {}
        experts = Op(mixture.total, facts).fixed([self._experts])[0]
        entries = (self._entry(name) for node in inner_nodes(links, mixture) for name in node.input[:1])
        if not (x := next(filter(None, entries), None)):
            raise _Unroutable(f"the input of {label(mixture.total)}")

        # A pick of no expert counts with the weight 0, as it does in the dense form.
        index = n.Clip(mixture.picks, np.int64(0), np.int64(experts - 1))
        shares = n.Mul(mixture.shares, n.Cast(n.Equal(index, mixture.picks), to=TensorProto.FLOAT))
        routing = n.several("Route", 5, index, x, experts=experts, domain=EXPERTS_DOMAIN)
        self._tokens, order, self._places, self._chosen, self._ends = routing
        self._shares = n.Reorder(n.Unsqueeze(shares, [2]), order, self._places, domain=EXPERTS_DOMAIN)
        rows = self._of(mixture.results, is_weighed=True)
        n.Combine(rows, self._places, self._tokens, domain=EXPERTS_DOMAIN, output=result)

    def _entry(self, tensor: str) -> str | None:
        """The tokens' features, if this is their form for all experts."""
        node = self._links.producer(tensor, "Unsqueeze")
        fits = node and self._facts[tensor].shape[:-1] == (1, self._count) and Op(node, self._facts).is_constant(1, [0])
        return node.input[0] if node and fits else None

    def _of(self, tensor: str, is_weighed: bool = False) -> str:
        if (tensor, is_weighed) not in self._made:
            self._made[tensor, is_weighed] = self._weighed(tensor) if is_weighed else self._plain(tensor)
        return self._made[tensor, is_weighed]

    def _weighed(self, tensor: str) -> str:
        """The shares apply before the last product, so the backward pass has no need of that product's result."""
        node = self._links.producer(tensor)
        if node and node.op_type == "Add" and all(len(self._facts[x].shape) == 3 for x in node.input):
            return self.n.Add(*(self._of(x, True) for x in node.input))
        if node and node.op_type == "Mul" and not self._facts[node.input[1]].shape:  # an adapter's scale
            return self.n.Mul(self._of(node.input[0], True), self._of(node.input[1]))
        if node and node.op_type == "MatMul":
            return self._product(node, self._of(node.input[0], True))
        return self.n.Mul(self._of(tensor), self._shares)

    def _plain(self, tensor: str) -> str:
        n, fact, node = self.n, self._facts[tensor], self._links.producer(tensor)
        if x := self._entry(tensor):
            return n.Dispatch(x, self._tokens, self._places, domain=EXPERTS_DOMAIN)
        if len(fact.shape) <= 3 and all(size == 1 for size in fact.shape[:-1]):  # the same for all rows
            return tensor if fact.value is None else n.constant(fact.value)
        is_bias = node and node.op_type == "Unsqueeze" and fact.shape[:-1] == (self._experts, 1)
        if node and is_bias and Op(node, self._facts).is_constant(1, [1]):
            return n.Gather(node.input[0], self._chosen)
        if not node or fact.shape[:-1] != (self._experts, self._count):
            raise _Unroutable(f"the tensor '{tensor}'")
        if node.op_type == "MatMul":
            return self._product(node, self._of(node.input[0]))
        if not (self._split_halves(node.input[0]) or self._copy_if_within_rows(node)):
            raise _Unroutable(label(node))
        return self._made[tensor, False]

    def _product(self, node: NodeProto, rows: str) -> str:
        stack, is_turned = stack_of(self._links, node)
        if self._facts[stack].shape[:-2] != (self._experts,) or self._facts[node.input[0]].shape[1:-1] != (
            self._count,
        ):
            raise _Unroutable(label(node))
        inputs = rows, stack, self._ends, self._chosen
        return self.n.ExpertProduct(*inputs, transB=int(is_turned), domain=EXPERTS_DOMAIN)

    def _columns(self, node: NodeProto) -> range | None:
        """Those that the node takes, if it is a Slice of the last axis."""
        op = Op(node, self._facts)
        if op.type != "Slice" or not any(op.is_constant(3, [axis]) for axis in (-1, 2)):
            return None
        start, end, step = op.constant(1), op.constant(2), op.constant(4) if op.input(4) else np.array(1)
        if start is None or end is None or step is None or not isinstance(width := op.shape()[-1], int):
            return None
        return range(width)[start.item() : end.item() : step.item()]

    def _split_halves(self, tensor: str) -> bool:
        """The gradient of one Split is a Concat, where two Slices would each pad theirs with zeros."""
        parts = [node for node in self._links.consumers(tensor) if node.op_type != "Shape"]
        if len(parts) != 2 or not (first := self._columns(parts[0])) or not (second := self._columns(parts[1])):
            return False
        if [*first, *second] != [*range(Op(parts[0], self._facts).fixed(self._facts[tensor].shape[-1:])[0])]:
            return False
        halves = self.n.several("Split", 2, self._of(tensor), [len(first), len(second)], axis=2)
        self._made |= {(node.output[0], False): half for node, half in zip(parts, halves, strict=True)}
        return True

    def _copy_if_within_rows(self, node: NodeProto) -> bool:
        cuts_columns = node.op_type in ("Split", "Concat") and Op(node, self._facts).axis() == 2
        if not (node.op_type in _POINTWISE or cuts_columns or self._columns(node)):
            return False
        inputs = [name and self._of(name) for name in node.input]
        made = self.n.several(node.op_type, len(node.output), *inputs, domain=node.domain)
        self.n.made[-1].attribute.extend(node.attribute)
        self.n.made[-1].doc_string = node.doc_string  # which marks a `detach()`
        self._made |= {(old, False): new for old, new in zip(node.output, made, strict=True)}
        return True
