"""Sizes as tensors, for the nodes that need them when the graph runs.

Such a tensor's name says what it holds. So a pass only reads it by that name, and `provide_sizes` adds its nodes.
"""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from onnx import ModelProto, ValueInfoProto, numpy_helper

from ortsweep.ir.dims import (
    BATCH_SIZE,
    CONTEXT,
    RANK,
    Dim,
    Size,
    bound,
    is_fixed,
    is_regular,
    size_of,
    symbol,
    symbols_in,
)
from ortsweep.ir.edit import Nodes, arrange, declare, inputs_to_initializers

_PREFIX = "ortsweep/sizes/"


def are_at_hand(sizes: Sequence[Size]) -> bool:
    """Whether `sizes_tensor` can give them. The rank shows only in weights, which another stage may hold."""
    return is_regular(sizes) and RANK not in symbols_in(sizes)


def sizes_tensor(sizes: Iterable[Size]) -> str:
    """Returns the name of the int64 vector with these sizes."""
    return _PREFIX + ",".join(map(str, sizes))


def is_sizes_tensor(name: str) -> bool:
    """Whether `provide_sizes` makes the tensor."""
    return name.startswith(_PREFIX)


CONTEXT_INPUT = sizes_tensor([symbol(CONTEXT)])  # no shape shows it, so it is an input until `bind` gives its value


def provide_sizes(model: ModelProto) -> None:
    """Puts the nodes of all such tensors that the graph reads at its start."""
    graph = model.graph
    nodes = list(graph.node)
    others = [node for node in nodes if not is_sizes_tensor(node.output[0])]
    read = dict.fromkeys(itertools.chain.from_iterable(node.input[:] for node in others))
    if not (wanted := [name for name in read if name.startswith(_PREFIX)]):
        return
    present, n = {each.name for each in [*graph.input, *graph.initializer]}, Nodes("")

    def provided(sizes: Sequence[Size]) -> str:
        if (name := sizes_tensor(sizes)) in present:
            return name
        present.add(name)
        if is_fixed(sizes):
            n.Constant(value=numpy_helper.from_array(np.array(sizes, np.int64)), output=name)
        elif len(sizes) > 1:
            n.Concat(*(provided([each]) for each in sizes), axis=0, output=name)
        elif name == CONTEXT_INPUT:
            graph.input.append(declare(name, np.int64, [1]))
        else:
            (size,) = sizes
            assert isinstance(size, Dim) and not size.name, f"{size} is irregular"
            if size.factor == len(size.symbols) == 1:
                source, axis = source_of(model, size.symbols[0])
                n.Shape(source.name, start=axis, end=axis + 1, output=name)
            else:
                rest = bound(Dim(size.symbols[1:], size.factor), {})
                n.Mul(provided([symbol(size.symbols[0])]), provided([rest]), output=name)
        return name

    for name in wanted:
        provided(_parsed(name))
    for node in n.made:
        node.name = node.output[0]
    if n.made + others != nodes:  # moving all nodes takes long
        arrange(model, n.made + others)


@functools.cache
def _parsed(name: str) -> list[Size]:
    terms = filter(None, name.removeprefix(_PREFIX).split(","))
    return [int(term) if term.lstrip("-").isdecimal() else Dim.parse(term) for term in terms]


def source_of(model: ModelProto, name: str) -> tuple[ValueInfoProto, int]:
    """Returns the first input with an axis of that symbol's size, and the axis."""
    for each in model.graph.input:
        for axis, size in enumerate(each.type.tensor_type.shape.dim):
            if size.dim_param == name:
                return each, axis
    assert name == BATCH_SIZE, f"no input shows the size '{name}'"
    return model.graph.input[0], 0


def bind(model: ModelProto, values: Mapping[str, Size]) -> None:
    """Writes values of symbols into the graph's shapes, so that ONNX Runtime does their arithmetic only once."""
    graph, texts = model.graph, dict[str, Size]()
    for each in [*graph.value_info, *graph.input, *graph.output]:
        for axis in each.type.tensor_type.shape.dim[:]:
            if text := axis.dim_param:
                if text not in texts:
                    texts[text] = bound(size_of(axis), values)
                if isinstance(size := texts[text], int):
                    axis.dim_value = size
                else:
                    axis.dim_param = str(size)
    if CONTEXT in values and any(each.name == CONTEXT_INPUT for each in graph.input):
        inputs_to_initializers(model, {CONTEXT_INPUT: np.array([values[CONTEXT]], np.int64)})
