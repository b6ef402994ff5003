"""What is known of each tensor of a graph: its type, its shape, its value if constant, and what it depends on."""

import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper, shape_inference

from ortsweep.ir.dims import Shape, size_of
from ortsweep.ir.edit import copy_of, declare, reads, replace_all

RANDOM_OPERATORS = (
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
)


@dataclass(frozen=True)
class Fact:
    """A tensor's type and shape, and its value if that does not depend on the data or the weights.

    `known` is that value, or a function that computes it when it is first asked for.
    """

    dtype: np.dtype
    shape: Shape
    known: np.ndarray | Callable[[], np.ndarray] | None = None
    sizes: Shape | None = None  # its elements, if they vary, and are all products of symbols

    @property
    def is_constant(self) -> bool:
        return self.known is not None

    @cached_property
    def value(self) -> np.ndarray | None:
        return self.known() if callable(self.known) else self.known


Facts = dict[str, Fact]


def dependents(model: ModelProto, sources: Iterable[str]) -> set[str]:
    """The tensors whose values depend on the values of `sources`, and those themselves."""
    found = set(sources)
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(reads(node)):
            found.update(filter(None, node.output[:]))
    return found


def data_dependent(model: ModelProto, sources: Collection[str]) -> set[str]:
    """The tensors whose values depend on the values of `sources`, or on chance."""
    drawn = (node.output for node in model.graph.node if node.op_type in (*RANDOM_OPERATORS, "Dropout"))
    return dependents(model, itertools.chain(sources, *drawn))


def initializer_facts(model: ModelProto) -> Facts:
    """Returns the type, shape and value of each initializer."""
    return {
        each.name: Fact(
            helper.tensor_dtype_to_np_dtype(each.data_type), tuple(each.dims), partial(numpy_helper.to_array, each)
        )
        for each in model.graph.initializer
    }


def declare_facts(model: ModelProto, facts: Facts) -> None:
    """Writes every tensor's type and shape into the graph. The gradient builder then needs no shapes at run time."""

    def declared(name: str) -> object:
        return declare(name, facts[name].dtype, facts[name].shape)

    graph = model.graph
    outputs = [each.name for each in graph.output]
    within = facts.keys() - outputs
    inner = [name for node in graph.node for name in node.output[:] if name in within]
    replace_all(graph.input, [declared(each.name) for each in graph.input])
    replace_all(graph.output, map(declared, outputs))
    replace_all(graph.value_info, map(declared, inner))


def declared_facts(model: ModelProto) -> Facts:
    """Returns what the graph itself says of its tensors, without running it."""
    facts = {}
    for each in [*model.graph.value_info, *model.graph.input, *model.graph.output]:
        tensor = each.type.tensor_type
        if tensor.HasField("shape") and tensor.elem_type != TensorProto.UNDEFINED:
            shape = tuple(map(size_of, tensor.shape.dim[:]))
            facts[each.name] = Fact(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)
    return facts | initializer_facts(model)


def element_types(model: ModelProto) -> dict[str, int]:
    """Returns the type of every tensor in a lowered graph, where ONNX's inference would stop at a foreign operator."""
    plain = copy_of(model)
    graph = plain.graph
    graph.input.extend(helper.make_tensor_value_info(each.name, each.data_type, None) for each in graph.initializer)
    del graph.initializer[:]
    for each in [*graph.input, *graph.output, *graph.value_info]:
        each.type.tensor_type.ClearField("shape")
    declared = {each.name for each in [*graph.output, *graph.value_info] if each.type.tensor_type.elem_type}
    for node in (node for node in graph.node if node.domain):
        if node.op_type == "FusedMatMul":  # without shapes, any operator of the same type can stand in
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
        else:
            undeclared = (name for name in node.output if name not in declared)
            graph.value_info.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in undeclared)
    graph = shape_inference.infer_shapes(plain).graph
    return {each.name: each.type.tensor_type.elem_type for each in [*graph.input, *graph.output, *graph.value_info]}
