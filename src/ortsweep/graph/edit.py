"""Small tools that the graph passes share."""

import graphlib
import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def replace_all(field: Any, items: Iterable[Any]) -> None:
    """Sets a repeated protobuf field. `items` may come from the field itself."""
    kept = list(items)
    del field[:]
    field.extend(kept)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    others = [each for each in node.attribute if each.name != name]
    replace_all(node.attribute, [*others, helper.make_attribute(name, value)])


def optional_input(node: NodeProto, slot: int) -> str:
    return str(node.input[slot]) if slot < len(node.input) else ""


def reads(node: NodeProto) -> Iterator[str]:
    """The node's inputs, and what its subgraphs read."""
    yield from filter(None, node.input)
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        yield from (name for inner in graph.node for name in reads(inner))
        yield from (output.name for output in graph.output)


def producers(model: ModelProto) -> dict[str, NodeProto]:
    return {name: node for node in model.graph.node for name in node.output if name}


def constant_value(model: ModelProto, name: str) -> np.ndarray | None:
    """The value of an initializer or of a Constant node."""
    for initializer in model.graph.initializer:
        if initializer.name == name:
            return numpy_helper.to_array(initializer)
    for node in model.graph.node:
        if node.op_type == "Constant" and node.output[0] == name:
            value = helper.get_attribute_value(node.attribute[0])
            return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.array(value)
        if node.op_type == "Identity" and node.output[0] == name:
            return constant_value(model, node.input[0])
    return None


def label(node: NodeProto) -> str:
    return f"node '{node.name or node.output[0]}' ({node.op_type})"


def sort_nodes(model: ModelProto) -> None:
    """Puts each node after those that it reads from, and otherwise keeps their order."""
    nodes = list(model.graph.node)
    place = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sorter = graphlib.TopologicalSorter({i: [place[x] for x in reads(n) if x in place] for i, n in enumerate(nodes)})
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    replace_all(model.graph.node, (nodes[index] for index in order))


def remove_unused(model: ModelProto) -> None:
    """Drops the nodes and initializers that no output depends on."""
    graph = model.graph
    needed = {output.name for output in graph.output}
    kept = []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(reads(node))
    replace_all(graph.node, reversed(kept))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def initializers_to_inputs(model: ModelProto, names: Collection[str]) -> None:
    graph = model.graph
    moved = [each for each in graph.initializer if each.name in names]
    graph.input.extend(helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in moved)
    replace_all(graph.initializer, (each for each in graph.initializer if each.name not in names))


def declare(name: str, dtype: Any, shape: Iterable[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), list(shape))


class Nodes:
    """Builds nodes with fresh names: `nodes.Mul(x, np.float32(2))` adds a Mul and returns its output's name."""

    def __init__(self, prefix: str) -> None:
        self.made: list[NodeProto] = []
        self._names = (f"{prefix}/{number}" for number in itertools.count())

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def add(*inputs: Any, output: str | None = None, domain: str | None = None, **attributes: Any) -> str:
            names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            name = next(self._names)
            self.made.append(helper.make_node(operator, names, [output or name], name, domain=domain, **attributes))
            return output or name

        return add

    def constant(self, value: Any) -> str:
        """Python's own whole numbers become int64."""
        return self.Constant(value=numpy_helper.from_array(np.asarray(value)))


def rewrite(model: ModelProto, replace: Callable[[NodeProto, Nodes], object], *operators: str) -> None:
    """Replaces each node of these operators with the nodes that `replace` builds, if it builds any."""
    result: list[NodeProto] = []
    for node in model.graph.node:
        nodes = Nodes(f"{node.output[0]}/{replace.__name__.lstrip('_')}")
        if node.op_type in operators:
            replace(node, nodes)
        result += nodes.made or [node]
    replace_all(model.graph.node, result)
