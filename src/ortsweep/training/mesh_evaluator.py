"""Evaluation by all ranks of a layout, each with the weights that it has."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ortsweep.data.loader.regrouping import MicroBatch
from ortsweep.evaluation.evaluator import Evaluator, load_graph
from ortsweep.evaluation.functions import OfAllRows, Rows
from ortsweep.ir.program import Program
from ortsweep.parallel.exchange import all_gather_json, as_the_first, gather_arrays
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.device import Machine
from ortsweep.runtime.protocol import Inference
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
        self._rounding = held.resting.narrow_type if program.frozen else None
        super().__init__(inputs, folder, batch_size, program, machine)
        self._mesh, self._held, self._replicas = mesh, held, 1 if replicas_differ else mesh.data.size

    def _what_is_opened(self) -> object:
        return super()._what_is_opened(), self._held.resting.forms, self._held.resting.narrow_type

    def _open(self) -> Inference:
        model = load_graph(self._artifacts, self._program, self._machine, self._mesh.stage, self._keeps_scores)
        return StageInference(model, self._held, self._mesh, self._machine)

    def _as_the_first(self) -> tuple[bool, Callable[[Any], Any]]:
        return as_the_first(self._mesh.world)

    def _own(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        replica, replicas = self._mesh.replica, self._replicas
        if self._held.shards_weights:
            # A replica without samples left still has weights that others need.
            batches = batches + [batches[-1]._replace(share=0.0)] * (-len(batches) % replicas)
        return batches[replica::replicas] if replica < replicas else []

    def _summed(self, own: np.ndarray) -> np.ndarray:
        self._mesh.world.all_reduce(torch.from_numpy(own))
        return own

    def _of_functions(self, functions: OfAllRows, rows: list[Rows]) -> dict[str, float]:
        """Only rank 0 gets all rows, and calls the functions."""
        world = self._mesh.world
        columns = [gather_arrays(world, [each[column] for each in rows]) for column in range(len(Rows._fields))]
        figures = functions.figures(list(map(Rows, *columns))) if world.rank == 0 else None
        return dict(all_gather_json(world, figures)[0])
