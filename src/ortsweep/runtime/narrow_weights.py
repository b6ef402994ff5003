"""Lets a graph run on frozen weights that a rank holds only in 16, 8 or 4 bits."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortsweep.ir.edit import Nodes, attribute, declare, producers, remove_unused, replace_all
from ortsweep.ir.exported import write_metadata
from ortsweep.ir.facts import data_dependent, dependents
from ortsweep.ir.packed import codes_in_a_byte, values_of_bytes
from ortsweep.ir.program import NATIVE_DOMAIN, REPEATS_KEY, half_copy, packed_parts


def narrow_only(frozen: Mapping[str, Sequence[int]], narrow_type: str | None) -> set[str]:
    """The weights that have no float32 copy: under mixed precision, the frozen ones with two or more axes.

    Vectors take little room, and the norms that read them compute in float32.
    """
    return {name for name, shape in frozen.items() if len(shape) > 1 and narrow_type}


def read_narrow_weights(model: ModelProto, weights: Collection[str], narrow_type: str | None) -> None:
    """Replaces the graph's inputs for `weights` by their 16-bit copies. A node that needs float32 gets them widened."""
    graph = model.graph
    if not narrow_type or not (replaced := [each for each in graph.input if each.name in weights]):
        return
    narrow, widened = getattr(TensorProto, narrow_type.upper()), list[NodeProto]()
    for each in replaced:
        graph.value_info.append(each)
        widened.append(_widening(half_copy(each.name), each.name))
        each.name, each.type.tensor_type.elem_type = half_copy(each.name), narrow

    rounded: dict[str, str] = {}
    nodes: list[NodeProto] = []
    for node in graph.node:
        node.input[:] = [rounded.get(name, name) for name in node.input]
        nodes.append(node)
        if node.op_type == "Cast" and node.input[0] in weights and attribute(node, "to") == narrow:
            rounded[node.output[0]] = half_copy(node.input[0])
        elif node.op_type in ("Gather", "Slice") and node.input[0] in weights:  # only what it takes is widened
            nodes.append(_widening(half_copy(node.output[0]), node.output[0]))
            node.input[0], node.output[0] = half_copy(node.input[0]), half_copy(node.output[0])
    replace_all(graph.node, [*widened, *nodes])
    remove_unused(model)


class Packing(NamedTuple):
    """How a rank's part of a weight follows from its codes and scales."""

    blocks: int
    block: int
    table: np.ndarray
    shape: Sequence[int]  # of the matrix that the blocks run through
    is_transposed: bool

    @property
    def shape_of_codes(self) -> list[int]:
        return [self.blocks, self.block // codes_in_a_byte(self.table)]


def read_packed_weights(model: ModelProto, weights: Mapping[str, Packing], natively: bool) -> None:
    """Replaces the graph's inputs for `weights`, in float32 or in 16 bits, by their codes and scales."""
    graph, n = model.graph, Nodes("ortsweep/unpack")
    weight_of = {form: name for name in weights for form in (name, half_copy(name))}
    for each in [each for each in graph.input if each.name in weight_of]:
        (blocks, block, table, shape, is_transposed), parts = weights[name := weight_of[each.name]], packed_parts(name)
        if natively:
            matrix = n.Unpack(*parts, values_of_bytes(table), [*shape], domain=NATIVE_DOMAIN)
            graph.value_info.append(declare(matrix, np.float32, shape))
        else:
            values = n.Gather(values_of_bytes(table), n.Cast(parts[0], to=TensorProto.INT32))
            matrix = n.Mul(n.Reshape(values, [blocks, block]), parts[1])
            if blocks * block > math.prod(shape):
                matrix = n.Slice(n.Reshape(matrix, [-1]), [0], [math.prod(shape)])
            matrix = n.Reshape(matrix, [*shape])
        if (kind := each.type.tensor_type.elem_type) != TensorProto.FLOAT:
            matrix = n.Cast(matrix, to=kind)
        n.rename(n.Transpose(matrix, perm=[1, 0]) if is_transposed else matrix, each.name)
        graph.value_info.append(each)
        graph.input.extend(
            [declare(parts[0], np.uint8, weights[name].shape_of_codes), declare(parts[1], np.float32, [blocks, 1])]
        )
    if not n.made:
        return
    replace_all(graph.input, (each for each in graph.input if each.name not in weight_of))
    replace_all(graph.node, [*n.made, *graph.node])
    if natively and all(each.domain != NATIVE_DOMAIN for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(NATIVE_DOMAIN, 1))


def widen_at_each_use(model: ModelProto, narrow: Collection[str], may_reorder: bool) -> None:
    """Repeats the nodes that compute from the inputs `narrow` alone, just before each node that reads their result.

    A widened weight would otherwise stay in memory from the forward pass to the backward pass. An executor that
    `may_reorder` the nodes would widen all weights first, so there each is made to wait for its reader's other input.
    """
    graph = model.graph
    inputs = [each.name for each in graph.input]
    if not (held := [name for name in inputs if name in narrow]):
        return
    widened = dependents(model, held) - data_dependent(model, [name for name in inputs if name not in narrow])
    widened -= {each.name for each in graph.output}
    makers = {name: node for name, node in producers(model).items() if name in widened}
    declared, nodes, numbers = {each.name: each for each in graph.value_info}, list[NodeProto](), itertools.count()

    computed, n = dependents(model, inputs) - widened - {*inputs}, Nodes("ortsweep/wait")
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in graph.input if each.name in narrow}

    def with_own_inputs(node: NodeProto, made: dict[str, str], awaited: str | None) -> NodeProto:
        for name in (name for name in node.input[:1] if awaited and name in ranks and name not in made):
            first = len(n.made)
            made[name] = n.Reshape(name, n.Mul(n.Size(awaited), [0] * ranks[name]))  # a zero keeps the axis
            nodes.extend(n.made[first:])
        for name in (name for name in node.input if name in makers and name not in made):
            copy = with_own_inputs(makers[name], made, awaited)
            copy.name = ""
            made |= {old: f"{old}/use{next(numbers)}" for old in copy.output if old}
            for old in filter(declared.__contains__, copy.output):
                graph.value_info.append(helper.make_value_info(made[old], declared[old].type))
            copy.output[:] = [made.get(old, old) for old in copy.output]
            nodes.append(copy)
        own = NodeProto.FromString(node.SerializeToString())
        own.input[:] = [made.get(name, name) for name in node.input]
        return own

    for node in graph.node:
        is_plain = node.output[0] in makers or makers.keys().isdisjoint(node.input)
        awaited = next((name for name in node.input if name in computed and may_reorder), None)
        nodes.append(node if is_plain else with_own_inputs(node, {}, awaited))
    replace_all(graph.node, nodes)
    remove_unused(model)
    write_metadata(model, REPEATS_KEY, True)


def _widening(source: str, result: str) -> NodeProto:
    return helper.make_node("Cast", [source], [result], to=TensorProto.FLOAT)
