"""Fits the evaluation graph to the layout that training has: the same slices of the weights, in the same stages.

That graph has no dropout, and may take another branch of the model. So it is split on its own, and nothing is assumed
to match. If it needs a weight in another form or place than a rank has it, that one weight is sent when it is needed.
"""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy

import numpy as np
from onnx import ModelProto, NodeProto, helper

from ortsweep.compiler.autodiff.expand import EXPANSIONS
from ortsweep.compiler.partition.markers import OUT_OF_BLOCK
from ortsweep.compiler.partition.share import WholeModel, joined
from ortsweep.compiler.partition.split_loss import SplitLoss
from ortsweep.compiler.partition.tensor import apply_shares, find_blocks, needed_whole
from ortsweep.compiler.partition.vocabulary import loss_of, vocabulary_shares
from ortsweep.errors import UserError
from ortsweep.ir.dims import fixed_sizes
from ortsweep.ir.edit import Nodes, copy_of, reads, remove_unused, replace_all
from ortsweep.ir.facts import RANDOM_OPERATORS, Facts, dependents, element_types
from ortsweep.ir.gradient_path import nodes_between
from ortsweep.ir.links import rename_tensors
from ortsweep.ir.program import FROM_PREVIOUS, LOSS_SUM, TENSOR_RANK, TO_NEXT
from ortsweep.ir.rewrite import Op, apply_rewrites
from ortsweep.ir.slicing import Slicing
from ortsweep.objectives.two_passes import OUTPUT


def expand_as_in_training(model: ModelProto, facts: Facts, trainable: Collection[str]) -> bool:
    """Rewrites operators into those from which blocks are found, and returns whether there were any."""

    def if_possible(op: Op, n: Nodes) -> str | Sequence[str | None] | None:
        try:
            return EXPANSIONS[op.type](op, n)
        except UserError:  # it has no gradient, and needs none here
            return None

    on_path = {name for node in nodes_between(model, trainable, LOSS_SUM) for name in node.output if name}
    changed = apply_rewrites(model, dict.fromkeys(EXPANSIONS, if_possible), facts, only=on_path)
    remove_unused(model)
    return changed


def split_as_in_training(whole: WholeModel, slicings: Mapping[str, Slicing], ranks: int) -> SplitLoss | None:
    """Leaves one rank's graph, with markers. If it splits the output layer, the scores are no output any more."""
    model = whole.model
    candidates = [*find_blocks(whole, ranks), *vocabulary_shares(whole, ranks)]
    shares = [share for share in candidates if share.slicings.items() <= slicings.items()]
    if loss := loss_of(shares):
        replace_all(model.graph.output, (each for each in model.graph.output if each.name in (LOSS_SUM, OUTPUT)))
    needed = needed_whole(whole, shares, [each.name for each in model.graph.output])

    n, names = Nodes("ortsweep/whole"), {}
    for name in (name for name in slicings if name in needed):
        names[name] = _gathered(n, name, fixed_sizes(whole.facts[name].shape), slicings[name], ranks)
    inputs = deepcopy(list(model.graph.input))
    rename_tensors(model.graph, names)
    replace_all(model.graph.input, inputs)
    for share in shares:
        for node in share.n.made:
            node.input[:] = [name if name in share.slicings else names.get(name, name) for name in node.input]
    model.graph.node.extend(n.made)
    apply_shares(model, shares, slicings, ranks)
    apply_rewrites(model, dict.fromkeys(RANDOM_OPERATORS, _drawn_by_the_first_rank), whole.facts)
    return loss


def _gathered(n: Nodes, weight: str, shape: list[int], slicing: Slicing, ranks: int) -> str:
    axis, own = slicing.axis, slicing.shape(shape, ranks)
    order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
    stacked = n.Transpose(joined(n, weight, ranks, len(shape)), perm=order)
    places = np.empty(shape[axis], np.int64)
    for rank in range(ranks):
        indices = slicing.indices(shape[axis], rank, ranks)
        places[indices] = rank * own[axis] + np.arange(len(indices))
    return n.Gather(n.Reshape(stacked, [*own[:axis], -1, *own[axis + 1 :]]), places, axis=axis)


def _drawn_by_the_first_rank(op: Op, n: Nodes) -> str | None:
    """A model may draw in evaluation too. The ranks must then agree, or their slices would not be of one result."""
    if (fact := op.facts.get(op.node.output[0])) is None or fact.dtype != np.float32:
        return None
    drawn = getattr(n, op.type)(*op.inputs, **op.attributes)
    return n.Div(n.Where(n.Equal(TENSOR_RANK, 0), drawn, np.float32(0)), OUT_OF_BLOCK)


def cut_as_in_training(model: ModelProto, held: Sequence[Collection[str]]) -> list[ModelProto]:
    """Returns a graph for each stage, given the weights that each holds. The last has the model's outputs."""
    stage_of, types = _assign_stages(model, held), element_types(model)
    graph, weights = model.graph, set[str]().union(*held)
    declared = {each.name: each for each in [*graph.value_info, *graph.input, *graph.output]}

    def message(prefix: str, number: int, tensor: str) -> object:
        kind = declared[tensor].type if tensor in declared else helper.make_tensor_type_proto(types[tensor], None)
        return helper.make_value_info(f"{prefix}{number}", kind)

    stages, sent = list[ModelProto](), list[str]()
    for number in reversed(range(len(held))):
        wanted, nodes = set(sent if stages else (each.name for each in graph.output)), list[NodeProto]()
        for node in reversed(graph.node):
            if any(name in wanted and stage_of.get(name, number) == number for name in node.output):
                nodes.append(node)
                wanted.update(reads(node))
        absent = weights.difference(held[number])
        received = sorted(name for name in wanted if stage_of.get(name, number) < number or name in absent)

        stage, n = copy_of(model), Nodes("ortsweep/messages")
        for index, name in enumerate(received):
            n.Identity(f"{FROM_PREVIOUS}{index}", output=name)
        n.made += reversed(nodes)
        for index, name in enumerate(sent):
            n.Identity(name, output=f"{TO_NEXT}{index}")
        replace_all(stage.graph.node, n.made)
        inputs = [each for each in graph.input if each.name in wanted and each.name not in absent]
        replace_all(stage.graph.input, [*inputs, *(message(FROM_PREVIOUS, *each) for each in enumerate(received))])
        if stages:
            replace_all(stage.graph.output, (message(TO_NEXT, *each) for each in enumerate(sent)))
        made = {name for node in n.made for name in node.output} - {each.name for each in stage.graph.output}
        replace_all(stage.graph.value_info, (each for name, each in declared.items() if name in made))
        remove_unused(stage)
        stages.insert(0, stage)
        sent = received
    return stages


def _assign_stages(model: ModelProto, held: Sequence[Collection[str]]) -> dict[str, int]:
    """Each activation is computed in the first stage that has its inputs. Any stage may compute the rest."""
    weights = set[str]().union(*held)
    from_data = dependents(model, {each.name for each in model.graph.input} - weights - {TENSOR_RANK})
    behind, stage_of = {name: {name} for name in weights}, dict[str, int]()
    for node in model.graph.node:
        needed = {weight for name in reads(node) for weight in behind.get(name, ())}
        earliest = [stage_of[name] for name in reads(node) if name in stage_of]
        if earliest or node.op_type in RANDOM_OPERATORS or (needed and from_data.intersection(node.output)):
            first_holders = (next(stage for stage, own in enumerate(held) if name in own) for name in needed)
            first = max([0, *earliest, *first_holders])
            holders = (stage for stage in range(first, len(held)) if all(name in held[stage] for name in needed))
            stage_of |= dict.fromkeys(filter(None, node.output), next(holders, first))
        elif needed:
            behind |= dict.fromkeys(filter(None, node.output), needed)
    return stage_of
