"""Rotary embeddings, `x * cos + rotate_half(x) * sin`, forwards and backwards."""

from dataclasses import replace

import numpy as np
from onnx import NodeProto

from ortsweep.compiler.fusions.fusion import Fusion, are_alike, at_each, kernel, products_of
from ortsweep.ir.edit import Nodes, attribute
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links
from ortsweep.ir.program import NATIVE_DOMAIN
from ortsweep.ir.rewrite import Op

_IN_ORDER = [0, 1, 2, 3]


def _rotary(op: Op, links: Links, n: Nodes) -> list[str]:
    facts, swapped = op.facts, op.node.output[0]
    if len(op.inputs) != 2 or swapped not in facts or len(op.output_shape) != 4 or op.get("axis") not in (-1, 3):
        return []
    # Forwards this is (-upper, lower) of x. Backwards it is (upper, -lower) of the gradient times the sines.
    negations = [links.producer(name, "Neg") for name in op.inputs]
    upper, lower = (node.input[0] if node else name for node, name in zip(negations, op.inputs, strict=True))
    if sum(map(bool, negations)) != 1 or not (whole := _halved(links, facts, lower, upper)):
        return []
    if negations[0]:
        product = links.only_consumer(swapped, "Mul")
        readings = [(whole, product.input[product.input[0] == swapped], product.output[0])] if product else []
    else:
        product = links.producer(whole, "Mul")
        readings = [(x, sines, swapped) for x, sines in (product.input, product.input[::-1])] if product else []
    for x, sines, term in readings:
        total = links.only_consumer(term, "Add")
        for cosines, other in products_of(links, x) if total else ():
            fits = are_alike(facts, x, swapped) and are_alike(facts, cosines, sines)
            if total and {*total.input} == {term, other} and fits and facts[sines].shape[-1:] == op.output_shape[-1:]:
                build = _rotate if negations[0] else _rotate_back
                return [build(links, facts, n, x, [cosines, sines], total.output[0])]
    return []


def _halved(links: Links, facts: Facts, lower: str, upper: str) -> str | None:
    """The tensor of four axes of whose last one these are the halves."""
    if not are_alike(facts, lower, upper):
        return None
    half = facts[lower].shape[-1]
    if (split := links.producer(lower, "Split", "SplitTraining")) is not None:
        return split.input[0] if list(split.output) == [lower, upper] and attribute(split, "axis") in (-1, 3) else None
    slices = [Op(node, facts) for name in (lower, upper) if (node := links.producer(name, "Slice"))]
    if len(slices) != 2 or slices[0].x != slices[1].x or slices[0].x not in facts or not isinstance(half, int):
        return None
    are_halves = all(
        each.is_constant(1, [start])
        and (each.is_constant(3, [-1]) or each.is_constant(3, [3]))
        and (not each.input(4) or each.is_constant(4, [1]))
        for each, start in zip(slices, (0, half), strict=True)
    )
    return slices[0].x if are_halves and slices[0].shape()[-1] == 2 * half else None


def _order_of(transpose: NodeProto | None) -> list[int] | None:
    """The permutation of a Transpose, if it leaves the features last."""
    order = attribute(transpose, "perm") if transpose else None
    return order if order and order[-1] == 3 else None


def _rotate(links: Links, facts: Facts, n: Nodes, x: str, tables: list[str], result: str) -> str:
    source = links.producer(x, "Transpose")
    if source is None or not (order := _order_of(source)):
        return n.Rotary(x, *tables, _IN_ORDER, output=result, domain=NATIVE_DOMAIN)
    (rotated,) = kernel(n, "Rotary", 1, source.input[0], *tables, np.argsort(order))
    return n.Transpose(rotated, perm=order, output=result)


def _rotate_back(links: Links, facts: Facts, n: Nodes, gradient: str, tables: list[str], result: str) -> str:
    reader = links.only_consumer(result, "Transpose")
    if reader and (order := _order_of(reader)):
        known, gradient, result = facts[gradient], n.Transpose(gradient, perm=order), reader.output[0]
        facts[gradient] = replace(known, shape=tuple(known.shape[axis] for axis in order))
    return n.RotaryGrad(gradient, *tables, _order_of(reader) or _IN_ORDER, output=result, domain=NATIVE_DOMAIN)


# Before attention, whose kernels then absorb the Transpose on the far side of which these work.
FUSION = Fusion(30, native=at_each(["Concat", "ConcatTraining"], _rotary), tokenwise=("Rotary", "RotaryGrad"))
