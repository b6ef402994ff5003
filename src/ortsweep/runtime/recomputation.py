"""Makes a graph's backward pass compute each block's activations again, so that only the blocks' inputs are kept."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from onnx import ModelProto, NodeProto, helper

from ortsweep.ir.edit import attribute, reads, subgraphs
from ortsweep.ir.facts import RANDOM_OPERATORS
from ortsweep.ir.program import RANKS_DOMAIN
from ortsweep.runtime.blocks import Block


def _again(tensor: str) -> str:
    return tensor and f"{tensor}/again"


def recompute(
    model: ModelProto, blocks: Sequence[Block], varying: Collection[str], keeps_last: bool, deterministic: bool
) -> list[list[NodeProto]]:
    """Returns the backward pass, with copies of the forward nodes whose results it needs. It changes those readers.

    The nodes come in runs, and each run but the first starts to repeat another block. A run must be a segment of its
    own: ONNX Runtime would merge a copy with its original, or compute all copies at once.

    `blocks` hold the graph's first nodes. `varying` are the tensors that depend on the batch. With `keeps_last` the
    last block is not repeated, which would gain nothing if its backward pass follows at once.
    """
    groups = list(_grouped(blocks))
    dropped = _dropped(model, groups, varying, deterministic)
    if keeps_last:
        dropped = {name: each for name, each in dropped.items() if each[0] < len(groups) - 1}

    runs: list[list[NodeProto]] = [[]]
    begun: set[int] = set()
    repeated: set[str] = set()
    for reader in model.graph.node[sum(map(len, groups)) :]:
        missing: dict[int, tuple[int, NodeProto]] = {}
        waiting = list(reader.input)
        while waiting:
            if (name := waiting.pop()) in dropped and name not in repeated:
                group, index, node = dropped[name]
                missing[index] = group, node
                repeated.update(node.output)
                waiting += node.input
        for _, (group, node) in sorted(missing.items()):
            if group not in begun:
                begun.add(group)
                runs.append([])
            runs[-1].append(_copy(node, dropped))
        reader.input[:] = [_again(name) if name in dropped else name for name in reader.input]
        runs[-1].append(reader)

    declared = [each for each in [*model.graph.value_info, *model.graph.output] if each.name in repeated]
    model.graph.value_info.extend([helper.make_value_info(_again(each.name), each.type) for each in declared])
    return runs


def _grouped(blocks: Sequence[Block]) -> Iterator[list[NodeProto]]:
    """Layers without residual connections are repeated several at a time. The root of their number keeps the least."""
    for is_residual, neighbours in itertools.groupby(blocks, lambda block: block.is_residual):
        run = list(neighbours)
        size = 1 if is_residual else math.ceil(math.sqrt(len(run)))
        for first in range(0, len(run), size):
            yield [node for block in run[first : first + size] for node in block.nodes]


def _dropped(
    model: ModelProto, groups: Sequence[Sequence[NodeProto]], varying: Collection[str], deterministic: bool
) -> dict[str, tuple[int, int, NodeProto]]:
    """The tensors that need not outlive their group, each with that group's number, its node's number and its node."""
    outputs = {each.name for each in model.graph.output}
    last_reader = {name: number for number, group in enumerate(groups) for node in group for name in reads(node)}
    nodes = ((number, node) for number, group in enumerate(groups) for node in group)
    dropped: dict[str, tuple[int, int, NodeProto]] = {}
    for index, (number, node) in enumerate(nodes):
        is_constant = not any(name in varying or name in dropped for name in [*node.input, *node.output])
        if not is_constant and _can_be_repeated(node, deterministic):
            inner = (name for name in node.output if name not in outputs and last_reader.get(name, number) == number)
            dropped |= dict.fromkeys(filter(None, inner), (number, index, node))
    return dropped


def _can_be_repeated(node: NodeProto, deterministic: bool) -> bool:
    """Our own dropout can: its masks are functions of the batch's keys."""
    draws = node.op_type in (*RANDOM_OPERATORS, "Dropout")
    draws |= not deterministic and node.op_type == "FusedAttention" and attribute(node, "threshold") is not None
    return not draws and node.domain != RANKS_DOMAIN and not subgraphs(node)


def _copy(node: NodeProto, dropped: Collection[str]) -> NodeProto:
    """All its results get new names, so it writes no output of the graph, such as BatchNorm's next statistics."""
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.name = _again(node.name)
    copy.input[:] = [_again(name) if name in dropped else name for name in node.input]
    copy.output[:] = map(_again, node.output)
    return copy
