"""Tensor parallelism: finds every block that the ranks can share, and leaves one rank's graph."""

import logging
from collections.abc import Collection

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.compiler.partition.block import Block, Unsplittable, WholeModel
from ortsweep.compiler.partition.operators import SLICERS
from ortsweep.config.values import show
from ortsweep.errors import UserError, list_some
from ortsweep.ir.edit import declare, label, remove_unused, replace_all
from ortsweep.ir.facts import Facts, dependents
from ortsweep.ir.links import Links
from ortsweep.ir.program import TENSOR_RANK
from ortsweep.ir.slicing import Slicing

logger = logging.getLogger(__name__)

_MOST_RANKS_SUGGESTED = 64


def split_blocks(
    model: ModelProto, facts: Facts, weights: Collection[str], trainable: Collection[str], ranks: int
) -> dict[str, Slicing]:
    """Leaves one rank's slice of each block that can be split, and returns how each weight is sliced.

    The graph's inputs for those weights then have the shape of one slice.
    """
    whole = WholeModel(model, facts, Links(model), weights, dependents(model, weights), dependents(model, trainable))
    setting = show("horizontal_parallel_size", ranks)
    blocks: dict[str, Block] = {}
    taken: set[str] = set()

    def block_at(last: NodeProto, count: int) -> Block | None:
        try:
            block = Block(whole, last, count, SLICERS)
        except Unsplittable:
            return None
        return None if taken.intersection(whole.weighted.intersection(block.members)) else block

    for node in (node for node in model.graph.node if node.op_type == "Gemm"):
        if block := block_at(node, ranks):
            blocks[node.output[0]] = block
            taken.update(block.members)
            logger.info("Split over %d ranks, %s: %s", ranks, _kind(block), ", ".join(block.slicings))
        elif possible := [each for count in range(2, _MOST_RANKS_SUGGESTED + 1) if (each := block_at(node, count))]:
            problem = f"{setting} does not divide the {_kind(possible[0])} of {list_some(possible[0].slicings, 3)}"
            if possible[0].count("Softmax"):
                raise UserError(f"{problem}. Its heads allow {list_some(str(each.ranks) for each in possible)}.")
            logger.warning("%s, so every rank computes all of it.", problem)
    if not blocks:
        raise UserError(
            f"{setting}: the model has no MLP or attention block that {ranks} ranks can share. "
            "Use `data_parallel_size` or `pipeline_parallel_size`."
        )
    for node in model.graph.node:
        if node.op_type == "Softmax" and node.output[0] not in taken and len(facts[node.output[0]].shape) > 2:
            logger.warning("The attention at %s cannot be split, so every rank computes all of it.", label(node))

    slicings = {name: slicing for block in blocks.values() for name, slicing in block.slicings.items()}
    graph = model.graph
    replaced = (blocks[node.output[0]].n.made if node.output[0] in blocks else [node] for node in graph.node)
    replace_all(graph.node, (node for nodes in replaced for node in nodes))
    for each in (each for each in graph.input if each.name in slicings):
        each.type.tensor_type.shape.dim[slicings[each.name].axis].dim_value //= ranks
    graph.input.append(declare(TENSOR_RANK, np.int64, []))
    del graph.value_info[:]
    remove_unused(model)
    return slicings


def _kind(block: Block) -> str:
    return "attention block" if block.count("Softmax") else "MLP block"
