"""Measures each stage's weights, and the live tensors of each of its graphs."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from onnx import ModelProto, NodeProto, helper

from ortsweep.compiler.compilation import Compilation
from ortsweep.compiler.footprint.live_tensors import Step, highest_lines, live_bytes
from ortsweep.compiler.footprint.tensor_sizes import Size, tensor_sizes
from ortsweep.ir.edit import reads, replace_all
from ortsweep.ir.facts import data_dependent
from ortsweep.ir.program import TO_NEXT, TO_PREVIOUS, Stage, gradient_of, half_copy
from ortsweep.ir.schedule import schedule
from ortsweep.memory.footprint import GraphFootprint, LiveTensors, StageFootprint
from ortsweep.runtime.blocks import find_blocks
from ortsweep.runtime.recomputation import recompute
from ortsweep.runtime.segments import add_within

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_VIEWS_IN_TORCH = (*_VIEWS, "Transpose", "Expand", "Slice", "Split")


def measure_stages(c: Compilation, stages: Sequence[Stage]) -> list[StageFootprint]:
    """Returns what `ortsweep.memory` needs to know of each stage."""
    slicings, ranks = c.partition.slicings if c.partition else {}, c.options.tensor_parallel_size

    def elements(name: str) -> int:
        shape = list(c.weights[name].shape)
        return math.prod(slicings[name].shape(shape, ranks) if name in slicings else shape)

    footprints = []
    for stage, compiled in zip(stages, c.stages, strict=True):
        elsewhere = {name for other in stages if other is not stage for name in other.trained}
        graphs: dict[str, GraphFootprint] = {}
        for target, graph in compiled.targets.items():
            twin = next((name for name in graphs if compiled.targets[name] == graph), None)
            graphs[target] = graphs[twin] if twin else measure_graph(graph, stage, target == "torch")
        footprints.append(
            StageFootprint(
                trained=sum(map(elements, stage.trained)),
                frozen=sum(map(elements, stage.untrained)),
                largest=max(map(elements, stage.trained), default=0),
                tied=sum(map(elements, elsewhere.intersection(stage.trained))),
                graphs=graphs,
            )
        )
    return footprints


def measure_graph(model: ModelProto, stage: Stage, is_torch: bool) -> GraphFootprint:
    """Measures one of a stage's graphs, with and without recomputation."""
    sizes = tensor_sizes(model)
    constants = [each.name for each in model.graph.initializer]
    constants += [node.output[0] for node in model.graph.node if node.op_type == "Constant"]
    graph = _RunningGraph(model, stage, sizes, constants, is_torch)
    plain = graph.live_tensors()
    graph.recompute()
    constant_bytes = sum(sizes[name].line()[0] for name in constants)
    return GraphFootprint(len(model.graph.node), constant_bytes, plain, graph.live_tensors())


class _RunningGraph:
    """A graph's nodes in the order in which `runtime/segments.py` has them run."""

    def __init__(
        self, whole: ModelProto, stage: Stage, sizes: Mapping[str, Size], constants: Collection[str], is_torch: bool
    ) -> None:
        self._model, self._sizes, self._is_torch = (model := ModelProto()), dict(sizes), is_torch
        model.graph.node.extend(node for node in whole.graph.node if node.op_type != "Constant")
        model.graph.input.extend(whole.graph.input)
        model.graph.output.extend(whole.graph.output)
        self._gradients = set(gradients := list(map(gradient_of, stage.trained)))
        outputs = [each.name for each in model.graph.output]
        sent_back = [name for name in outputs if name.startswith(TO_PREVIOUS)]
        forward = [name for name in outputs if name not in self._gradients and name not in sent_back]
        schedule(model, [*forward, *gradients, *sent_back])
        ends = (number for number, node in enumerate(model.graph.node) if not set(node.output).isdisjoint(forward))
        self._turn = max(ends, default=0)  # the last node of the forward pass
        self._sent = {*sent_back, *(name for name in forward if name.startswith(TO_NEXT))}
        self._forward_apart = self._backward_is_whole = len(self._sent) > len(sent_back)
        self._weights = {form for name in stage.trained + stage.untrained for form in (name, half_copy(name))}
        self._elsewhere = {*constants, *self._weights, *gradients}

    def recompute(self) -> None:
        """Has the backward pass run each block again."""
        model, nodes = self._model, list(self._model.graph.node)[: self._turn + 1]
        varying = data_dependent(model, [each.name for each in model.graph.input if each.name not in self._weights])
        runs = recompute(model, find_blocks(model, nodes, self._weights), varying, not self._forward_apart, True)
        replace_all(model.graph.node, itertools.chain(nodes, *runs))
        self._backward_is_whole = False
        for name in (name for node in model.graph.node for name in node.output if name and name not in self._sizes):
            self._sizes[name] = self._sizes[name.rpartition("/")[0]]

    def live_tensors(self) -> LiveTensors:
        steps = [_step(node, self._sizes, self._is_torch) for node in self._model.graph.node]
        # A segment's inputs live until it ends, and a stage that is not the last has its backward pass in one.
        handover = self._turn if self._backward_is_whole else None
        live = live_bytes(steps, self._sizes, self._elsewhere, self._sent, handover)
        accumulating = live.copy()
        for number, (node, step) in enumerate(zip(self._model.graph.node, steps, strict=True)):
            for name in self._gradients.intersection(step.writes):
                if not step.is_view and not _adds_in_place(node, name):
                    accumulating[number] += self._sizes[name].line()
        return LiveTensors(highest_lines(live), highest_lines(accumulating), live[self._turn].tolist())


def _step(node: NodeProto, sizes: Mapping[str, Size], is_torch: bool) -> Step:
    is_view = node.op_type in (_VIEWS_IN_TORCH if is_torch else _VIEWS)
    return Step(list(reads(node)), list(filter(None, node.output)), is_view)


def _adds_in_place(node: NodeProto, gradient: str) -> bool:
    """Whether the node can add its result to a gradient's sum, so that the gradient never exists by itself."""
    return add_within(helper.make_node(node.op_type, node.input, node.output), gradient, "")
