"""Assigns a forward graph's activations to pipeline stages: by the user's cuts, or balanced by cost."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.compiler.partition.markers import STAND_IN
from ortsweep.config.values import show
from ortsweep.errors import UserError, suggest
from ortsweep.ir.dims import elements_per_sample, fixed_sizes, is_regular
from ortsweep.ir.edit import attribute, reads
from ortsweep.ir.facts import Facts, dependents

# In multiply-adds, roughly what a core does in the time that it takes to write an element, and to send one.
_ELEMENT_COST, _MESSAGE_COST = 16, 128


class Activations:
    """The nodes that depend on both the weights and the data. All others are cheap to repeat wherever needed."""

    def __init__(self, model: ModelProto, facts: Facts, weights: Collection[str], data: Collection[str]) -> None:
        self.weighted = dependents(model, weights)
        flowing = self.weighted & dependents(model, data)
        self.nodes = [node for node in model.graph.node if flowing.intersection(node.output)]
        self.index_of = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self._facts = facts
        self._uses_weights = np.array(
            [any(x in self.weighted and x not in flowing for x in reads(n)) for n in self.nodes]
        )

    def can_be_sent(self, tensor: str) -> bool:
        fact = self._facts[tensor]
        return fact.dtype == np.float32 and is_regular(fact.shape) and not tensor.startswith(STAND_IN)

    def _elements(self, tensor: str) -> int:
        return elements_per_sample(self._facts[tensor].shape)

    def _cost(self, node: NodeProto) -> int:
        operand = self._facts[node.input[0]].shape
        if node.op_type in ("Reshape", "Identity"):
            return 0
        if node.op_type in ("Gemm", "MatMul"):
            depth = operand[0 if attribute(node, "transA") else -1]
        else:
            depth = math.prod(fixed_sizes(self._facts[node.input[1]].shape[1:])) if "Conv" in node.op_type else 0
        return self._elements(node.output[0]) * (_ELEMENT_COST + (depth if isinstance(depth, int) else 0))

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

        slowest, starts = np.where(np.arange(count + 1) == 0, 0, math.inf), []
        for _ in range(stages):
            choices = (
                np.where(
                    layers < layers[end], np.maximum(slowest, work[end] - work + crossing + crossing[end]), math.inf
                )
                for end in range(count + 1)
            )
            best = [(int(each.argmin()), each.min()) for each in choices]
            starts.append([start for start, _ in best])
            slowest = np.array([time for _, time in best])
        if math.isinf(slowest[count]):
            raise UserError(
                f"{show('pipeline_parallel_size', stages)}: the model cannot be cut into that many stages that each "
                f"have weights. It has {layers[-1]} nodes with weights. Use fewer stages."
            )
        assigned, end = [0] * count, count
        for stage in reversed(range(stages)):
            start = starts[stage][end]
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
