"""Evaluation during training, and what it decides: when to stop early, and which weights were best."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch

from ortsweep.checkpoint.pieces import exchanged
from ortsweep.config import metrics
from ortsweep.data.loader.feed import Feed
from ortsweep.data.shards.reader import Shards
from ortsweep.evaluation.evaluator import Evaluator
from ortsweep.ir.model_file import write_with_weights
from ortsweep.ir.program import INFERENCE_MODEL, Program
from ortsweep.store import records
from ortsweep.sweep.trial import Trial
from ortsweep.training.learner import Learner


def write_model(trial: Trial, learner: Learner, path: Path) -> None:
    """All ranks bring their weights, and rank 0 writes them."""
    weights = learner.held.whole("weights", learner.program.shapes)
    if learner.mesh.world.rank:
        list(weights)
    else:
        write_with_weights(trial.artifacts_folder / INFERENCE_MODEL, learner.program, weights, path)


def check_evaluation_data(trial: Trial, program: Program) -> None:
    for folder in filter(None, (trial.validation_folder, trial.test_folder)):
        Feed(Shards(folder), program.inputs).check_whole_numbers()


class Validation:
    """All ranks make each call. What it knows comes from `evaluations.csv`, so a resume restores it."""

    def __init__(self, trial: Trial, learner: Learner, is_needed: bool) -> None:
        self._trial, self._learner, self._world = trial, learner, learner.mesh.world
        self._is_shared = 1 < learner.mesh.data.size == self._world.size and trial.settings.sharding.auto_sync_gradients
        self._evaluator = None
        if trial.watched_folder and is_needed and (self._world.rank == 0 or self._is_shared):
            self._evaluator = Evaluator(trial, trial.watched_folder, learner.program, learner.machine)
        self.best_update: int | None = None
        self.best_figures: dict[str, float] = {}
        self._best = self._best_by_a_margin = math.inf
        self._evaluations_without_gain = 0

    def measure(self) -> dict[str, float]:
        """Rank 0 gets the figures."""
        held, world, evaluator = self._learner.held, self._world, self._evaluator
        self._learner.passes.executor.release_memory()
        if evaluator and self._is_shared:
            weights = {name: tensor.cpu().numpy() for name, tensor in held.tensors.items()}
            world.all_reduce(totals := torch.from_numpy(evaluator.totals(weights, world.rank, world.size)))
            figures = evaluator.figures(totals.numpy())
        else:
            weights = dict(held.whole("weights", self._learner.program.shapes))
            figures = evaluator.measure(weights) if evaluator else {}
            world.barrier()  # so that the wait does not count as the next update's time
        is_validation = self._trial.validation_folder is not None
        return {metrics.on_validation_data(key) if is_validation else key: value for key, value in figures.items()}

    def recall(self) -> None:
        if self._trial.is_steered_by_validation:
            rows = records.read_rows(self._trial.folder / records.EVALUATIONS) if self._world.rank == 0 else None
            for row in exchanged(self._world, rows)[0]:
                self._count(row)

    def note(self, row: Mapping[str, float]) -> None:
        if self._trial.is_steered_by_validation:
            self._count(exchanged(self._world, row)[0])
        if self._trial.settings.export_best_weights and self.best_update == row["update"]:
            write_model(self._trial, self._learner, self._model_at(self.best_update))

    def _count(self, row: Mapping[str, float]) -> None:
        metric = self._trial.watched_metric
        badness = metric.badness(row.get(metric.name, math.nan))
        if badness < self._best:
            self._best, self.best_update = badness, int(row["update"])
            self.best_figures = {name: value for name, value in row.items() if name in metrics.FIGURES}
        self._evaluations_without_gain += 1
        if badness < self._best_by_a_margin - self._trial.settings.early_stopping.min_delta:
            self._best_by_a_margin, self._evaluations_without_gain = badness, 0

    def best_beats(self, figures: Mapping[str, float]) -> bool:
        metric = self._trial.watched_metric
        return not metric.badness(figures.get(metric.name, math.nan)) < self._best

    @property
    def is_out_of_patience(self) -> bool:
        return 0 < self._trial.settings.early_stopping.patience <= self._evaluations_without_gain

    def _model_at(self, update: int | None) -> Path:
        return self._trial.folder / records.BEST_WEIGHTS / f"{update}.onnx"

    @property
    def best_model(self) -> Path | None:
        exports = self._trial.settings.export_best_weights and self.best_update
        return self._model_at(self.best_update) if exports else None

    def forget_models(self, resumable_updates: list[int]) -> None:
        """Keeps the one that is best now, and for each checkpoint the one that was best then. For rank 0."""
        saved = [int(path.stem) for path in self._model_at(0).parent.glob("[0-9]*.onnx")]
        as_of = {max((each for each in saved if each <= limit), default=None) for limit in resumable_updates}
        for update in set(saved) - as_of - {self.best_update}:
            self._model_at(update).unlink()
