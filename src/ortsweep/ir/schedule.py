"""Puts a gradient graph's nodes in an order that frees memory early. They must be in topological order before."""

from collections.abc import Sequence

from onnx import ModelProto

from ortsweep.ir.edit import arrange, reads


def _ancestry(model: ModelProto) -> tuple[dict[str, int], list[list[int]], list[int]]:
    """The number of each tensor's node, and each node's parents and distance from the inputs."""
    index_of = {name: index for index, node in enumerate(model.graph.node) for name in node.output[:] if name}
    parents = [[index_of[name] for name in reads(node) if name in index_of] for node in model.graph.node]
    depths: list[int] = []
    for own in parents:
        depths.append(1 + max((depths[parent] for parent in own), default=0))
    return index_of, parents, depths


def outputs_by_depth(model: ModelProto) -> list[str]:
    """Lists the outputs in the order in which they can be finished: the loss, then gradients from the last layer on."""
    index_of, _, depths = _ancestry(model)
    return sorted((each.name for each in model.graph.output), key=lambda name: depths[index_of[name]])


def schedule(model: ModelProto, outputs: Sequence[str]) -> None:
    """Finishes the outputs in this order, and computes nothing before one of them needs it.

    So a layer's weight gradient is taken while its operands are in cache, and they are freed at once.
    """
    index_of, parents, depths = _ancestry(model)
    done: dict[int, None] = {}
    stack = [index_of[name] for name in reversed(outputs)]
    while stack:
        if waiting := [parent for parent in parents[stack[-1]] if parent not in done]:
            stack.extend(sorted(waiting, key=depths.__getitem__))
        else:
            done[stack.pop()] = None
    nodes = list(model.graph.node)
    arrange(model, (nodes[index] for index in done))
