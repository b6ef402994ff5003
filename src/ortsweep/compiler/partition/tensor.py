"""Tensor parallelism: finds every part of the model that the ranks can share, and leaves one rank's graph."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.compiler.partition.block import SplitBlock
from ortsweep.compiler.partition.operators import SLICERS
from ortsweep.compiler.partition.share import Share, Unsplittable, WholeModel
from ortsweep.compiler.partition.vocabulary import vocabulary_shares
from ortsweep.config.values import show
from ortsweep.errors import UserError, list_some
from ortsweep.ir.edit import declare, label, reads, remove_unused, replace_all
from ortsweep.ir.links import sort_nodes
from ortsweep.ir.program import TENSOR_RANK
from ortsweep.ir.sizes import provide_sizes
from ortsweep.ir.slicing import Slicing

logger = logging.getLogger(__name__)

_MOST_RANKS_SUGGESTED = 64


def choose_shares(whole: WholeModel, ranks: int) -> list[Share]:
    """Returns the parts of the training graph to split. Raises UserError if this number of ranks does not suit it."""
    setting, blocks = show("horizontal_parallel_size", ranks), find_blocks(whole, ranks)
    taken = {name for block in blocks for name in block.members}
    for node in whole.model.graph.node:
        if whole.is_layer(node) and node.output[0] not in taken:
            _explain_why_whole(whole, node, taken, setting)
    shares = _consistent(whole, [*blocks, *vocabulary_shares(whole, ranks)])
    if not shares:
        raise UserError(
            f"{setting}: the model has no MLP or attention block that {ranks} ranks can share. "
            "Use `data_parallel_size` or `pipeline_parallel_size`."
        )
    for share in shares:
        logger.info("Split over %d ranks, %s: %s", ranks, share.kind, ", ".join(share.slicings))
    taken = {name for share in shares for name in share.members}
    for node in whole.model.graph.node:
        if node.op_type == "Softmax" and node.output[0] not in taken and len(whole.facts[node.output[0]].shape) > 2:
            logger.warning("The attention at %s cannot be split, so every rank computes all of it.", label(node))
    return shares


def find_blocks(whole: WholeModel, ranks: int) -> list[SplitBlock]:
    """Returns each attention and MLP block that these ranks could share. No two have a dense layer in common."""
    blocks, taken = list[SplitBlock](), set[str]()
    for node in whole.model.graph.node:
        if whole.is_layer(node) and (block := _block_at(whole, node, ranks, taken)):
            blocks.append(block)
            taken.update(block.members)
    return blocks


def _block_at(whole: WholeModel, last: NodeProto, ranks: int, taken: set[str]) -> SplitBlock | None:
    try:
        block = SplitBlock(whole, last, ranks, SLICERS)
    except Unsplittable:
        return None
    return None if any(name in taken and name in whole.after_layers for name in block.members) else block


def _explain_why_whole(whole: WholeModel, last: NodeProto, taken: set[str], setting: str) -> None:
    """Says so if another number of ranks could share the block that ends here."""
    counts = range(2, _MOST_RANKS_SUGGESTED + 1)
    if not (possible := [block for count in counts if (block := _block_at(whole, last, count, taken))]):
        return
    problem = f"{setting} does not divide the {possible[0].kind} of {list_some(possible[0].slicings, 3)}"
    # The other kinds of attention may stay whole, as the manual promises.
    if possible[0].count("Softmax") and possible[0].is_self_contained:
        raise UserError(f"{problem}. Its heads allow {list_some(str(each.ranks) for each in possible)}.")
    logger.warning("%s, so every rank computes all of it.", problem)


def _consistent(whole: WholeModel, shares: list[Share]) -> list[Share]:
    """A rank holds a weight in one form. So a share must go if one of its weights is also read whole, or otherwise."""
    while True:
        forms: dict[str, set[Slicing]] = defaultdict(set)
        for share in shares:
            for name, slicing in share.slicings.items():
                forms[name].add(slicing)
        needed = needed_whole(whole, shares)
        kept = [each for each in shares if all(name not in needed and len(forms[name]) == 1 for name in each.slicings)]
        if len(kept) == len(shares):
            return kept
        shares = kept


def needed_whole(whole: WholeModel, shares: Sequence[Share], outputs: Collection[str] = ()) -> set[str]:
    """Returns the tensors of which every rank needs all, if these shares replace their nodes."""
    share_of = {name: share for share in shares for name in share.results}
    needed, waiting = set[str](), list(outputs or whole.links.outputs)
    while waiting:
        if (name := waiting.pop()) in needed:
            continue
        needed.add(name)
        if name in share_of:
            waiting.extend(share_of[name].reads_whole())
        elif node := whole.links.producer(name):
            waiting.extend(reads(node))
    return needed


def apply_shares(model: ModelProto, shares: Sequence[Share], slicings: Mapping[str, Slicing], ranks: int) -> None:
    """Leaves one rank's graph. Its inputs for the weights in `slicings` then have the shape of one slice."""
    graph = model.graph
    ending_at = {share.results[0]: share.n.made for share in shares}
    written = {name for share in shares for name in share.results}
    nodes = (ending_at.get(node.output[0], [node] * written.isdisjoint(node.output)) for node in graph.node)
    replace_all(graph.node, (node for each in nodes for node in each))
    for each in (each for each in graph.input if each.name in slicings):
        axes, slicing = each.type.tensor_type.shape.dim, slicings[each.name]
        axes[slicing.axis].dim_value = slicing.shape([axis.dim_value for axis in axes], ranks)[slicing.axis]
    graph.input.append(declare(TENSOR_RANK, np.int64, []))
    del graph.value_info[:]
    provide_sizes(model)
    sort_nodes(model)
    remove_unused(model)
