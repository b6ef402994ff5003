"""Small tools that the graph passes share."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortsweep.ir.dims import Dim, Size

NEWEST_IR_VERSION = 10  # that onnxruntime-training reads
OPSET = 20  # every graph is brought to this one: the first with Gelu, and what torch exports
_WITH_SUBGRAPHS = {"If", "Loop", "Scan", "SequenceMap"}


def copy_of(model: ModelProto) -> ModelProto:
    """Returns a deep copy of the model."""
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def replace_all(field: Any, items: Iterable[Any]) -> None:
    """Sets a repeated protobuf field. `items` may come from the field itself."""
    kept = list(items)
    del field[:]
    field.extend(kept)


def arrange(model: ModelProto, nodes: Iterable[NodeProto]) -> None:
    """Makes these the graph's nodes. Its own are moved and not copied, which is quicker and takes no memory."""
    field, wanted = model.graph.node, list(nodes)
    own = field[:]  # while they are held, each node of the field is always the same Python object
    unplaced, places = set(map(id, own)), {}
    for place, node in enumerate(wanted):
        if id(node) in unplaced:
            unplaced.remove(id(node))
        else:
            field.append(node)
            own.append(node := field[-1])
        places[id(node)] = place
    field.sort(key=lambda node: places.get(id(node), len(wanted)))
    del field[len(wanted) :]


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Returns the value of a node's attribute, or `default` if the node does not have it."""
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    """Adds an attribute to the node, or replaces it."""
    others = [each for each in node.attribute if each.name != name]
    replace_all(node.attribute, [*others, helper.make_attribute(name, value)])


def optional_input(node: NodeProto, slot: int) -> str:
    """Returns the name of a node's input, or "" if it is left out."""
    return str(node.input[slot]) if slot < len(node.input) else ""


def is_plain_gemm(node: NodeProto) -> bool:
    """Whether the node is a Gemm without factors, whose first operand is not transposed."""
    has_factors = optional_input(node, 3) or attribute(node, "alpha", 1) != 1
    has_factors = has_factors or (optional_input(node, 2) and attribute(node, "beta", 1) != 1)
    return node.op_type == "Gemm" and not has_factors and not attribute(node, "transA")


def subgraphs(node: NodeProto) -> list[onnx.GraphProto]:
    """Returns the branches of an If, or the body of a Loop or Scan."""
    return [each.g for each in node.attribute if each.HasField("g")] if node.op_type in _WITH_SUBGRAPHS else []


def read_in_subgraphs(node: NodeProto) -> Iterator[str]:
    """Yields every tensor that the node's subgraphs read or return, their own included."""
    for graph in subgraphs(node):
        yield from (name for inner in graph.node for name in reads(inner))
        yield from (output.name for output in graph.output)


def reads(node: NodeProto) -> Iterator[str]:
    """Yields the node's inputs, and what its subgraphs read."""
    own = filter(None, node.input[:])  # a slice is much quicker to go through than the field
    return itertools.chain(own, read_in_subgraphs(node)) if node.op_type in _WITH_SUBGRAPHS else own


def producers(model: ModelProto) -> dict[str, NodeProto]:
    """Returns the node that writes each tensor."""
    return {name: node for node in model.graph.node for name in node.output[:] if name}


def label(node: NodeProto) -> str:
    """Returns the node's name and operator, for a message."""
    return f"node '{node.name or node.output[0]}' ({node.op_type})"


def remove_unused(model: ModelProto) -> None:
    """Drops the nodes and initializers that no output depends on."""
    graph = model.graph
    needed = {output.name for output in graph.output}
    kept = []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output[:]):
            kept.append(node)
            needed.update(reads(node))
    if len(kept) < len(graph.node):
        arrange(model, reversed(kept))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def initializers_to_inputs(model: ModelProto, names: Collection[str]) -> dict[str, TensorProto]:
    """Turns the named initializers into inputs of the graph, and returns them."""
    graph = model.graph
    moved = {each.name: each for each in graph.initializer if each.name in names}
    graph.input.extend(helper.make_tensor_value_info(name, each.data_type, each.dims) for name, each in moved.items())
    replace_all(graph.initializer, (each for each in graph.initializer if each.name not in names))
    return moved


def blank(shape: Iterable[int], dtype: Any = np.float32) -> np.ndarray:
    """Returns zeros that take no memory, to stand for a weight whose values do not matter."""
    return np.broadcast_to(np.zeros((), dtype), tuple(shape))


def inputs_to_initializers(model: ModelProto, values: Mapping[str, np.ndarray]) -> None:
    """Turns the graph's inputs of these names into initializers with these values."""
    replace_all(model.graph.input, (each for each in model.graph.input if each.name not in values))
    model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in values.items())


def declare(name: str, dtype: Any, shape: Iterable[Size | None]) -> onnx.ValueInfoProto:
    """Describes a tensor for a graph's inputs, outputs or `value_info`. A size of None is unknown."""
    sizes = [str(size) if isinstance(size, Dim) else size for size in shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes)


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
        """Adds a constant, and returns its name. Python's own whole numbers become int64."""
        return self.Constant(value=numpy_helper.from_array(np.asarray(value)))
