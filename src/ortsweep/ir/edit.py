"""Small tools that the graph passes share."""

import graphlib
import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

OPSET = 20  # every graph is brought to this one: the first with Gelu, and what torch exports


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


def replace_writers(model: ModelProto, tensors: Collection[str], nodes: Iterable[NodeProto]) -> None:
    """`nodes` write these tensors from now on. What only their former nodes needed is dropped."""
    replaced = set(tensors)
    replace_all(model.graph.node, [*(node for node in model.graph.node if replaced.isdisjoint(node.output)), *nodes])
    sort_nodes(model)
    remove_unused(model)


def rename_tensors(model: ModelProto, names: Mapping[str, str]) -> None:
    """In the nodes, and their subgraphs."""

    def rename_in(graph: onnx.GraphProto) -> None:
        for node in graph.node:
            for field in (node.input, node.output):
                field[:] = [names.get(name, name) for name in field]
            for inner in (each.g for each in node.attribute if each.HasField("g")):
                rename_in(inner)
                for output in inner.output:
                    output.name = names.get(output.name, output.name)

    rename_in(model.graph)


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


def initializers_to_inputs(model: ModelProto, names: Collection[str]) -> dict[str, np.ndarray]:
    """Returns their values."""
    graph = model.graph
    moved = {each.name: numpy_helper.to_array(each) for each in graph.initializer if each.name in names}
    graph.input.extend(declare(name, values.dtype, values.shape) for name, values in moved.items())
    replace_all(graph.initializer, (each for each in graph.initializer if each.name not in names))
    return moved


def inputs_to_initializers(model: ModelProto, values: Mapping[str, np.ndarray]) -> None:
    replace_all(model.graph.input, (each for each in model.graph.input if each.name not in values))
    model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in values.items())


def declare(name: str, dtype: Any, shape: Iterable[int | str | None]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), list(shape))


class Nodes:
    """Builds nodes with fresh names: `nodes.Mul(x, np.float32(2))` adds a Mul and returns its output's name."""

    def __init__(self, prefix: str) -> None:
        self.made: list[NodeProto] = []
        self._names = (f"{prefix}/{number}" for number in itertools.count())

    def __getattr__(self, operator: str) -> Callable[..., str]:
        def add(*inputs: Any, output: str | None = None, **attributes: Any) -> str:
            self.several(operator, 1, *inputs, **attributes)
            if output:
                self.made[-1].output[0] = output
            return str(self.made[-1].output[0])

        return add

    def several(self, operator: str, outputs: int, *inputs: Any, **attributes: Any) -> list[str]:
        """Adds a node with this many outputs."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        made = [next(self._names) for _ in range(outputs)]
        self.made.append(helper.make_node(operator, names, made, made[0], **attributes))
        return made

    def rename(self, tensor: str, name: str) -> None:
        """Makes `tensor` available as `name`, without a copy if it was built here and nothing else needs it."""
        for node in self.made:
            if tensor in node.output and not any(tensor in other.input for other in self.made):
                replace_all(node.output, (name if each == tensor else each for each in node.output))
                return
        self.Identity(tensor, output=name)

    def constant(self, value: Any) -> str:
        """Python's own whole numbers become int64."""
        return self.Constant(value=numpy_helper.from_array(np.asarray(value)))
