"""Has an evaluation graph compute its output layer for a few classes at a time, so that it never holds all logits.

The result is in standard operators, for either executor and any device.
"""

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.data.loader.feed import LABELS
from ortsweep.ir.dims import fixed_sizes, is_fixed
from ortsweep.ir.edit import Nodes, declare, remove_unused, replace_all
from ortsweep.ir.facts import declared_facts
from ortsweep.ir.links import Links
from ortsweep.ir.output_layer import OutputLayer, find_output_layer, log_sum_exp
from ortsweep.ir.places import COUNTED_PLACES, declare_places
from ortsweep.ir.program import PREDICTED
from ortsweep.objectives.objective import SCOPE

CLASSES_AT_ONCE = 2048


def chunk_output_layer(model: ModelProto, scores: str, classes: int) -> None:
    """Replaces the output `scores` by PREDICTED, if a dense layer makes it and has many classes. Changes the model.

    With a label for each position, only those in the new input COUNTED_PLACES are computed.
    """
    if classes <= CLASSES_AT_ONCE:
        return
    graph, links, facts = model.graph, Links(model), declared_facts(model)
    layer = find_output_layer(links, facts, scores)
    choice = next((node for node in graph.node if _chooses_labels(links, node, scores)), None)
    if layer is None or layer.offsets is not None or choice is None:
        return
    shape = facts[layer.weight].shape if layer.weight in facts else ()
    has_fitting_bias = not layer.bias or (layer.bias in facts and facts[layer.bias].shape == (classes,))
    if len(shape) != 2 or not is_fixed(shape) or shape[layer.class_axis] != classes or not has_fitting_bias:
        return
    n = Nodes("ortsweep/chunks")
    x, labels, width = layer.product.input[0], choice.input[1], fixed_sizes(shape)[1 - layer.class_axis]
    x = n.Reshape(x, [-1, width])
    if len(facts[LABELS].shape) > 1:
        declare_places(model, [COUNTED_PLACES])
        results, places = (
            _in_chunks(n, layer, n.Gather(x, COUNTED_PLACES), classes, n.Gather(labels, COUNTED_PLACES)),
            n.Unsqueeze(COUNTED_PLACES, [1]),
        )
        blanks = n.Expand(np.float32(0), n.Shape(labels)), n.Expand(0, n.Shape(labels))
        chosen, predicted = (n.ScatterND(blank, places, each) for blank, each in zip(blanks, results, strict=True))
    else:
        chosen, predicted = _in_chunks(n, layer, x, classes, labels)
    n.rename(chosen, choice.output[0])
    n.rename(predicted, PREDICTED)
    replace_all(graph.node, (each for node in graph.node for each in (n.made if node == choice else [node])))
    others = [each for each in graph.output if each.name != scores]
    replace_all(graph.output, [*others, declare(PREDICTED, np.int64, [None, 1])])
    remove_unused(model)


def _chooses_labels(links: Links, node: NodeProto, scores: str) -> bool:
    """Whether this is the GatherElements of `objectives/cross_entropy.py`."""
    logs = links.producer(node.input[0], "LogSoftmax") if node.op_type == "GatherElements" else None
    rows = logs and links.producer(logs.input[0], "Reshape")
    return bool(rows and rows.input[0] == scores and node.output[0].startswith(f"{SCOPE}/"))


def _in_chunks(n: Nodes, layer: OutputLayer, x: str, classes: int, labels: str) -> tuple[str, str]:
    """Each row's log-probability of its label, and its most likely class. Both are [rows, 1], as `labels` is."""
    within = n.Mod(labels, CLASSES_AT_ONCE)
    of_chunks = []
    for first in range(0, classes, CLASSES_AT_ONCE):
        end = min(first + CLASSES_AT_ONCE, classes)
        bias = [n.Slice(layer.bias, [first], [end])] if layer.bias else []
        weight = n.Slice(layer.weight, [first], [end], [layer.class_axis])
        logits, _ = layer.shaping.apply(n, n.Gemm(x, weight, *bias, transB=1 - layer.class_axis))
        total, highest, best = log_sum_exp(n, logits)
        of_label = n.GatherElements(logits, n.Min(within, end - first - 1), axis=1)
        of_chunks.append((n.Add(best, first), highest, total, of_label))
    best, highest, total, of_label = (n.Concat(*each, axis=1) for each in zip(*of_chunks, strict=True))
    own = n.Div(labels, CLASSES_AT_ONCE)
    in_chunk = n.Sub(n.GatherElements(of_label, own, axis=1), n.GatherElements(total, own, axis=1))
    chosen = n.Add(in_chunk, n.GatherElements(n.LogSoftmax(total, axis=1), own, axis=1))
    return chosen, n.GatherElements(best, n.ArgMax(highest, axis=1), axis=1)
