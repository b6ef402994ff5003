"""Has the native kernels compute the large tables of odd numbers behind dropout, so that no graph holds them."""

import itertools

import numpy as np
from onnx import ModelProto

from ortsweep.compiler.frontend.dropout import Table, is_part_of_large_table
from ortsweep.ir.dims import fixed_sizes, is_fixed
from ortsweep.ir.edit import Nodes, attribute, replace_all
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links
from ortsweep.ir.program import TENSOR_RANK

_MOST_GAPS = 2  # attention's queries and keys


def compute_tables_in_kernels(model: ModelProto, facts: Facts) -> None:
    """Gives each MaskedDropout the recipe of its table, in the table's place. Changes the model."""
    links, n, recipes = Links(model), Nodes("ortsweep/recipe"), dict[str, str]()
    for node in model.graph.node:
        if node.op_type == "MaskedDropout":
            if (table := node.input[1]) not in recipes:
                recipes[table] = _recipe(links, facts, n, table) or table
            node.input[1] = recipes[table]
    replace_all(model.graph.node, [*n.made, *model.graph.node])


def _recipe(links: Links, facts: Facts, n: Nodes, table: str) -> str | None:
    if table not in facts or not is_fixed(facts[table].shape):
        return None
    runs, _, per_run = fixed_sizes(facts[table].shape)
    if whole := _computable(table, facts):
        return n.constant(_bytes_of(whole, runs, per_run, 0))

    # A tensor-parallel rank picks its heads from the whole table.
    picking = links.producer(table, "Gather")
    choice = links.producer(picking.input[1], "Gather") if picking else None
    if not picking or not choice or choice.input[1] != TENSOR_RANK or attribute(picking, "axis") != 2 or runs != 1:
        return None
    whole, known = _computable(picking.input[0], facts), facts.get(choice.input[0])
    if not whole or not known or known.value is None or np.any(np.diff(known.value) != 1):
        return None
    return n.Gather(np.stack([_bytes_of(whole, runs, per_run, first) for first in known.value[:, 0]]), TENSOR_RANK)


def _computable(tensor: str, facts: Facts) -> Table | None:
    """A small table stays in cache, and is faster to read than to compute."""
    table = Table.named(tensor)
    return table if table and is_part_of_large_table(tensor, facts) and len(table.gaps) <= _MOST_GAPS else None


def _bytes_of(table: Table, runs: int, per_run: int, skipped: int) -> np.ndarray:
    """A `Recipe` of csrc/dropout.h."""
    gaps = [*_MOST_GAPS * [(2**62, 0)], *table.gaps][-_MOST_GAPS:]
    return np.array([table.step, runs, per_run, skipped, *itertools.chain(*gaps)], np.int64).view(np.int32)
