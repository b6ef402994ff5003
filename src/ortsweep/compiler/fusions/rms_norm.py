"""Finds RMS normalization and its gradient in the dozen nodes that exporters and the gradient builder make of it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.compiler.fusions.fusion import Fusion, fused, kernel
from ortsweep.ir.edit import Nodes
from ortsweep.ir.facts import Fact, Facts
from ortsweep.ir.links import Links, replace_writers
from ortsweep.ir.rewrite import Op

_LINEAR = ("Mul", "Div", "Neg", "Expand", "Reshape", "Unsqueeze", "ReduceSum")  # in the operand that is followed


class _Norm(NamedTuple):
    x: str
    scale: str
    epsilon: float
    normalizing: NodeProto  # x / root, or x * (1 / root)
    scaling: NodeProto


def _replace(
    model: ModelProto,
    facts: Facts,
    forward: Callable[[Nodes, str, str, float], list[str]],
    backward: Callable[[Nodes, str, str, str, str], list[str]],
    also_frozen: bool = False,
) -> None:
    """Replaces each RMS normalization whose gradient is recognized, or with `also_frozen` that has none.

    `forward` takes x, the scale and epsilon, and returns the result and the inverse of the root. `backward` takes the
    result's gradient, x, the scale and that inverse, and returns the gradients of x and the scale.
    """
    links, n, replaced = Links(model), Nodes("ortsweep/rms_norm"), list[str]()
    norms = [norm for node in model.graph.node if node.op_type == "Sqrt" and (norm := _forward(links, facts, node))]
    found = [(norm, terms) for norm in norms if (terms := _backward(links, facts, norm))]
    # Together, since norms of one tensor share nodes.
    if (zeros := _vanishing(links, {through_root for _, (_, _, through_root, _) in found})) is None:
        return
    for norm, (gradient, of_input, _, of_scale) in found:
        result, inverse = forward(n, norm.x, norm.scale, norm.epsilon)
        _describe(facts, inverse, norm)
        made = [result, *backward(n, gradient, norm.x, norm.scale, inverse)]
        for new, old in zip(made, [norm.scaling.output[0], of_input, of_scale], strict=True):
            if old:
                n.rename(new, old)
                replaced.append(old)
            else:
                facts[new] = facts[norm.scale]
    for norm in norms if also_frozen else ():
        if len(links.consumers(norm.scale)) == len(links.consumers(norm.normalizing.output[0])) == 1:
            result, inverse = forward(n, norm.x, norm.scale, norm.epsilon)
            _describe(facts, inverse, norm)
            n.rename(result, norm.scaling.output[0])
            replaced.append(norm.scaling.output[0])
    # The kernel's gradient of the input is whole, so the term that came by way of the root is left out of its sum.
    for node in model.graph.node:
        if node.op_type == "Add" and node.output[0] not in zeros and zeros.intersection(node.input):
            replaced.append(n.Identity(*(name for name in node.input if name not in zeros), output=node.output[0]))
    replace_writers(model, replaced, n.made)


def _describe(facts: Facts, inverse: str, norm: _Norm) -> None:
    facts[inverse] = Fact(facts[norm.x].dtype, (*facts[norm.x].shape[:-1], 1))


def _other(node: NodeProto, operand: str) -> str:
    return str(node.input[node.input[0] == operand])


def _number(facts: Facts, node: NodeProto | None, slot: int = 1) -> float | None:
    value = Op(node, facts).constant(slot) if node else None
    return value.item() if value is not None and value.size == 1 else None


def _forward(links: Links, facts: Facts, root: NodeProto) -> _Norm | None:
    shifted = links.producer(root.input[0], "Add")
    mean = shifted and links.producer(shifted.input[0], "Div", "ReduceMean")  # the second only where it is frozen
    total = links.producer(mean.input[0], "ReduceSum") if mean and mean.op_type == "Div" else mean
    square = total and links.producer(total.input[0], "Pow", "Mul")
    if not total or not square or (epsilon := _number(facts, shifted)) is None or (x := square.input[0]) not in facts:
        return None
    shape, summing = facts[x].shape, Op(total, facts)
    is_square = _number(facts, square) == 2 if square.op_type == "Pow" else square.input[1] == x
    is_mean = any(summing.is_constant(1, [last]) for last in (-1, len(shape) - 1))
    is_mean &= total is mean or _number(facts, mean) == shape[-1]
    if not is_square or not is_mean or not summing.get("keepdims", 1) or facts[x].dtype != np.float32:
        return None
    inverting = [
        node
        for node in links.consumers(root.output[0])
        if node.op_type == "Reciprocal" or (node.op_type == "Div" and _number(facts, node, 0) == 1)
    ]
    candidates = [node for node in links.consumers(root.output[0], "Div") if node.input[0] == x]
    candidates += [node for each in inverting for node in links.consumers(each.output[0], "Mul") if x in node.input]
    for normalizing in candidates:
        for scaling in links.consumers(normalizing.output[0], "Mul"):
            if (scale := _other(scaling, normalizing.output[0])) in facts and facts[scale].shape == shape[-1:]:
                return _Norm(x, scale, epsilon, normalizing, scaling)
    return None


def _backward(links: Links, facts: Facts, norm: _Norm) -> tuple[str, str, str, str] | None:
    """The result's gradient, the two terms of the input's that start from it, and the scale's or ""."""
    normalized, divisor = norm.normalizing.output[0], _other(norm.normalizing, norm.x)
    for unscaling in (node for node in links.consumers(norm.scale, "Mul") if node != norm.scaling):
        gradient, readers = _other(unscaling, norm.scale), links.consumers(unscaling.output[0])
        if [(node.op_type, *node.input[1:]) for node in readers] == [("DivGrad", norm.x, divisor)]:
            terms = list(readers[0].output)
        else:
            by_operand = {
                _other(node, unscaling.output[0]): node.output[0] for node in readers if node.op_type == "Mul"
            }
            terms = [by_operand.get(divisor, ""), by_operand.get(norm.x, "")] if len(readers) == 2 else []
        if len(terms) != 2 or not all(terms):
            continue
        others = [node for node in links.consumers(normalized) if node != norm.scaling]
        if not others:
            return gradient, terms[0], terms[1], ""
        is_product = len(others) == 1 and others[0].op_type == "Mul" and gradient in others[0].input
        total = links.only_consumer(others[0].output[0], "ReduceSum") if is_product else None
        if total and not Op(total, facts).get("keepdims", 1):
            return gradient, terms[0], terms[1], total.output[0]
    return None


def _vanishing(links: Links, given: set[str]) -> set[str] | None:
    """The tensors that are zero if these are. None unless they all end in sums."""
    zeros, waiting = set(given), list(given)
    while waiting:
        if (tensor := waiting.pop()) in links.outputs:
            return None
        for node in links.consumers(tensor):
            if node.op_type == "Add" and not zeros.issuperset(node.input):
                continue
            if node.op_type not in (*_LINEAR, "Add") or (
                node.op_type not in ("Mul", "Add") and node.input[0] != tensor
            ):
                return None
            zeros.add(node.output[0])
            waiting.append(node.output[0])
    return zeros


FUSION = Fusion(
    50,
    native=partial(
        _replace,
        forward=lambda n, x, scale, epsilon: kernel(n, "RmsNorm", 2, x, scale, np.float32(epsilon)),
        backward=lambda n, *inputs: kernel(n, "RmsNormGrad", 2, *inputs),
        also_frozen=True,
    ),
    torch=partial(
        _replace,
        forward=lambda n, x, scale, epsilon: fused(n, "RmsNorm", 2, x, scale, epsilon=epsilon),
        backward=lambda n, *inputs: fused(n, "RmsNormGrad", 2, *inputs),
    ),
    tokenwise=("RmsNorm", "RmsNormGrad"),
)
