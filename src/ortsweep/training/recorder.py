"""All that a trial writes down as it trains: its CSV logs, lines on the terminal, and TensorBoard."""

import math
from pathlib import Path

from ortsweep.config.checks import METRICS_COLUMNS
from ortsweep.config.metrics import shown_figures
from ortsweep.config.settings import Settings
from ortsweep.store import hashes, records
from ortsweep.store.compiled import is_language_model
from ortsweep.store.paths import Inputs, TrialPaths
from ortsweep.training.learner import Learner, Outcome
from ortsweep.training.progress import Progress
from ortsweep.training.tensorboard_log import TensorBoardLog

_TRUST_RATIO_ROWS = 25


class Recorder:
    """Records the updates in the range `updates`. All ranks make each call, and only rank 0 writes."""

    def __init__(self, settings: Settings, paths: TrialPaths, inputs: Inputs, learner: Learner, updates: range) -> None:
        self._folder, self._data, self._learner = paths.folder, inputs.data, learner
        self._leads = learner.mesh.world.rank == 0
        self._shown = shown_figures(settings.figures, is_language_model(inputs.artifacts, settings.model.task))
        self._has_trust_ratios = settings.update_rule.has_trust_ratios
        self._progress = Progress(paths.name, updates.stop - 1, int(settings.global_batch_size or 0))
        self._tensorboard = None
        if settings.log_dir and not settings.is_perf_test:
            folder = Path(settings.log_dir, paths.name)
            self._tensorboard = TensorBoardLog(settings, folder, inputs.artifacts, learner, updates.start)

    def record_gradients(self, update: int) -> None:
        """Logs the gradients' histograms if they are due. Call it between the backward pass and the step."""
        if self._tensorboard:
            self._tensorboard.add_histograms(update)

    def record_update(self, update: int, step: Outcome, seconds: float) -> None:
        self._learner.performance.count_update(seconds)
        if not self._leads:
            return
        row = {"update": update, **step._asdict(), "seconds": round(seconds, 6)}
        records.append_row(self._folder / records.METRICS, {key: row[key] for key in METRICS_COLUMNS})
        self._progress.update(update, step.loss, self._learner.performance.updates_per_second)
        if self._tensorboard:
            self._tensorboard.add_update(row)
        if self._has_trust_ratios and math.isfinite(step.grad_norm):
            self._record_trust_ratios(update)

    def _record_trust_ratios(self, update: int) -> None:
        learner = self._learner
        if (update - 1) % math.ceil(learner.total_updates / _TRUST_RATIO_ROWS) == 0:
            ratios = zip(learner.program.trainable, learner.state.optimizer.trust_ratios.tolist(), strict=True)
            row = {"update": update} | {f"ratio/{name}": float(f"{ratio:.4g}") for name, ratio in ratios}
            records.append_row(self._folder / records.TRUST_RATIOS, row)

    def record_evaluation(self, update: int, figures: dict[str, float]) -> None:
        if not self._leads:
            return
        row = {"update": update, **figures, "data_id": hashes.watched_data_id(self._data)}
        records.append_row(self._folder / records.EVALUATIONS, row)
        shown = {name: value for name, value in figures.items() if name in self._shown}
        self._progress.evaluation(update, shown)
        if self._tensorboard:
            self._tensorboard.add_scalars(shown, update)

    def flush(self) -> None:
        if self._tensorboard:
            self._tensorboard.flush()

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()
