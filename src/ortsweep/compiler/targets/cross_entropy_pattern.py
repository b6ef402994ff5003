"""Finds cross-entropy with its gradient, and the output layer where that is a dense one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.ir.edit import Nodes, attribute
from ortsweep.ir.facts import Facts, dependents
from ortsweep.ir.links import Links, replace_writers
from ortsweep.ir.rewrite import Op
from ortsweep.objectives.cross_entropy import find_smoothing


class OutputLayer(NamedTuple):
    """A dense layer whose result `z` only the loss reads. The logits are `scale * z`, or `cap * tanh(scale * z)`."""

    gemm: Op
    scale: float
    cap: float  # 0 for none
    gradients: list[str]  # of the Gemm's three inputs, with "" where none is needed


class CrossEntropy(NamedTuple):
    """A LogSoftmax of [rows, classes], and the choice of each row's label from it."""

    logits: str
    labels: str
    incoming: str  # the gradient of the chosen log-probabilities
    layer: OutputLayer | None
    floor: float  # with label smoothing, this multiple of the sum of a row's log-probabilities is added to its choice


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
        # The gradient of a focal loss, for one, needs the probabilities first.
        if not known or (known.dtype, known.shape) != (np.int64, (op.shape()[0], 1)) or incoming in after_losses:
            continue
        layer = _output_layer(links, facts, op.x, backward.output[0])
        made = fuse(CrossEntropy(op.x, labels, incoming, layer, floor), n)
        gradients = layer.gradients if layer else [backward.output[0]]
        for new, old in zip(made, [chosen, *gradients], strict=False):
            if old:
                n.rename(new, old)
                replaced.append(old)
    replace_writers(model, replaced, n.made)


def _spreading(links: Links, gradient: str) -> NodeProto | None:
    """The GatherElementsGrad that makes the log-probabilities' gradient, or with label smoothing a term of it."""
    terms = both.input if (both := links.producer(gradient, "Sum", "Add")) else [gradient]
    return next(filter(None, (links.producer(term, "GatherElementsGrad") for term in terms)), None)


def _factor(facts: Facts, node: NodeProto) -> tuple[str, float] | None:
    """The other operand of a product or quotient with one constant number, and what it is multiplied by."""
    for slot in {"Mul": (1, 0), "Div": (1,)}.get(node.op_type, ()):
        if (value := Op(node, facts).constant(slot)) is not None and value.size == 1 and value.item():
            return node.input[1 - slot], float(value.item() if node.op_type == "Mul" else 1 / value.item())
    return None


def _before_shaping(links: Links, facts: Facts, logits: str) -> tuple[NodeProto, float, float] | None:
    """The Gemm that the logits come from, and their scale and cap."""
    scale, cap = 1.0, 0.0
    while (node := links.producer(logits)) and logits not in links.outputs:
        if sum(reader.op_type != "TanhGrad" for reader in links.consumers(logits)) != 1:
            return None
        if node.op_type == "Gemm":
            return node, scale, cap
        if node.op_type == "Tanh" and not cap:
            scale, cap = 1.0, scale
        elif node.op_type != "Reshape" and not _factor(facts, node):
            return None
        logits, factor = _factor(facts, node) or (node.input[0], 1.0)
        scale *= factor
    return None


def _output_layer(links: Links, facts: Facts, logits: str, gradient: str) -> OutputLayer | None:
    if (found := _before_shaping(links, facts, logits)) is None:
        return None
    op, scale, cap, shape = Op(found[0], facts), *found[1:], facts[logits].shape
    is_plain = not op.get("transA") and op.get("alpha", 1) == op.get("beta", 1) == 1 and op.node.output[0] in facts
    if not is_plain or op.output_shape != shape or (op.input(2) and op.shape(2) != shape[1:]):
        return None
    slope, tanhs = 1.0, 0
    while node := links.only_consumer(gradient, "Reshape", "Mul", "Div", "TanhGrad"):
        if node.op_type in ("Mul", "Div") and not _factor(facts, node):
            return None
        slope *= (_factor(facts, node) or ("", 1.0))[1]
        gradient, tanhs = node.output[0], tanhs + (node.op_type == "TanhGrad")
    if tanhs != bool(cap) or not np.isclose(slope, scale * (cap or 1), rtol=1e-6, atol=0):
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
    return None if gradient in links.outputs else OutputLayer(op, scale, cap, gradients)
