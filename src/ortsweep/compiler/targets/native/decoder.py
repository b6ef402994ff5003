"""Puts native kernels in the place of RMSNorm, SwiGLU and rotary embeddings, forwards and backwards."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.compiler.targets.native.operators import kernel
from ortsweep.compiler.targets.rms_norm_pattern import replace_rms_norms
from ortsweep.ir.edit import Nodes, attribute
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links, replace_writers
from ortsweep.ir.program import NATIVE_DOMAIN
from ortsweep.ir.rewrite import Op

_IN_ORDER = [0, 1, 2, 3]


def fuse_rms_norms(model: ModelProto, facts: Facts) -> None:
    """Replaces each RMS normalization over the last axis. Changes the model."""
    replace_rms_norms(
        model,
        facts,
        lambda n, x, scale, epsilon: kernel(n, "RmsNorm", 2, x, scale, np.float32(epsilon)),
        lambda n, *inputs: kernel(n, "RmsNormGrad", 2, *inputs),
        also_frozen=True,
    )


def fuse_swiglus(model: ModelProto, facts: Facts) -> None:
    """Replaces each `silu(gate) * x`. The backward pass then needs only `gate` and `x`. Changes the model.

    Call it before any pass that sorts the nodes: only their order tells the forward product from the backward one.
    """
    _replace(model, facts, ["QuickGelu"], _swiglu)


def fuse_rotary_embeddings(model: ModelProto, facts: Facts) -> None:
    """Replaces each `x * cos + rotate_half(x) * sin`. Call it before fusing attention. Changes the model and `facts`.

    The kernels work on the far side of a Transpose, which attention's kernels then absorb.
    """
    _replace(model, facts, ["Concat", "ConcatTraining"], _rotary)


def _replace(
    model: ModelProto, facts: Facts, operators: list[str], fuse: Callable[[Op, Links, Nodes], list[str]]
) -> None:
    """`fuse` gets each node of these operators, and returns the tensors that its own nodes write."""
    links, n = Links(model), Nodes(f"ortsweep/{fuse.__name__.strip('_')}")
    replaced = [
        name for node in model.graph.node if node.op_type in operators for name in fuse(Op(node, facts), links, n)
    ]
    if replaced:
        replace_writers(model, replaced, n.made)


def _products(links: Links, tensor: str) -> Iterator[tuple[str, str]]:
    """The other factor and the result of each Mul that reads the tensor."""
    for node in links.consumers(tensor, "Mul"):
        yield node.input[node.input[0] == tensor], node.output[0]


def _are_alike(facts: Facts, *tensors: str) -> bool:
    """Whether all are float32, and of one shape."""
    known = [facts[name] for name in tensors if name in facts and facts[name].dtype == np.float32]
    return len(known) == len(tensors) and len({each.shape for each in known}) == 1


def _swiglu(op: Op, links: Links, n: Nodes) -> list[str]:
    # The forward product comes first, and any other is the gradient of its x.
    gate, products = op.x, dict(_products(links, op.node.output[0]))
    x = next(iter(products), "")
    if op.get("alpha", 1.702) != 1 or x == op.node.output[0] or not _are_alike(op.facts, gate, x):
        return []
    of_gate = {}
    for incoming, product in _products(links, x):
        node = links.only_consumer(product, "QuickGeluGrad")
        if node and list(node.input) == [product, gate] and attribute(node, "alpha", 1.702) == 1:
            of_gate[incoming] = node.output[0]
    renamed = {kernel(n, "Swiglu", 1, gate, x)[0]: products.pop(x)}
    for incoming in dict.fromkeys([*of_gate, *products]):
        if _are_alike(op.facts, incoming, x):
            made = kernel(n, "SwigluGrad", 2, incoming, gate, x)
            renamed |= {
                new: old[incoming] for new, old in zip(made, (of_gate, products), strict=True) if incoming in old
            }
    for node in n.made[-len(renamed) :]:
        node.output[:] = [renamed.get(name, name) for name in node.output]
    return list(renamed.values())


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
        for cosines, other in _products(links, x) if total else ():
            fits = _are_alike(facts, x, swapped) and _are_alike(facts, cosines, sines)
            if total and {*total.input} == {term, other} and fits and facts[sines].shape[-1:] == op.output_shape[-1:]:
                build = _rotate if negations[0] else _rotate_back
                return [build(links, facts, n, x, [cosines, sines], total.output[0])]
    return []


def _halved(links: Links, facts: Facts, lower: str, upper: str) -> str | None:
    """The tensor of four axes of whose last one these are the halves."""
    if not _are_alike(facts, lower, upper):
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
