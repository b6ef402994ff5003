"""Assigns a forward graph's activations to pipeline stages: by the user's cuts, or balanced by cost."""

import bisect
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.compiler.partition.markers import STAND_IN
from ortsweep.config.values import show
from ortsweep.errors import UserError, suggest
from ortsweep.ir import teacher
from ortsweep.ir.dims import elements_per_sample, fixed_sizes
from ortsweep.ir.edit import attribute, reads
from ortsweep.ir.facts import Facts, dependents
from ortsweep.ir.sizes import are_at_hand

# In multiply-adds, roughly what a core does in the time that it takes to write an element, and to send one.
_ELEMENT_COST, _MESSAGE_COST = 16, 128
_ANY_TIME = 2**62


class _Costs(NamedTuple):
    """Each array has an entry for every gap between two nodes. A stage costs its work and both its crossings."""

    work: np.ndarray  # of all nodes before the gap
    crossing: np.ndarray
    layers: np.ndarray  # how many of those nodes have weights

    def reachable(self, stages: int, time: float) -> np.ndarray:
        """The gaps at which this many stages can end, if each has weights and none takes longer than `time`."""
        ends, starts_with_weights = np.arange(len(self.work)) == 0, np.searchsorted(self.layers, self.layers)
        for _ in range(stages):
            cheapest = np.minimum.accumulate(np.append(math.inf, np.where(ends, self.crossing - self.work, math.inf)))
            ends = cheapest[starts_with_weights] + self.work + self.crossing <= time
        return ends

    def start_of_last(self, stages: int, end: int) -> int:
        """Where the last of these stages starts, in the fastest pipeline that ends at the gap `end`."""
        time = bisect.bisect_left(range(_ANY_TIME), True, key=lambda time: bool(self.reachable(stages, time)[end]))
        fits = self.work[end] - self.work + self.crossing + self.crossing[end] <= time
        return int(np.argmax(self.reachable(stages - 1, time) & fits & (self.layers < self.layers[end])))


class Activations:
    """The nodes that depend on both the weights and the data. All others are cheap to repeat wherever needed."""

    def __init__(self, model: ModelProto, facts: Facts, weights: Collection[str], data: Collection[str]) -> None:
        self.weighted = dependents(model, weights)
        flowing = self.weighted & dependents(model, data)
        self.nodes = [node for node in model.graph.node if flowing.intersection(node.output)]
        self.index_of = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self._facts = facts
        # A teacher's do not count, so no cut parts its output layer from the student's.
        own = {name for name in self.weighted - flowing if not name.startswith(teacher.PREFIX)}
        self._uses_weights = np.array([not own.isdisjoint(reads(node)) for node in self.nodes])

    def can_be_sent(self, tensor: str) -> bool:
        fact = self._facts[tensor]
        return fact.dtype == np.float32 and are_at_hand(fact.shape) and not tensor.startswith(STAND_IN)

    def _elements(self, tensor: str) -> int:
        return elements_per_sample(self._facts[tensor].shape)

    def _cost(self, node: NodeProto) -> int:
        operand = self._facts[node.input[0]].shape
        if node.op_type in ("Reshape", "Identity"):
            return 0
        if node.op_type in ("Gemm", "MatMul", "ExpertProduct"):
            depth = operand[0 if attribute(node, "transA") else -1]
        else:
            depth = math.prod(fixed_sizes(self._facts[node.input[1]].shape[1:])) if "Conv" in node.op_type else 0
        return self._elements(node.output[0]) * (_ELEMENT_COST + elements_per_sample((depth,)))

    def balanced(self, stages: int) -> list[int]:
        """Each node's stage, such that the slowest stage, with what it sends and receives, is as fast as it can be."""
        count = len(self.nodes)
        crossing = np.zeros(count + 1)  # at each gap between two nodes
        last_read = {
            name: index for index, node in enumerate(self.nodes) for name in reads(node) if name in self.index_of
        }
        for name, index in last_read.items():
            cost = _MESSAGE_COST * self._elements(name) if self.can_be_sent(name) else math.inf
            crossing[self.index_of[name] + 1 : index + 1] += cost
        work = np.cumsum([0, *map(self._cost, self.nodes)])
        layers = np.cumsum([0, *self._uses_weights])

        costs = _Costs(work, crossing, layers)
        if not costs.reachable(stages, _ANY_TIME)[count]:
            raise UserError(
                f"{show('pipeline_parallel_size', stages)}: the model cannot be cut into that many stages that each "
                f"have weights. It has {layers[-1]} nodes with weights. Use fewer stages."
            )
        assigned, end = [0] * count, count
        for stage in reversed(range(stages)):
            start = costs.start_of_last(stage + 1, end)
            assigned[start:end], end = [stage] * (end - start), start
        return assigned

    def cut_at(self, cuts: Sequence[Sequence[str]]) -> list[int]:
        """Returns each node's stage for the user's cuts: a stage computes what its cut needs and none has yet."""
        setting = show("pipeline_partition_cut_list", cuts)
        assigned = [len(cuts)] * len(self.nodes)
        for stage, names in enumerate(cuts):
            for name in names:
                if name not in self.index_of:
                    raise UserError(
                        f"{setting}: '{name}' is not an activation of the model, or lies within a fused layer or a "
                        f"split block. {suggest(name, self.index_of)}"
                    )
                assigned[self.index_of[name]] = min(assigned[self.index_of[name]], stage)
        for index in reversed(range(len(self.nodes))):
            for parent in (self.index_of[name] for name in reads(self.nodes[index]) if name in self.index_of):
                assigned[parent] = min(assigned[parent], assigned[index])
        for stage in set(range(len(cuts) + 1)) - set(np.array(assigned)[self._uses_weights]):
            raise UserError(
                f"{setting} leaves stage {stage} without weights. Give the cuts in order, and further apart."
            )
        return assigned
