"""Follows, sorts and renames a graph's tensors."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from onnx import GraphProto, ModelProto, NodeProto

from ortsweep.ir.edit import reads, remove_unused, replace_all, subgraphs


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
            for name in filter(None, node.output):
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
    """Puts each node after those that it reads from, and otherwise keeps their order."""
    if not _is_sorted(model.graph):
        replace_all(model.graph.node, _sorted_nodes(model))


def _sorted_nodes(model: ModelProto) -> list[NodeProto]:
    """A node that stood too early waits for its inputs; no other moves."""
    import onnx_ir  # which imports sympy, for which training and evaluation have no time

    # onnx-ir's sort would move those inputs forward instead, which changes the model's hash and keeps tensors alive
    # for longer. So it sorts the graph's mirror image, in which every edge points the other way.
    nodes, links = list(model.graph.node), Links(model)
    results = {id(node): onnx_ir.Value() for node in nodes}
    mirror = {}
    for node in reversed(nodes):
        readers = dict.fromkeys(id(each) for name in node.output for each in links.consumers(name))
        mirror[onnx_ir.Node("", "", map(results.get, readers), outputs=[results[id(node)]])] = node
    graph = onnx_ir.Graph([], [], nodes=mirror)
    graph.sort()
    return [mirror[each] for each in reversed(graph)]


def _is_sorted(graph: GraphProto) -> bool:
    unwritten = {name for node in graph.node for name in node.output}
    for node in graph.node:
        if not unwritten.isdisjoint(reads(node)):
            return False
        unwritten.difference_update(node.output)
    return True


def rename_tensors(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Renames tensors in the graph's nodes, inputs, outputs and subgraphs. Several may get the same name."""
    if not names:
        return
    for each in (*graph.input, *graph.output):
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        for tensors in (node.input, node.output):
            if not names.keys().isdisjoint(tensors):
                tensors[:] = [names.get(name, name) for name in tensors]
        for inner in subgraphs(node):
            rename_tensors(inner, names)


def replace_writers(model: ModelProto, tensors: Collection[str], nodes: Iterable[NodeProto]) -> None:
    """Makes `nodes` write these tensors from now on, and drops what only their former writers needed."""
    replaced = set(tensors)
    replace_all(model.graph.node, [*(node for node in model.graph.node if replaced.isdisjoint(node.output)), *nodes])
    sort_nodes(model)
    remove_unused(model)
