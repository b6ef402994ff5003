"""Has the native kernels compute the large tables of odd numbers behind dropout, so that no graph holds them."""

import numpy as np
from onnx import ModelProto

from ortsweep.compiler.frontend.dropout import is_part_of_large_table, step_of_table
from ortsweep.ir.dims import fixed_sizes, is_fixed
from ortsweep.ir.edit import Nodes, attribute, replace_all
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links
from ortsweep.ir.program import TENSOR_RANK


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
    """The bytes of `Recipe` in csrc/dropout.h."""
    if table not in facts or not is_fixed(facts[table].shape):
        return None
    runs, _, per_run = fixed_sizes(facts[table].shape)
    if is_part_of_large_table(table, facts):  # a small one stays in cache, and is faster to read than to compute
        step = step_of_table(table)
        return n.constant(np.array([step, runs, per_run, 0], np.int64).view(np.int32))

    # A tensor-parallel rank picks its heads from the whole table.
    picking = links.producer(table, "Gather")
    choice = links.producer(picking.input[1], "Gather") if picking else None
    if not picking or not choice or choice.input[1] != TENSOR_RANK or attribute(picking, "axis") != 2 or runs != 1:
        return None
    step, known = step_of_table(picking.input[0]), facts.get(choice.input[0])
    if not is_part_of_large_table(picking.input[0], facts):
        return None
    if not known or known.value is None or np.any(np.diff(known.value) != 1):
        return None
    by_rank = np.array([[step, runs, per_run, first] for first in known.value[:, 0]], np.int64)
    return n.Gather(by_rank.view(np.int32), TENSOR_RANK)
