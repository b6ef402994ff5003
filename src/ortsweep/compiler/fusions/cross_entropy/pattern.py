"""Finds cross-entropy with its gradient, and the output layer where that is a dense one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.data.loader.feed import LABELS
from ortsweep.ir.dims import COUNTED, Size, elements_per_sample, symbol
from ortsweep.ir.edit import Nodes, attribute, declare
from ortsweep.ir.facts import Fact, Facts, dependents
from ortsweep.ir.links import Links, replace_writers
from ortsweep.ir.output_layer import Shaping, factor_of, find_output_layer
from ortsweep.ir.places import COUNTED_PLACES, declare_places, spread
from ortsweep.ir.rewrite import Op
from ortsweep.objectives.cross_entropy import find_smoothing
from ortsweep.objectives.objective import SCOPE

FEWEST_CLASSES = 256  # fewer logits are no larger than other activations


class LoneLayer(NamedTuple):
    """An output layer whose result only the loss reads, in a gradient graph."""

    gemm: Op
    x: str  # its input, or those rows of it whose labels count
    rows: Size
    shaping: Shaping
    gradients: list[str]  # of the Gemm's three inputs, with "" where none is needed


class CrossEntropy(NamedTuple):
    """A LogSoftmax of [rows, classes], and the choice of each row's label from it."""

    logits: str
    labels: str
    incoming: str  # the gradient of the chosen log-probabilities
    layer: LoneLayer | None
    floor: float  # with label smoothing, this multiple of the sum of a row's log-probabilities is added to its choice
    ignores_labels: bool  # it is our own loss of a label for each position


def replace_cross_entropy(model: ModelProto, facts: Facts, fuse: Callable[[CrossEntropy, Nodes], list[str]]) -> None:
    """Finds each cross-entropy with its gradient, and has `fuse` build the nodes that replace it. Changes the model.

    `fuse` returns the chosen log-probabilities and then the gradients of the layer, or without one of the logits. Or
    it returns nothing, to leave them as they are.
    """
    links, n, replaced = Links(model), Nodes("ortsweep/cross_entropy"), list[str]()
    after_losses = dependents(model, [node.output[0] for node in model.graph.node if node.op_type == "LogSoftmax"])
    for backward in (node for node in model.graph.node if node.op_type == "LogSoftmaxGrad_13"):
        forward, spreading = links.producer(backward.input[1], "LogSoftmax"), _spreading(links, backward.input[0])
        if not forward or not spreading:
            continue
        logs = forward.output[0]
        incoming, _, labels = spreading.input
        choices = [node for node in links.consumers(logs, "GatherElements") if node.input[1] == labels]
        op, known = Op(forward, facts), facts.get(labels)
        if not choices or len(op.shape()) != 2 or op.axis(-1) != 1 or attribute(choices[0], "axis", 0) != 1:
            continue
        chosen, floor = find_smoothing(links, facts, choices[0])
        if len(links.consumers(logs)) != 2 + bool(floor) or (not floor and spreading.output[0] != backward.input[0]):
            continue
        if not known or (known.dtype, known.shape) != (np.int64, (op.shape()[0], 1)):
            continue
        layer = lone_layer(links, facts, op.x, backward.output[0])
        ignores_labels = chosen.startswith(f"{SCOPE}/") and len(facts[LABELS].shape) > 1
        found = CrossEntropy(op.x, labels, incoming, layer, floor, ignores_labels)
        if incoming not in after_losses:
            made = fuse(found, n)
        elif layer and (counting := links.producer(labels, "Where")) and ignores_labels:
            made = _before_the_gradient(model, facts, found, counting.input[0], n, fuse)
        else:
            continue
        gradients = layer.gradients if layer else [backward.output[0]]
        for new, old in zip(made, [chosen, *gradients], strict=False):
            if old:
                n.rename(new, old)
                replaced.append(old)
    replace_writers(model, replaced, n.made)


def _before_the_gradient(
    model: ModelProto,
    facts: Facts,
    found: CrossEntropy,
    is_counted: str,
    n: Nodes,
    fuse: Callable[[CrossEntropy, Nodes], list[str]],
) -> list[str]:
    """For a loss whose gradient needs the log-probabilities first, as DPO's does.

    Each row of the input's gradient is that for an incoming gradient of 1, times the real one. So a frozen layer still
    runs once. A layer that trains runs a second time, once that gradient is known.
    """

    def like(tensor: str, other: str) -> str:
        facts[tensor] = fact = Fact(facts[other].dtype, facts[other].shape)
        model.graph.value_info.append(declare(tensor, fact.dtype, fact.shape))
        return tensor

    layer, ones = found.layer, like(n.Cast(is_counted, to=TensorProto.FLOAT), found.incoming)
    assert layer, "only a dense one comes here"
    if any(layer.gradients[1:]):
        first = fuse(found._replace(incoming=ones, layer=layer._replace(gradients=["", "", ""])), n)
        return first and [first[0], *fuse(found, n)[1:]]
    made = fuse(found._replace(incoming=ones), n)
    return made and [made[0], n.Mul(like(made[1], layer.x), found.incoming)]


def on_counted_rows(
    model: ModelProto, found: CrossEntropy, n: Nodes, fuse: Callable[[CrossEntropy, Nodes], list[str]]
) -> list[str]:
    """Has `fuse` build the nodes for only those rows of a large output layer whose labels count."""
    layer = found.layer
    if not layer or not found.ignores_labels or elements_per_sample(layer.gemm.output_shape[1:]) < FEWEST_CLASSES:
        return fuse(found, n)
    declare_places(model, [COUNTED_PLACES])
    x, labels, incoming = (n.Gather(name, COUNTED_PLACES) for name in (layer.x, found.labels, found.incoming))
    fewer = layer._replace(x=x, rows=symbol(COUNTED))
    chosen, of_x, *others = fuse(found._replace(labels=labels, incoming=incoming, layer=fewer), n)
    for name, dtype, width in [(x, np.float32, layer.gemm.shape()[1]), (labels, np.int64, 1)]:
        model.graph.value_info.append(declare(name, dtype, [fewer.rows, width]))
    return [*(name and spread(n, name, COUNTED_PLACES, layer.rows) for name in (chosen, of_x)), *others]


def _spreading(links: Links, gradient: str) -> NodeProto | None:
    """The GatherElementsGrad that makes the log-probabilities' gradient, or with label smoothing a term of it."""
    terms = both.input if (both := links.producer(gradient, "Sum", "Add")) else [gradient]
    return next(filter(None, (links.producer(term, "GatherElementsGrad") for term in terms)), None)


def lone_layer(links: Links, facts: Facts, logits: str, gradient: str) -> LoneLayer | None:
    """Returns the layer that makes the logits, unless something else reads them or their `gradient`."""
    found = find_output_layer(links, facts, logits)
    if (
        not found
        or found.product.op_type != "Gemm"
        or found.offsets is not None
        or found.product.output[0] not in facts
    ):
        return None
    for name in found.between:
        if name in links.outputs or sum(reader.op_type != "TanhGrad" for reader in links.consumers(name)) != 1:
            return None
    op, shape = Op(found.product, facts), facts[logits].shape
    if op.output_shape != shape or found.bias != op.input(2) or (found.bias and op.shape(2) != shape[1:]):
        return None
    slope, tanhs = 1.0, 0
    while node := links.only_consumer(gradient, "Reshape", "Mul", "Div", "TanhGrad"):
        if node.op_type in ("Mul", "Div") and not factor_of(links, facts, node):
            return None
        slope *= (factor_of(links, facts, node) or ("", 1.0))[1]
        gradient, tanhs = node.output[0], tanhs + (node.op_type == "TanhGrad")
    if tanhs != bool(found.shaping.cap) or not np.isclose(slope, found.shaping.slope, rtol=1e-6, atol=0):
        return None

    x, weight, is_transposed = op.x, op.inputs[1], op.get("transB", 0)
    roles: dict[tuple[object, ...], int] = {
        ("Gemm", gradient, weight, 0, 1 - is_transposed): 0,
        ("Gemm", *((gradient, x) if is_transposed else (x, gradient)), 1, 0): 1,
    }
    gradients = ["", "", ""]
    for node in links.consumers(gradient):
        reader = Op(node, facts)
        role = roles.get((reader.type, *reader.inputs, reader.get("transA", 0), reader.get("transB", 0)))
        if reader.type == "ReduceSum" and reader.is_constant(1, [0]) and not reader.get("keepdims", 1):
            role = 2
        if role is None or gradients[role] or reader.get("alpha", 1) != 1:
            return None
        gradients[role] = node.output[0]
    return None if gradient in links.outputs else LoneLayer(op, x, shape[0], found.shaping, gradients)
