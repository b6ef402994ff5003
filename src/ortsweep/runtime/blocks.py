"""Finds a model's blocks from the structure of its graph. Recomputation and ZeRO stage 3 cut at their edges."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx import ModelProto, NodeProto

from ortsweep.ir.edit import reads
from ortsweep.ir.facts import data_dependent, dependents
from ortsweep.ir.program import FROM_PREVIOUS

_SAME_VALUES = ("Cast", "Reshape", "Identity")


class Block(NamedTuple):
    """Consecutive nodes of the forward pass: a branch with the residual connection around it, or else one layer."""

    nodes: Sequence[NodeProto]
    is_residual: bool


def find_blocks(model: ModelProto, forward: Sequence[NodeProto], weights: Collection[str]) -> list[Block]:
    """Divides `forward`, the model's forward nodes in the order in which they run, into blocks.

    A transformer's layer has two: its attention and its MLP. `weights` are the graph's inputs that are weights.
    It needs no operator's name and no activation's shape, so it works on the graph of any executor.
    """
    inputs = model.graph.input
    from_data = data_dependent(model, [each.name for each in inputs if each.name not in weights])
    received = [each.name for each in inputs if each.name.startswith(FROM_PREVIOUS)]
    activations = from_data & dependents(model, [*weights, *received])
    matrices = [each.name for each in inputs if each.name in weights and len(each.type.tensor_type.shape.dim) > 1]
    from_matrices = dependents(model, matrices) - from_data
    is_layer = [not from_matrices.isdisjoint(reads(node)) and not from_data.isdisjoint(node.output) for node in forward]

    blocks, done = [], 0
    for start, stop in _residual_spans(forward, activations, is_layer):
        start = start if any(is_layer[done:start]) else done  # such as the norm after the last residual connection
        blocks += [*_single_layers(forward, is_layer, done, start), Block(forward[start:stop], True)]
        done = stop
    return blocks + _single_layers(forward, is_layer, done, len(forward))


class _Lineage(NamedTuple):
    """Where an activation comes from. Each activation has one bit, so that a set of them is a whole number."""

    bit: int
    made: int  # how many nodes have run when it exists
    ancestors: int  # with itself
    behind_a_layer: int  # the ancestors from which a layer leads to it


def _residual_spans(
    forward: Sequence[NodeProto], activations: Collection[str], is_layer: Sequence[bool]
) -> list[tuple[int, int]]:
    """The ranges of nodes that lead from an activation, through a layer, to a node that reads that activation again.

    They do not overlap, so a connection that skips several blocks makes none.
    """
    bits = (1 << number for number in itertools.count())
    lineages: dict[str, _Lineage] = {}
    spans: list[tuple[int, int]] = []
    for index, node in enumerate(forward):
        read = [name for name in reads(node) if name in activations]
        for name in read:
            if name not in lineages:  # an input of the stage
                lineages[name] = _Lineage(bit := next(bits), 0, bit, 0)
        if node.op_type in _SAME_VALUES and node.input[0] in read:
            lineages[node.output[0]] = lineages[node.input[0]]
            continue
        parents, ancestors, behind_a_layer = [lineages[name] for name in read], 0, 0
        for parent in parents:
            ancestors, behind_a_layer = ancestors | parent.ancestors, behind_a_layer | parent.behind_a_layer
        earliest = spans[-1][1] if spans else 0
        if starts := [each.made for each in parents if each.bit & behind_a_layer and each.made >= earliest]:
            spans.append((min(starts), index + 1))
        for name in node.output:
            bit = next(bits)
            lineages[name] = _Lineage(bit, index + 1, ancestors | bit, ancestors if is_layer[index] else behind_a_layer)
    return spans


def _single_layers(forward: Sequence[NodeProto], is_layer: Sequence[bool], start: int, stop: int) -> list[Block]:
    later_layers = [index for index in range(start, stop) if is_layer[index]][1:]
    edges = itertools.pairwise([start, *later_layers, stop])
    return [Block(forward[first:last], False) for first, last in edges if first < last]
