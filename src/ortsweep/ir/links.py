"""Follows, sorts and renames a graph's tensors, by means of onnx-ir.

The graph itself stays a protobuf message, whose bytes are hashed and which ONNX Runtime reads many times in a
compilation. onnx-ir gets its structure alone. Training and evaluation must not import this module, since onnx-ir
imports sympy, which is slow.
"""

from collections.abc import Collection, Iterable, Mapping

import onnx_ir
from onnx import GraphProto, ModelProto, NodeProto

from ortsweep.ir.edit import read_in_subgraphs, reads, remove_unused, replace_all, subgraphs


class Links:
    """Which node writes each tensor and which nodes read it, at the time when this is made.

    A node also counts as a reader of what its subgraphs read. Each query can be limited to some operators.
    """

    def __init__(self, model: ModelProto | GraphProto) -> None:
        graph = model.graph if isinstance(model, ModelProto) else model
        self.outputs = {each.name for each in graph.output}
        self._values: dict[str, onnx_ir.Value] = {}
        self._protos = {self._node(node): node for node in graph.node}

    def _value(self, tensor: str) -> onnx_ir.Value:
        if tensor not in self._values:
            self._values[tensor] = onnx_ir.Value(name=tensor)
        return self._values[tensor]

    def _node(self, node: NodeProto) -> onnx_ir.Node:
        inputs = [self._value(name) if name else None for name in (*node.input, *read_in_subgraphs(node))]
        # A file in which two nodes write one tensor is left for ONNX Runtime to refuse, with a better message.
        outputs = [
            self._value(name) if name and self._value(name).producer() is None else onnx_ir.Value(name=name)
            for name in node.output
        ]
        return onnx_ir.Node(node.domain, node.op_type, inputs, outputs=outputs)

    def producer(self, tensor: str, *operators: str) -> NodeProto | None:
        """The node that writes the tensor. None for an input, an initializer, or another operator's result."""
        node = self._value(tensor).producer()
        return self._protos[node] if node is not None and (not operators or node.op_type in operators) else None

    def consumers(self, tensor: str, *operators: str) -> list[NodeProto]:
        """The nodes that read the tensor, each once, in the graph's order."""
        nodes = self._value(tensor).consumers()
        return [self._protos[node] for node in nodes if not operators or node.op_type in operators]

    def only_consumer(self, tensor: str, *operators: str) -> NodeProto | None:
        """The node that reads the tensor, if no other does, it is no output, and the node is one of `operators`."""
        nodes = self.consumers(tensor)
        return nodes[0] if len(nodes) == 1 and nodes[0].op_type in operators and tensor not in self.outputs else None

    def sorted_nodes(self) -> list[NodeProto]:
        """The nodes in topological order. A node that stood too early waits for its inputs; no other moves."""
        # onnx-ir's sort would move those inputs forward instead, which changes the model's hash and keeps tensors
        # alive for longer. So it sorts the graph's mirror image, in which every edge points the other way.
        results = {node: onnx_ir.Value() for node in self._protos}
        mirror = {
            onnx_ir.Node("", node.op_type, map(results.get, node.successors()), outputs=[results[node]]): proto
            for node, proto in reversed(self._protos.items())
        }
        graph = onnx_ir.Graph([], [], nodes=mirror)
        graph.sort()
        return [mirror[node] for node in reversed(graph)]

    def rename(self, names: Mapping[str, str]) -> None:
        """Writes the new names into the nodes, but not into their subgraphs. Queries still take the old names."""
        values = [self._value(name) for name in names]
        onnx_ir.convenience.rename_values(values, list(names.values()))
        for value in values:
            for reader, slot in value.uses():
                if slot < len(inputs := self._protos[reader].input):
                    inputs[slot] = value.name
            if (writer := value.producer()) is not None:
                self._protos[writer].output[value.index()] = value.name


def sort_nodes(model: ModelProto) -> None:
    """Puts each node after those that it reads from, and otherwise keeps their order."""
    if not _is_sorted(model.graph):
        replace_all(model.graph.node, Links(model).sorted_nodes())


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
    Links(graph).rename(names)
    for each in (*graph.input, *graph.output):
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        for inner in subgraphs(node):
            rename_tensors(inner, names)


def replace_writers(model: ModelProto, tensors: Collection[str], nodes: Iterable[NodeProto]) -> None:
    """Makes `nodes` write these tensors from now on, and drops what only their former writers needed."""
    replaced = set(tensors)
    replace_all(model.graph.node, [*(node for node in model.graph.node if replaced.isdisjoint(node.output)), *nodes])
    sort_nodes(model)
    remove_unused(model)
