"""Evaluation by all ranks of a layout, each with the weights that it has."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ortsweep.evaluation.evaluator import Evaluator, load_graph
from ortsweep.ir.program import Program
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.device import Machine
from ortsweep.store.paths import Inputs
from ortsweep.training.stage_inference import HeldWeights, StageInference


class MeshEvaluator(Evaluator):
    """Measures the weights that the ranks hold: give it `held.tensors`. All ranks make each call, and get the result.

    The replicas share the samples. If their weights differ, the first evaluates alone.
    """

    def __init__(
        self,
        inputs: Inputs,
        folder: Path,
        batch_size: int,
        program: Program,
        machine: Machine,
        mesh: Mesh,
        held: HeldWeights,
        replicas_differ: bool = False,
    ) -> None:
        inference = StageInference(load_graph(inputs.artifacts, program, machine, mesh.stage), held, mesh, machine)
        super().__init__(inputs, folder, batch_size, program, machine, inference)
        self._mesh, self._replicas = mesh, 1 if replicas_differ else mesh.data.size
        self._runs_in_step = held.shards_weights

    def totals(self, weights: Mapping[str, Any]) -> np.ndarray:
        batches, replica = self._batches(), self._mesh.replica
        if self._runs_in_step:  # a replica without samples left still has weights that the others need
            batches += [(batches[0][0], 0.0)] * (-len(batches) % self._replicas)
        totals = self._sum_over(batches[replica :: self._replicas] if replica < self._replicas else [], weights)
        self._mesh.world.all_reduce(torch.from_numpy(totals))
        return totals
