"""Measures each stage's weights, and the live tensors of each of its graphs."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx
from onnx import ModelProto, NodeProto, helper

from ortsweep.compiler import graph_files
from ortsweep.compiler.compilation import Fitting
from ortsweep.compiler.footprint.live_tensors import NodeUse, highest_lines, live_bytes
from ortsweep.compiler.footprint.tensor_sizes import tensor_sizes
from ortsweep.compiler.targets.on_demand import Targets, lacking_in_torch
from ortsweep.data.loader.feed import LABELS
from ortsweep.ir import dims
from ortsweep.ir.dims import COUNTED, LENGTH, Dim
from ortsweep.ir.edit import arrange, copy_of, reads, replace_all
from ortsweep.ir.facts import data_dependent, dependents
from ortsweep.ir.program import TO_NEXT, TO_PREVIOUS, Program, Stage, gradient_of, half_copy
from ortsweep.ir.sizes import bind
from ortsweep.ir.stored_tensors import EIGHT_BITS, FOUR_BITS, PACKED
from ortsweep.ir.teacher import PREFIX, prefixed
from ortsweep.memory.footprint import TIMES_WITH_A_TEACHER, GraphFootprint, Line, LiveTensors, StageFootprint
from ortsweep.objectives.two_passes import OUTPUT_GRADIENT
from ortsweep.runtime.blocks import find_blocks
from ortsweep.runtime.narrow_weights import narrow_only, read_narrow_weights
from ortsweep.runtime.recomputation import recompute
from ortsweep.runtime.segments import add_within, put_in_order

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_VIEWS_IN_TORCH = (*_VIEWS, "Transpose", "Expand", "Slice", "Split", "Parts", "ByToken")


class _Weights(NamedTuple):
    """The names of a stage's weights."""

    trained: Sequence[str]
    untrained: Sequence[str]
    narrow_only: Collection[str]  # the frozen ones that have no float32 copy
    narrow_type: str | None


def measure_stages(c: Fitting, program: Program, targets: Targets) -> list[StageFootprint]:
    """Returns what `ortsweep.memory` needs to know of each stage, for a micro-batch of full texts."""
    stages, slicings, lengths, ranks = program.stages, program.splits, program.lengths, c.options.tensor_parallel_size
    labels = c.options.most_labels or (c.sample_batches[0][LABELS][0].size if LABELS in c.sample_batches[0] else 1)
    sizes: dict[str, dims.Size] = {COUNTED: Dim.of_batch(labels), LENGTH: lengths.full if lengths else 0}
    narrow = narrow_only({name: c.weights[name].shape for name in [*c.frozen, *c.of_teacher]}, c.options.narrow_type)
    quantized = c.quantized | prefixed(c.teacher.quantized if c.teacher else {})

    def elements(name: str) -> int:
        shape = list(c.weights[name].shape)
        return math.prod(slicings[name].shape(shape, ranks) if name in slicings else shape)

    def held_bytes(name: str) -> int:
        if (form := program.narrow_forms.get(name)) == FOUR_BITS:
            return elements(name) * 9 // 16  # with a scale for each 64
        if form == EIGHT_BITS:  # with a scale for each row
            return elements(name) + 4 * c.weights[name].shape[0 if quantized[name] else 1]
        return elements(name) * (2 if form or name in narrow else 4)

    def widened_bytes(stage: Stage) -> int:
        """One at a time. Mixed precision computes with those in 16 bits as they are."""
        forms = {name: program.narrow_forms.get(name) for name in stage.untrained}
        widened = (name for name, form in forms.items() if form in PACKED or (form and name not in narrow))
        return 4 * max(map(elements, widened), default=0)

    footprints = []
    for number, stage in enumerate(stages):
        weights = _Weights(stage.trained, stage.untrained, narrow, c.options.narrow_type)
        elsewhere = {name for other in stages if other is not stage for name in other.trained}
        graphs: dict[str, GraphFootprint] = {}
        for target in c.options.targets:
            if not lacking_in_torch(graph := targets.training(target, number)):
                bind(graph, sizes)
                graphs[target] = _measure_graph(graph, weights, target == "torch")
        unfused = targets.bound(onnx.load(c.paths.artifacts / graph_files.FOLDER / graph_files.of_gradients(number)))
        bind(unfused, sizes)
        graphs = graphs or {"cpu": _measure_graph(copy_of(unfused), weights, is_torch=False)}
        footprints.append(
            StageFootprint(
                trained=sum(map(elements, stage.trained)),
                frozen_bytes=sum(map(held_bytes, stage.untrained)),
                teacher_bytes=sum(held_bytes(name) for name in stage.untrained if name in program.teacher),
                widened_bytes=widened_bytes(stage),
                largest=max(map(elements, set(stage.trained) - elsewhere), default=0),
                tied=sum(map(elements, elsewhere.intersection(stage.trained))),
                graphs=graphs,
                unfused_forward=_RunningGraph(unfused, weights, is_torch=False).forward_only(),
            )
        )
    return footprints


def _measure_graph(model: ModelProto, weights: _Weights, is_torch: bool) -> GraphFootprint:
    nodes, graph = len(model.graph.node), _RunningGraph(model, weights, is_torch)
    plain, forward_only, blocks = graph.live_tensors(), graph.forward_only(), graph.weight_bytes_of_blocks()
    graph.recompute()
    return GraphFootprint(
        nodes=nodes,
        constant_bytes=graph.constant_bytes,
        one_block=max(blocks, default=0),
        two_blocks=max(map(sum, itertools.pairwise([0, *blocks])), default=0),
        forward_only=forward_only,
        plain=plain,
        recomputing=graph.live_tensors(),
        logits=graph.chunked_logits(),
    )


class _RunningGraph:
    """A graph's nodes in the order in which `runtime/segments.py` has them run."""

    def __init__(self, model: ModelProto, weights: _Weights, is_torch: bool) -> None:
        self._model = model
        read_narrow_weights(model, weights.narrow_only, weights.narrow_type)
        self._sizes, self._is_torch, graph = tensor_sizes(model), is_torch, model.graph
        constants = [each.name for each in graph.initializer]
        constants += [node.output[0] for node in graph.node if node.op_type == "Constant"]
        self.constant_bytes = sum(self._sizes[name].line()[0] for name in constants)
        arrange(model, (node for node in graph.node if node.op_type != "Constant"))
        del graph.value_info[:], graph.initializer[:]

        self._gradients = set(gradients := list(map(gradient_of, weights.trained)))
        results, nodes = set(put_in_order(model, gradients)), list(graph.node)
        self._turn = max((number for number, node in enumerate(nodes) if results.intersection(node.output)), default=0)
        self._sent = {each.name for each in graph.output if each.name.startswith((TO_NEXT, TO_PREVIOUS))}
        ends = (each.name for each in [*graph.input, *graph.output])
        self._forward_apart = self._backward_is_whole = any(x.startswith((TO_NEXT, OUTPUT_GRADIENT)) for x in ends)
        forms = {form for name in [*weights.trained, *weights.untrained] for form in (name, half_copy(name))}
        self._weights = forms.intersection(each.name for each in graph.input)
        self._elsewhere = {*constants, *self._weights, *gradients}
        self._blocks = find_blocks(model, nodes[: self._turn + 1], self._weights)

    def weight_bytes_of_blocks(self) -> list[int]:
        """Returns what ZeRO stage 3 gathers for each block."""
        read = [{name for node in block.nodes for name in node.input} & self._weights for block in self._blocks]
        # A trained embedding is gathered into the window that its gradient takes later.
        embedding = {name for name in read[0] if gradient_of(name) in self._gradients} if read else set()
        elsewhere = {*embedding, *map(half_copy, embedding)}
        return [sum(self._sizes[name].line()[0] for name in names - elsewhere) for names in read]

    def chunked_logits(self) -> Line:
        """Counts the logits that only torch's fused loss ever has."""
        for node in (node for node in self._model.graph.node if node.op_type == "DenseCrossEntropy"):
            x, weight, rows = (self._sizes[node.input[slot]] for slot in (0, 1, 3))
            logits = weight.elements * rows.elements**2 // max(x.elements, 1)
            logits *= TIMES_WITH_A_TEACHER if node.input[5:] else 1
            return (0, logits) if rows.grows else (logits, 0)
        return 0, 0

    def forward_only(self) -> list[Line]:
        """Stands for evaluation, which takes the output layer in the last block a few classes at a time."""
        blocks = self._blocks
        if taught := dependents(self._model, [name for name in self._weights if name.startswith(PREFIX)]):
            own = [node for block in blocks for node in block.nodes if taught.isdisjoint(node.output)]
            blocks = find_blocks(self._model, own, self._weights)
        steps = [_step(node, self._is_torch) for block in blocks[:-1] for node in block.nodes]
        return highest_lines(live_bytes(steps, self._sizes, self._elsewhere, (), None)) if steps else []

    def recompute(self) -> None:
        """Has the backward pass run each block again."""
        model = self._model
        varying = data_dependent(model, [each.name for each in model.graph.input if each.name not in self._weights])
        runs = recompute(model, self._blocks, varying, keeps_last=not self._forward_apart, deterministic=True)
        replace_all(model.graph.node, itertools.chain(*(block.nodes for block in self._blocks), *runs))
        self._backward_is_whole = False
        for name in (name for node in model.graph.node for name in node.output if name and name not in self._sizes):
            self._sizes[name] = self._sizes[name.rpartition("/")[0]]

    def live_tensors(self) -> LiveTensors:
        nodes = list(self._model.graph.node)
        steps = [_step(node, self._is_torch) for node in nodes]
        # A segment's inputs live until it ends, and a forward pass that runs apart leaves the backward pass in one.
        handover = self._turn if self._backward_is_whole else None
        live = live_bytes(steps, self._sizes, self._elsewhere, self._sent, handover)
        accumulating = live.copy()
        for number, (node, step) in enumerate(zip(nodes, steps, strict=True)):
            for name in self._gradients.intersection(step.writes):
                if not step.is_view and not _adds_in_place(node, name):
                    accumulating[number] += self._sizes[name].line()
        return LiveTensors(highest_lines(live), highest_lines(accumulating), live[self._turn].tolist())


def _step(node: NodeProto, is_torch: bool) -> NodeUse:
    is_view = node.op_type in (_VIEWS_IN_TORCH if is_torch else _VIEWS)
    return NodeUse(list(reads(node)), list(filter(None, node.output[:])), is_view)


def _adds_in_place(node: NodeProto, gradient: str) -> bool:
    """Whether the node can add its result to a gradient's sum, so that the gradient never exists by itself."""
    return add_within(helper.make_node(node.op_type, node.input, node.output), gradient, "")
