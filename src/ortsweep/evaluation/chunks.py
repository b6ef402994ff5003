"""Has an evaluation graph compute its output layer for a few classes at a time, so that it never holds all logits.

The result is in standard operators, for either executor and any device.
"""

from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.ir.counted import CountedPositions
from ortsweep.ir.dims import fixed_sizes, is_fixed
from ortsweep.ir.edit import Nodes, attribute, declare, optional_input, producers, remove_unused, replace_all
from ortsweep.ir.facts import Facts, declared_facts
from ortsweep.ir.program import PREDICTED

CLASSES_AT_ONCE = 2048


class _Layer(NamedTuple):
    x: str
    weight: str
    class_axis: int  # of the weight
    bias: str  # or ""
    steps: list[tuple[str, ...]]  # that scale or cap its result: each an operator and its other inputs


def chunk_output_layer(model: ModelProto, scores: str, classes: int, most_labels: int | None = None) -> None:
    """Replaces the output `scores` by PREDICTED, if a dense layer makes it and has many classes. Changes the model.

    If no sample has more than `most_labels` that count, only those positions are computed.
    """
    graph, made_by = model.graph, producers(model)
    if classes <= CLASSES_AT_ONCE:
        return
    facts = declared_facts(model)
    layer = _dense_layer(made_by, facts, scores)
    choice = next((node for node in graph.node if _chooses_labels(made_by, node, scores)), None)
    if layer is None or choice is None:
        return
    shape = facts[layer.weight].shape if layer.weight in facts else ()
    has_fitting_bias = not layer.bias or (layer.bias in facts and facts[layer.bias].shape == (classes,))
    if len(shape) != 2 or not is_fixed(shape) or shape[layer.class_axis] != classes or not has_fitting_bias:
        return
    n = Nodes("ortsweep/chunks")
    x, labels, width = layer.x, choice.input[1], fixed_sizes(shape)[1 - layer.class_axis]
    if positions := CountedPositions.if_fewer(n, model, most_labels):
        x, labels = positions.take(x, width), n.Reshape(n.Max(positions.labels(), 0), [-1, 1])
    results = _in_chunks(n, layer._replace(x=n.Reshape(x, [-1, width])), classes, labels)
    chosen, predicted = map(positions.put_back, results) if positions else results
    n.rename(chosen, choice.output[0])
    n.rename(predicted, PREDICTED)
    replace_all(graph.node, (each for node in graph.node for each in (n.made if node == choice else [node])))
    others = [each for each in graph.output if each.name != scores]
    replace_all(graph.output, [*others, declare(PREDICTED, np.int64, [None, 1])])
    remove_unused(model)


def _chooses_labels(made_by: dict[str, NodeProto], node: NodeProto, scores: str) -> bool:
    """Whether this is the GatherElements of `objectives/cross_entropy.py`."""
    logs = made_by.get(node.input[0]) if node.op_type == "GatherElements" else None
    rows = made_by.get(logs.input[0]) if logs and logs.op_type == "LogSoftmax" else None
    return rows is not None and rows.op_type == "Reshape" and rows.input[0] == scores


def _source(made_by: dict[str, NodeProto], tensor: str, *passing: str) -> tuple[str, NodeProto | None]:
    """The tensor before any such nodes and any that do nothing, and the node that makes it."""
    while (node := made_by.get(tensor)) and (
        node.op_type in ("Identity", *passing)
        or (node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT)
    ):
        tensor = node.input[0]
    return tensor, node


def _is_a_number(made_by: dict[str, NodeProto], facts: Facts, tensor: str) -> bool:
    tensor, node = _source(made_by, tensor)
    if node and node.op_type == "Constant":
        return (value := attribute(node, "value")) is not None and not value.dims
    return tensor in facts and facts[tensor].shape == ()


def _dense_layer(made_by: dict[str, NodeProto], facts: Facts, scores: str) -> _Layer | None:
    _, node = _source(made_by, scores, "Reshape")
    bias, steps = "", list[tuple[str, ...]]()
    while node and node.op_type in ("Mul", "Div", "Tanh"):
        is_swapped = node.op_type == "Mul" and _is_a_number(made_by, facts, node.input[0])
        source, *numbers = node.input[::-1] if is_swapped else node.input
        if not all(_is_a_number(made_by, facts, name) for name in numbers):
            return None
        steps.insert(0, (node.op_type, *numbers))
        _, node = _source(made_by, source, "Reshape")
    if node and node.op_type == "Add":
        terms = [_source(made_by, name) for name in node.input]
        (_, node), (bias, _) = terms if terms[0][1] else terms[::-1]
    if node is None or node.op_type not in ("MatMul", "Gemm") or (bias and optional_input(node, 2)):
        return None
    if attribute(node, "transA") or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return None
    class_axis = 1 - attribute(node, "transB", 0)
    weight, source = _source(made_by, node.input[1])
    if source and source.op_type == "Transpose" and attribute(source, "perm", [1, 0]) == [1, 0]:
        weight, class_axis = _source(made_by, source.input[0])[0], 1 - class_axis
    return _Layer(node.input[0], weight, class_axis, bias or optional_input(node, 2), steps)


def _in_chunks(n: Nodes, layer: _Layer, classes: int, labels: str) -> tuple[str, str]:
    """Each row's log-probability of its label, and its most likely class. Both are [rows, 1], as `labels` is."""
    within = n.Mod(labels, CLASSES_AT_ONCE)
    of_chunks = []
    for first in range(0, classes, CLASSES_AT_ONCE):
        end = min(first + CLASSES_AT_ONCE, classes)
        bias = [n.Slice(layer.bias, [first], [end])] if layer.bias else []
        weight = n.Slice(layer.weight, [first], [end], [layer.class_axis])
        logits = n.Gemm(layer.x, weight, *bias, transB=1 - layer.class_axis)
        for operator, *numbers in layer.steps:
            logits = getattr(n, operator)(logits, *numbers)
        best = n.ArgMax(logits, axis=1)
        highest = n.GatherElements(logits, best, axis=1)
        # LogSoftmax has a faster kernel than ReduceLogSumExp.
        total = n.Sub(highest, n.GatherElements(n.LogSoftmax(logits, axis=1), best, axis=1))
        of_label = n.GatherElements(logits, n.Min(within, end - first - 1), axis=1)
        of_chunks.append((n.Add(best, first), highest, total, of_label))
    best, highest, total, of_label = (n.Concat(*each, axis=1) for each in zip(*of_chunks, strict=True))
    own = n.Div(labels, CLASSES_AT_ONCE)
    in_chunk = n.Sub(n.GatherElements(of_label, own, axis=1), n.GatherElements(total, own, axis=1))
    chosen = n.Add(in_chunk, n.GatherElements(n.LogSoftmax(total, axis=1), own, axis=1))
    return chosen, n.GatherElements(best, n.ArgMax(highest, axis=1), axis=1)
