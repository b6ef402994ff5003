"""Dropout as one kernel, and the tables of odd numbers behind it, which must not depend on a micro-batch's length."""

import functools
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto

from ortsweep.compiler.frontend.dropout import Table, is_part_of_large_table, odd_numbers
from ortsweep.compiler.fusions.fusion import Fusion, kernel
from ortsweep.ir.dims import Shape, Size, is_regular, product
from ortsweep.ir.edit import Nodes, remove_unused, replace_all
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links, replace_writers
from ortsweep.ir.program import DROPOUT_KEYS, TENSOR_RANK, UPDATE_KEY
from ortsweep.ir.rewrite import Op, apply_rewrites
from ortsweep.ir.sizes import provide_sizes, sizes_tensor

_MOST_GAPS = 2  # attention's queries and keys


def _cut_from_whole_tables(model: ModelProto, facts: Facts) -> None:
    """Takes each table of a text from that of a row with all its padding, which is a constant of the trial."""
    n, replaced = Nodes("ortsweep/whole_table"), []
    for node in model.graph.node:
        if (table := Table.named(node.output[0])) and table.sizes:
            count = n.Squeeze(sizes_tensor([product(table.sizes_with_padding)]))
            whole = n.Reshape(odd_numbers(n, count, Table(table.node_number)), sizes_tensor(table.sizes_with_padding))
            part = n.Slice(whole, [0] * len(table.sizes), sizes_tensor(table.sizes))
            replaced.append(n.Reshape(part, node.input[1], output=table.name))
    if replaced:
        replace_writers(model, replaced, n.made)


def _as_one_node(model: ModelProto, facts: Facts) -> None:
    apply_rewrites(model, {"Mul": partial(_masked, Links(model))}, facts)
    remove_unused(model)


def _masked(links: Links, op: Op, n: Nodes) -> list[str] | None:
    """A product with the mask that frontend/dropout.py builds, forwards or backwards."""
    chain, tensor = [], op.inputs[1]
    for operator in ("Mul", "Cast", "Less", "Reshape", "Mul"):
        if (node := links.producer(tensor, operator)) is None:
            return None
        chain.append(node)
        tensor = node.input[0]
    scaling, _, comparison, _, mixing = chain
    keys = links.producer(mixing.input[1], "Reshape")
    if keys is None or keys.input[0] not in (DROPOUT_KEYS, UPDATE_KEY):
        return None
    return kernel(n, "MaskedDropout", 1, op.x, tensor, keys.input[0], comparison.input[1], scaling.input[1])


def _for_torch(model: ModelProto, facts: Facts) -> None:
    _as_one_node(model, facts)
    _cut_from_whole_tables(model, facts)


def _native(model: ModelProto, facts: Facts) -> None:
    """The kernels compute a table from its recipe, so that no graph holds it."""
    _as_one_node(model, facts)
    recipes = _Recipes(Links(model), facts)
    for node in model.graph.node:
        if node.op_type == "MaskedDropout":
            node.input[1] = recipes.of(node.input[1]) or node.input[1]
    if recipes.n.made:
        replace_all(model.graph.node, [*recipes.n.made, *model.graph.node])
        provide_sizes(model)
        remove_unused(model)
    _cut_from_whole_tables(model, facts)


class _Recipes:
    """Builds each `Recipe` of csrc/dropout.h, as int32. All but its first number is shared by the model's layers."""

    def __init__(self, links: Links, facts: Facts) -> None:
        self._links, self._facts, self.n = links, facts, Nodes("ortsweep/recipe")
        self.of, self._layout = functools.cache(self._recipe), functools.cache(self._new_layout)

    def _recipe(self, tensor: str) -> str | None:
        if tensor not in self._facts or not is_regular(shape := self._facts[tensor].shape):
            return None
        whole = self._picked_from(tensor) if shape[0] == 1 else None
        if (table := Table.named(whole or tensor)) is None or len(_gaps(table)) > _MOST_GAPS:
            return None
        # A small table stays in cache, and is faster to read than to compute.
        if not table.sizes and not is_part_of_large_table(table.name, self._facts):
            return None
        layout = self._layout(shape[0], shape[2], bool(whole), _gaps(table))
        return self.n.Concat(np.array([table.step]).view(np.int32), layout, axis=0)

    def _picked_from(self, tensor: str) -> str | None:
        """The whole table, if this is a tensor-parallel rank's heads, which lie together in it."""
        merging = self._links.producer(tensor, "Reshape")
        picking = merging and self._links.producer(merging.input[0], "Gather")
        parting = picking and picking.input[1] == TENSOR_RANK and self._links.producer(picking.input[0], "Reshape")
        known = parting and self._facts.get(parting.output[0])
        return parting.input[0] if parting and known and known.shape[:3] == (1, 1, 1) else None

    def _new_layout(self, runs: Size, per_run: Size, is_picked: bool, gaps: tuple[Shape, ...]) -> str:
        n = self.n
        skipped = n.Mul(sizes_tensor([per_run]), TENSOR_RANK) if is_picked else [0]
        pairs = (n.Sub(sizes_tensor([span, whole]), sizes_tensor([0, kept])) for span, whole, kept in gaps)
        numbers = n.Concat(
            sizes_tensor([runs, per_run]), skipped, *[[2**62, 0]] * (_MOST_GAPS - len(gaps)), *pairs, axis=0
        )
        halves = n.Div(n.Unsqueeze(numbers, [1]), [1, 2**32])  # the cast keeps the lower half of each
        return n.Reshape(n.Cast(halves, to=TensorProto.INT32), [-1])


def _gaps(table: Table) -> tuple[Shape, ...]:
    """For each inner axis of a text: the elements from it on, and those in the whole table with and without its cut."""
    sizes, whole = table.sizes, table.sizes_with_padding
    return tuple(
        (product(sizes[axis:]), product(whole[axis:]), product([sizes[axis], *whole[axis + 1 :]]))
        for axis in range(len(sizes))
        if sizes[axis] != whole[axis] and product(sizes[:axis]) != 1
    )


FUSION = Fusion(10, _cut_from_whole_tables, _native, _for_torch)
