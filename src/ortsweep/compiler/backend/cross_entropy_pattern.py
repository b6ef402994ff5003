"""Finds cross-entropy with its gradient, and the output layer where that is a dense one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.ir.edit import Nodes, attribute
from ortsweep.ir.facts import Facts, dependents
from ortsweep.ir.links import Links, replace_writers
from ortsweep.ir.rewrite import Op


class CrossEntropy(NamedTuple):
    """A LogSoftmax of [rows, classes], and the choice of each row's label from it."""

    logits: str
    labels: str
    incoming: str  # the gradient of the chosen log-probabilities
    layer: Op | None  # the Gemm that makes the logits, if nothing else reads them
    gradients: list[str]  # of that layer's three inputs, with "" where none is needed; or else of the logits


def replace_cross_entropy(model: ModelProto, facts: Facts, fuse: Callable[[CrossEntropy, Nodes], list[str]]) -> None:
    """Finds each cross-entropy with its gradient, and has `fuse` build the nodes that replace it. Changes the model.

    `fuse` returns the chosen log-probabilities and then the `gradients`, or nothing to leave them as they are.
    """
    links, n, replaced = Links(model), Nodes("ortsweep/cross_entropy"), list[str]()
    after_losses = dependents(model, [node.output[0] for node in model.graph.node if node.op_type == "LogSoftmax"])
    for backward in (node for node in model.graph.node if node.op_type == "LogSoftmaxGrad_13"):
        forward, spreading = (
            links.producer(backward.input[1], "LogSoftmax"),
            links.producer(backward.input[0], "GatherElementsGrad"),
        )
        if not forward or not spreading or len(links.consumers(logs := forward.output[0])) != 2:
            continue
        incoming, _, labels = spreading.input
        choices = [node for node in links.consumers(logs, "GatherElements") if node.input[1] == labels]
        op, known = Op(forward, facts), facts.get(labels)
        if not choices or len(op.shape()) != 2 or op.axis(-1) != 1 or attribute(choices[0], "axis", 0) != 1:
            continue
        # The gradient of a focal loss, for one, needs the probabilities first.
        if not known or (known.dtype, known.shape) != (np.int64, (op.shape()[0], 1)) or incoming in after_losses:
            continue
        product, gradients = _dense_layer(links, facts, op.x, backward.output[0]) or (None, [backward.output[0]])
        made = fuse(CrossEntropy(op.x, labels, incoming, Op(product, facts) if product else None, gradients), n)
        for new, old in zip(made, [choices[0].output[0], *gradients], strict=False):
            if old:
                n.rename(new, old)
                replaced.append(old)
    replace_writers(model, replaced, n.made)


def _dense_layer(links: Links, facts: Facts, logits: str, gradient: str) -> tuple[NodeProto, list[str]] | None:
    """The Gemm that makes the logits for the loss alone, and the gradients of its three inputs, or "" for none."""
    shape = facts[logits].shape
    while (source := links.producer(logits, "Reshape", "Gemm")) and len(links.consumers(logits)) == 1:
        if source.op_type == "Gemm":
            break
        logits = source.input[0]
    else:
        return None
    op = Op(source, facts)
    is_plain = not op.get("transA") and op.get("alpha", 1) == op.get("beta", 1) == 1
    if not is_plain or logits not in facts or op.output_shape != shape or (op.input(2) and op.shape(2) != shape[1:]):
        return None
    while reshape := links.only_consumer(gradient, "Reshape"):
        gradient = reshape.output[0]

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
    return None if gradient in links.outputs else (source, gradients)
