"""The passes for tensor and pipeline parallelism. They divide the forward graph, and differentiate it again."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
from onnx import ModelProto, helper

from ortsweep.compiler.autodiff.differentiate import differentiate
from ortsweep.compiler.autodiff.linear_layers import fuse_linear_layers
from ortsweep.compiler.compilation import Compilation, Partition, StageGraphs
from ortsweep.compiler.partition.cuts import Activations
from ortsweep.compiler.partition.evaluation import cut_as_in_training, expand_as_in_training, split_as_in_training
from ortsweep.compiler.partition.markers import OF_BLOCKS, declare_markers, resolve_markers
from ortsweep.compiler.partition.share import WholeModel
from ortsweep.compiler.partition.stages import StageCutter
from ortsweep.compiler.partition.tensor import apply_shares, choose_shares
from ortsweep.compiler.partition.vocabulary import loss_of
from ortsweep.compiler.targets.torch.torch_graph import expand_what_torch_lacks
from ortsweep.compiler.tidy import remove_identities, shapes_from_symbols, tidy
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError, list_some
from ortsweep.ir.edit import blank, copy_of, remove_unused
from ortsweep.ir.facts import Facts, declare_facts
from ortsweep.ir.gradient_path import influences
from ortsweep.ir.program import OBJECTIVE, PREDICTED, RANKS_DOMAIN, TENSOR_RANK
from ortsweep.ir.slicing import Slicing


def _on_partition(run_pass: Callable[[Compilation, Partition], None]) -> Callable[[Compilation], None]:
    """Runs the pass only while there is a partition. A refusal rules out this layout, and not the whole sweep."""

    @functools.wraps(run_pass)
    def guarded(c: Compilation) -> None:
        try:
            if c.partition:
                run_pass(c, c.partition)
        except UserError as error:
            c.partition, c.obstacle = None, str(error)

    return guarded


def start_partition(c: Compilation) -> None:
    """Copies the forward graph for dividing. A layout that keeps the model whole has its only stage already."""
    if not c.options.is_partitioned:
        c.stages = [StageGraphs(c.gradients)]
        return
    model, weights = copy_of(c.differentiable), c.weights
    shapes_from_symbols(model, c.fold_constants(model, weights))
    facts = c.fold_constants(model, weights)
    c.partition = Partition(model, weights, list(c.trainable), {TENSOR_RANK: np.zeros((), np.int64)}, facts)


@_on_partition
def split_tensors(c: Compilation, part: Partition) -> None:
    """Leaves one rank's slice of each block and of the vocabulary, with a marker where the ranks sum their results."""
    if (ranks := c.options.tensor_parallel_size) == 1:
        return
    shares = choose_shares(WholeModel(part.graph, part.facts, part.weights, part.trainable), ranks)
    part.slicings = {name: each for share in shares for name, each in share.slicings.items()}
    part.loss = loss_of(shares)
    apply_shares(part.graph, shares, part.slicings, ranks)
    part.weights = _slices(part.weights, part.slicings, ranks)
    part.other_inputs |= declare_markers(part.graph)
    part.facts = c.fold_constants(part.graph, part.weights | part.other_inputs)


def _slices(weights: Batch, slicings: Mapping[str, Slicing], ranks: int) -> Batch:
    """Only their shapes and types matter."""
    shapes = {name: slicing.shape(weights[name].shape, ranks) for name, slicing in slicings.items()}
    return weights | {name: blank(each, weights[name].dtype) for name, each in shapes.items()}


@_on_partition
def mark_stages(c: Compilation, part: Partition) -> None:
    """Assigns each activation to a pipeline stage, and puts a marker on each tensor that crosses between two."""
    if (stages := c.options.pipeline_parallel_size) == 1:
        return
    if c.carried:
        raise UserError(
            f"`forward` changes {list_some(c.carried)}, so each micro-batch must end before the next one starts, "
            "and the model cannot be cut into stages. Use `data_parallel_size`."
        )
    activations = Activations(part.graph, part.facts, part.weights, c.sample_batches[0])
    cuts = c.options.pipeline_partition_cut_list
    assigned = activations.cut_at(cuts) if cuts else activations.balanced(stages)
    part.cutter = StageCutter(part.graph, part.facts, part.weights, activations, assigned)
    copies = {copy: name for stage in part.cutter.copies for copy, name in stage.items()}
    part.weights = {copy: part.weights[name] for copy, name in copies.items()}
    # A stage may read a trained weight in a way that has no gradient.
    reaching = influences(part.graph, OBJECTIVE)
    part.trainable = [copy for copy, name in copies.items() if name in part.trainable and copy in reaching]
    part.other_inputs |= declare_markers(part.graph)


@_on_partition
def build_partition_gradients(c: Compilation, part: Partition) -> None:
    """Differentiates the marked graph, and turns each marker into the communication that it stands for."""
    forward = part.graph
    declare_facts(forward, c.fold_constants(forward, part.weights | part.other_inputs))
    part.graph = differentiate(forward, part.trainable, part.weights)
    tidy(part.graph)
    forward_tensors = {name for node in forward.graph.node for name in node.output}
    if part.loss:
        part.loss.resolve(part.graph, forward_tensors)
    resolve_markers(part.graph, forward_tensors, OF_BLOCKS | (part.cutter.meanings if part.cutter else {}))
    part.graph.opset_import.append(helper.make_opsetid(RANKS_DOMAIN, 1))


@_on_partition
def take_stages(c: Compilation, part: Partition) -> None:
    """Cuts the gradient graph into one graph for each stage."""
    numbers = range(c.options.pipeline_parallel_size)
    graphs = [part.cutter.stage(part.graph, number, c.trainable) for number in numbers] if part.cutter else [part.graph]
    for graph in graphs:
        remove_identities(graph)
    c.stages = list(map(StageGraphs, graphs))


@_on_partition
def take_evaluation_stages(c: Compilation, part: Partition) -> None:
    """Gives each stage its part of the evaluation graph, for the slices of the weights that it holds in training."""
    model, weights = copy_of(c.evaluation), c.weights
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    while True:
        declare_facts(model, facts := c.fold_constants(model, weights))
        if not (part.slicings and expand_as_in_training(model, facts, c.trainable)):
            if not expand_what_torch_lacks(model):
                break
            remove_unused(model)
    shapes_from_symbols(model, facts)
    if part.slicings:
        _split_evaluation(c, part, model, facts)
    held = [{each.name for each in stage.gradients.graph.input if each.name in weights} for stage in c.stages]
    held[0] |= set(weights).difference(*held)  # those that training does not read
    for stage, graph in zip(c.stages, cut_as_in_training(model, held), strict=True):
        stage.evaluation = graph


def _split_evaluation(c: Compilation, part: Partition, model: ModelProto, facts: Facts) -> None:
    ranks, weights = c.options.tensor_parallel_size, c.weights
    fuse_linear_layers(model, facts)
    whole = WholeModel(model, c.fold_constants(model, weights), weights, ())
    loss = split_as_in_training(whole, part.slicings, ranks)
    values = _slices(weights, part.slicings, ranks) | {TENSOR_RANK: np.zeros((), np.int64)} | declare_markers(model)
    declare_facts(model, c.fold_constants(model, values))
    forward_tensors = {name for node in model.graph.node for name in node.output}
    if loss:
        loss.resolve(model, forward_tensors, PREDICTED)
    resolve_markers(model, forward_tensors, OF_BLOCKS)
    remove_identities(model)
    model.opset_import.append(helper.make_opsetid(RANKS_DOMAIN, 1))
