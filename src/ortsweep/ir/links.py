"""Follows, sorts and renames a graph's tensors."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from onnx import GraphProto, ModelProto, NodeProto

from ortsweep.errors import UserError
from ortsweep.ir.edit import arrange, reads, remove_unused, subgraphs
from ortsweep.ir.sizes import provide_sizes


class Links:
    """Which node writes each tensor and which nodes read it, at the time when this is made.

    A node also counts as a reader of what its subgraphs read. Each query can be limited to some operators.
    """

    def __init__(self, model: ModelProto | GraphProto) -> None:
        graph = model.graph if isinstance(model, ModelProto) else model
        self.outputs = {each.name for each in graph.output}
        self._writers: dict[str, NodeProto] = {}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in dict.fromkeys(reads(node)):
                self._readers[name].append(node)
            # A file in which two nodes write one tensor is left for ONNX Runtime to refuse, with a better message.
            for name in filter(None, node.output[:]):
                self._writers.setdefault(name, node)

    def producer(self, tensor: str, *operators: str) -> NodeProto | None:
        """The node that writes the tensor. None for an input, an initializer, or another operator's result."""
        node = self._writers.get(tensor)
        return node if node is not None and (not operators or node.op_type in operators) else None

    def consumers(self, tensor: str, *operators: str) -> list[NodeProto]:
        """The nodes that read the tensor, each once, in the graph's order."""
        return [node for node in self._readers.get(tensor, ()) if not operators or node.op_type in operators]

    def only_consumer(self, tensor: str, *operators: str) -> NodeProto | None:
        """The node that reads the tensor, if no other does, it is no output, and the node is one of `operators`."""
        nodes = self.consumers(tensor)
        return nodes[0] if len(nodes) == 1 and nodes[0].op_type in operators and tensor not in self.outputs else None


def sort_nodes(model: ModelProto) -> None:
    """Puts each node after those that it reads from. One that stood too early waits for its inputs; no other moves."""
    _write_sorted(model, list(model.graph.node), is_unchanged=True)


def _write_sorted(model: ModelProto, nodes: list[NodeProto], is_unchanged: bool = False) -> None:
    """The order is part of a model's hash, and decides how long tensors live. So no general sort will do."""
    unwritten = {name for node in nodes for name in node.output[:] if name}
    waiting: dict[str, list[int]] = defaultdict(list)
    order = []
    for first in range(len(nodes)):
        candidates = [first]
        while candidates:
            node = nodes[number := heapq.heappop(candidates)]
            if lacking := next(filter(unwritten.__contains__, reads(node)), None):
                waiting[lacking].append(number)
                continue
            order.append(number)
            for name in node.output[:]:
                unwritten.discard(name)
                for other in waiting.pop(name, ()):
                    heapq.heappush(candidates, other)
    if waiting:
        raise UserError(f"The graph has a cycle, on which '{min(waiting)}' depends. Export the model again.")
    if not is_unchanged or order != sorted(order):
        arrange(model, map(nodes.__getitem__, order))


def rename_tensors(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Renames tensors in the graph's nodes, inputs, outputs and subgraphs. Several may get the same name."""
    if not names:
        return
    for each in (*graph.input, *graph.output):
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        for tensors in (node.input, node.output):
            if not names.keys().isdisjoint(tensors[:]):
                tensors[:] = [names.get(name, name) for name in tensors]
        for inner in subgraphs(node):
            rename_tensors(inner, names)


def replace_writers(model: ModelProto, tensors: Collection[str], nodes: Iterable[NodeProto]) -> None:
    """Makes `nodes` write these tensors from now on, and drops what only their former writers needed."""
    replaced = set(tensors)
    _write_sorted(model, [*(node for node in model.graph.node if replaced.isdisjoint(node.output[:])), *nodes])
    provide_sizes(model)
    remove_unused(model)
