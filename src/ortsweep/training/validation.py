"""Evaluation during training, and what it decides: when to stop early, and which weights were best."""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.config import metrics
from ortsweep.config.settings import Settings
from ortsweep.data.loader.feed import Feed
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.evaluation.evaluator import Evaluator, evaluates_in_layout
from ortsweep.evaluation.functions import MetricFunctions
from ortsweep.evaluation.text_metrics import TextMetrics, has_text_metrics
from ortsweep.files import data_of
from ortsweep.ir.model_file import read_weights
from ortsweep.ir.program import Program
from ortsweep.parallel.exchange import all_gather_json
from ortsweep.store import hashes, records
from ortsweep.store.paths import Inputs, TrialPaths
from ortsweep.training.learner import Learner
from ortsweep.training.mesh_evaluator import MeshEvaluator


def check_evaluation_data(inputs: Inputs, program: Program) -> None:
    """Raises UserError if a held-out label or token is out of the model's range, or a metric cannot be taken."""
    for folder in filter(None, (inputs.data.validation, inputs.data.test)):
        (feed := Feed(Shards(folder), program.inputs)).check_whole_numbers()
        if has_text_metrics(inputs):
            TextMetrics(inputs)
        elif inputs.metrics:
            MetricFunctions(inputs, program, feed)


class Validation:
    """Evaluates a learner, and remembers its best weights and its patience. All ranks make each call."""

    def __init__(
        self, settings: Settings, paths: TrialPaths, inputs: Inputs, learner: Learner, is_needed: bool
    ) -> None:
        self._paths, self._data, self._learner, self._world = paths, inputs.data, learner, learner.mesh.world
        self._metric, self._early_stopping = settings.watched_metric, settings.early_stopping
        self._exports_best, self._steers = settings.export_best_weights, settings.is_steered_by_validation
        self._figures, self._metric_ids = settings.figures, hashes.metric_ids(inputs)
        self._evaluator: Evaluator | None = None
        if inputs.data.watched and is_needed:
            of_any = inputs, inputs.data.watched, int(settings.batch_size or 0), learner.program, learner.machine
            if evaluates_in_layout(inputs, learner.program):
                replicas_differ = not settings.sharding.auto_sync_gradients
                self._evaluator = MeshEvaluator(*of_any, learner.mesh, learner.state, replicas_differ)
                self._evaluator.score_with_initial_weights(lambda: learner.state.tensors)
            elif self._world.rank == 0:
                self._evaluator = Evaluator(*of_any)
        self.best_update: int | None = None
        self.best_figures: dict[str, float] = {}
        self._best = self._best_by_a_margin = math.inf
        self._evaluations_without_gain = 0

    def measure(self) -> dict[str, float]:
        """Evaluates the weights, or their average, on the watched data. Rank 0 gets the figures.

        They come with the ids of the code that measured them.
        """
        state, world, evaluator = self._learner.state, self._world, self._evaluator
        self._learner.make_room()
        with state.averaged():
            if isinstance(evaluator, MeshEvaluator):
                figures = evaluator.measure(state.tensors)
            else:
                weights = dict(state.whole("weights", self._learner.program.shapes))
                figures = evaluator.measure(weights) if evaluator else {}
                world.barrier()  # so that the wait does not count as the next update's time
        is_validation = self._data.validation is not None
        figures = {metrics.on_validation_data(key) if is_validation else key: value for key, value in figures.items()}
        return figures | self._metric_ids

    def recall(self) -> None:
        """After a resume, restores the best score and the patience from `evaluations.csv`."""
        if self._steers:
            rows = records.read_rows(self._paths.folder / records.EVALUATIONS) if self._world.rank == 0 else None
            for row in all_gather_json(self._world, rows)[0]:
                self._count(row)

    def note(self, row: Mapping[str, float]) -> None:
        """Counts an evaluation, and saves the model if it is the best so far and `export_best_weights` is set."""
        if self._steers:
            self._count(all_gather_json(self._world, row)[0])
        if self._exports_best and self.best_update == row["update"]:
            self._learner.write_model(self._model_at(self.best_update))

    def _count(self, row: Mapping[str, float]) -> None:
        metric = self._metric
        badness = metric.badness(row.get(metric.name, math.nan))
        if badness < self._best:
            self._best, self.best_update = badness, int(row["update"])
            current = hashes.without_outdated_figures(row, self._metric_ids)
            self.best_figures = {name: value for name, value in current.items() if name in self._figures}
            self.best_figures |= self._metric_ids
        self._evaluations_without_gain += 1
        if badness < self._best_by_a_margin - self._early_stopping.min_delta:
            self._best_by_a_margin, self._evaluations_without_gain = badness, 0

    def best_beats(self, figures: Mapping[str, float]) -> bool:
        """Whether an earlier evaluation was at least as good as these figures."""
        metric = self._metric
        return not metric.badness(figures.get(metric.name, math.nan)) < self._best

    @property
    def is_out_of_patience(self) -> bool:
        return 0 < self._early_stopping.patience <= self._evaluations_without_gain

    def _model_at(self, update: int | None) -> Path:
        return self._paths.folder / records.BEST_WEIGHTS / f"{update}.onnx"

    @property
    def best_model(self) -> Path | None:
        exports = self._exports_best and self.best_update
        return self._model_at(self.best_update) if exports else None

    def has_lost_best_model(self) -> bool:
        """Whether the file with the best weights so far is missing or cut short. Only rank 0 looks."""
        if self._world.rank or not self.best_model:
            return False
        program = self._learner.program
        with suppress(UserError):
            stored = read_weights(self.best_model, program)
            return not stored.keys() >= (program.trainable if program.adapters else program.shapes).keys()
        return True

    def forget_models(self) -> None:
        """Removes saved models. It spares the one that is best now, and those that were best at a checkpoint."""
        if not self._exports_best or self._world.rank:
            return
        resumable_updates = [each.update for each in Checkpoint.all_in(*self._paths.checkpoint_folders)]
        saved = [int(path.stem) for path in self._model_at(0).parent.glob("[0-9]*.onnx")]
        as_of = {max((each for each in saved if each <= limit), default=None) for limit in resumable_updates}
        for update in set(saved) - as_of - {self.best_update}:
            self._model_at(update).unlink()
            data_of(self._model_at(update)).unlink(missing_ok=True)
