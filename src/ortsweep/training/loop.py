"""The training rule."""

import logging
import math
import statistics
import time
from contextlib import ExitStack

import torch

from ortsweep.config.checks import METRICS_COLUMNS
from ortsweep.config.trial import Trial
from ortsweep.errors import UserError
from ortsweep.graph.model_file import write_with_weights
from ortsweep.graph.program import INFERENCE_MODEL, Program
from ortsweep.training import records
from ortsweep.training.evaluator import Evaluator
from ortsweep.training.learner import Learner
from ortsweep.training.performance import Performance
from ortsweep.training.progress import Progress
from ortsweep.training.resume import Checkpointer, Position
from ortsweep.training.signals import stop_requests

logger = logging.getLogger(__name__)


def train(trial: Trial, threads: int = 1) -> None:
    torch.set_num_threads(threads)
    with ExitStack() as cleanup:
        run = _Run(trial, threads, cleanup)
        position = run.position
        with stop_requests() as signals:
            while position.update < run.learner.total_updates and not position.divergence and not signals:
                position.update += 1
                position.divergence = run.update(position.update)
                if not position.divergence:
                    run.evaluate_if_due(position.update)
                    run.save_if_due(position)
            run.save_final_state(position)
        if position.update < run.learner.total_updates and not position.divergence:
            raise UserError(
                f"{trial.name} stopped on {signals[0]} after update {position.update}. Run again to resume."
            )
        run.write_results(position)


class _Run:
    def __init__(self, trial: Trial, threads: int, cleanup: ExitStack) -> None:
        self._trial, self._settings, self._threads = trial, trial.settings, threads
        self._batch_size = int(trial.settings.global_batch_size or 0)
        program = Program.load(trial.artifacts_folder)
        self._performance = Performance()
        self.learner = Learner(trial, program, threads, self._performance)
        self._evaluator = Evaluator(trial, program, threads) if trial.test_folder else None
        if self._evaluator:
            self._evaluator.feed.check_whole_numbers()  # now, and not after hours of training
        self._checkpointer = Checkpointer(trial, self.learner, self._performance, program.hashes, threads)
        self.position = self._checkpointer.start()
        self._progress = Progress(trial.name, self.learner.total_updates, self._batch_size)
        self._board = None
        if trial.settings.log_dir and not trial.settings.is_perf_test:
            from ortsweep.training.board import Board  # TensorBoard takes a while to import

            self._board = Board(trial, self.learner, self.position.update + 1, threads)
            cleanup.callback(self._board.close)

    def update(self, update: int) -> str | None:
        """Returns why the trial diverged, if it did."""
        start = time.perf_counter()
        loss = self.learner.compute_gradients(update)
        seconds = time.perf_counter() - start
        if self._board:
            self._board.histograms(update)
        start = time.perf_counter()
        step = self.learner.apply_gradients(update)
        seconds += time.perf_counter() - start

        row = {"update": update, "loss": loss, **step._asdict(), "seconds": round(seconds, 6)}
        records.append_row(self._trial.folder / records.METRICS, METRICS_COLUMNS, row)
        self._performance.count_update(seconds)
        self._progress.update(update, loss, self._performance.updates_per_second)
        if self._board:
            self._board.step(row)
        for what, value in [("loss", loss), ("gradient norm", step.grad_norm)]:
            if not math.isfinite(value) and not step.may_overflow:
                return f"the {what} was {value} at update {update}"
        return None

    def evaluate_if_due(self, update: int) -> None:
        period = self._settings.evaluation_period
        if not self._evaluator or not period or update % period:
            return
        with self._performance.timing("evaluation"):
            figures = self._evaluator.measure(self.learner.arrays())
        row = {"update": update, **figures}
        records.append_row(self._trial.folder / records.EVALUATIONS, records.EVALUATIONS_COLUMNS, row)
        self._progress.evaluation(update, figures)
        if self._board:
            self._board.scalars(figures, update)

    def save_if_due(self, position: Position) -> None:
        settings, parent = self._settings, self._trial.periodic_folder
        period = 0 if settings.is_perf_test else settings.checkpoint_period
        if parent and period and position.update % period == 0:
            if self._board:
                self._board.flush()
            with self._performance.timing("checkpoints"):
                self._checkpointer.save(position, parent, settings.max_num_checkpoints)

    def save_final_state(self, position: Position) -> None:
        if not self._settings.is_perf_test:
            with self._performance.timing("checkpoints"):
                self._checkpointer.save(position, self._trial.state_folder, keep_last=1)

    def write_results(self, position: Position) -> None:
        trial = self._trial
        if position.divergence:
            logger.warning("%s diverged: %s.", trial.name, position.divergence)
        write_with_weights(
            trial.artifacts_folder / INFERENCE_MODEL, self.learner.arrays(), trial.folder / records.MODEL
        )
        records.write(
            trial.folder / records.PERFORMANCE,
            self._performance.summary(self._batch_size)
            | {"threads": self._threads, "optimizer_ops": self.learner.optimizer.backend},
        )
        losses = [row["loss"] for row in records.read_rows(trial.folder / records.METRICS)]
        last_tenth = [loss for loss in losses[-math.ceil(len(losses) / 10) :] if math.isfinite(loss)]
        outcome = {
            "status": "diverged" if position.divergence else "completed",
            "reason": position.divergence,
            "updates": position.update,
            "train_loss": statistics.fmean(last_tenth) if last_tenth and not position.divergence else None,
        }
        records.write(trial.folder / records.TRAINING, outcome)
