"""One rank's training loop. A trial of one process has one rank."""

import logging
import math
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.checkpoint.pieces import exchanged
from ortsweep.checkpoint.resume import Checkpointer, Position
from ortsweep.config.checks import METRICS_COLUMNS
from ortsweep.errors import Impossible, Stopped
from ortsweep.files import mirror, remove
from ortsweep.ir.program import Program
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.launcher.signals import stop_requests
from ortsweep.parallel.mesh import Mesh
from ortsweep.store import hashes, records
from ortsweep.store.reuse import copy_data_description, keep
from ortsweep.sweep.trial import Trial
from ortsweep.training.board import Board
from ortsweep.training.learner import Learner, Step
from ortsweep.training.length import last_update
from ortsweep.training.performance import Performance
from ortsweep.training.progress import Progress
from ortsweep.training.provenance import write_provenance
from ortsweep.training.validation import Validation, check_evaluation_data, write_model

logger = logging.getLogger(__name__)

_TRUST_RATIO_ROWS = 25


def train_rank(backend: Backend | None, trial: Trial, threads: int, stop: float | None, local_rank: int) -> None:
    settings = trial.settings
    torch.set_num_threads(threads)
    sizes = settings.data_parallel_size, settings.horizontal_parallel_size, settings.pipeline_parallel_size
    mesh = Mesh(backend, *sizes)

    def results_of(trial: Trial) -> dict[str, Any] | None:
        with ExitStack() as cleanup:
            run = _Run(trial, mesh, threads, stop, local_rank, cleanup)
            if run.position.update > run.last_update:
                return None
            run.train()
            if stop:
                return run.figures_at_stop()
            run.write_results()
            return None

    if not stop:
        results_of(trial)
        return
    # A trial that has passed the stop goes that far again, in a folder of its own.
    is_pruned = (trial.folder / records.TRAINING).exists() and not Checkpoint.all_in(trial.state_folder)
    figures = None if exchanged(mesh.world, is_pruned)[0] else results_of(trial)
    replay = replace(trial, scratch=trial.stop_record(stop).with_suffix(".replay"))
    if figures is None:
        figures = results_of(replay)
    if mesh.world.rank == 0:
        records.write(trial.stop_record(stop), (figures or {}) | {"hashes": hashes.of_stop(trial)})
        keep(trial, trial.stop_record(stop))
        remove(replay.folder)


def _divergence(step: Step, update: int) -> str | None:
    for what, value in [("loss", step.loss), ("gradient norm", step.grad_norm)]:
        if not math.isfinite(value) and not step.may_overflow:
            return f"the {what} was {value} at update {update}"
    return None


class _Run:
    def __init__(
        self, trial: Trial, mesh: Mesh, threads: int, stop: float | None, local_rank: int, cleanup: ExitStack
    ) -> None:
        settings = trial.settings
        self._trial, self._settings, self._threads, self._world = trial, settings, threads, mesh.world
        self._leads = mesh.world.rank == 0
        self._batch_size = int(settings.global_batch_size or 0)
        program = Program.load(trial.artifacts_folder)
        if program.obstacle:
            raise Impossible(program.obstacle)
        self._performance = Performance(mesh.world.traffic)
        self._learner = learner = Learner(trial, program, threads, self._performance, mesh, local_rank)
        if self._leads:
            check_evaluation_data(trial, program)  # now, and not after hours of training
        self._validation = Validation(trial, learner, is_needed=bool(stop or settings.evaluation_period))
        self._checkpointer = Checkpointer(trial, learner, self._performance, threads)
        self.position = self._checkpointer.start()
        self._validation.recall()
        self.last_update = last_update(settings, learner.total_updates, stop, self._checkpointer.first_update)
        self._progress = Progress(trial.name, self.last_update, self._batch_size)
        self._board = None
        if settings.log_dir and not settings.is_perf_test and not trial.scratch:
            self._board = Board(trial, learner, self.position.update + 1, threads)
            cleanup.callback(self._board.close)

    @property
    def _has_ended(self) -> bool:
        position = self.position
        return position.update >= self.last_update or bool(position.divergence) or self._validation.is_out_of_patience

    def train(self) -> None:
        position, is_asked_to_stop = self.position, False
        with stop_requests() as signals:
            while not self._has_ended and not is_asked_to_stop:
                position.update += 1
                step = self._update(position.update, bool(signals))
                position.divergence = _divergence(step, position.update)
                if not position.divergence:
                    self._evaluate_if_due(position.update)
                    self._save_if_due(position)
                is_asked_to_stop = step.stop if self._world.size > 1 else bool(signals)
            if not self._settings.is_perf_test:
                self._save(self._trial.state_folder, keep_last=1)
        if not self._has_ended:
            # This also holds the other ranks back until rank 0 has finished the checkpoint.
            name = next(name for names in exchanged(self._world, signals) for name in names)
            raise Stopped(f"{self._trial.name} stopped on {name} after update {position.update}. Run again to resume.")
        if position.divergence and self._leads:
            logger.warning("%s diverged: %s.", self._trial.name, position.divergence)

    def _update(self, update: int, is_asked_to_stop: bool) -> Step:
        learner, start = self._learner, time.perf_counter()
        learner.compute_gradients(update)
        seconds = time.perf_counter() - start
        if self._board:
            self._board.histograms(update)
        start = time.perf_counter()
        step = learner.apply_gradients(update, is_asked_to_stop)
        seconds += time.perf_counter() - start

        self._performance.count_update(seconds)
        if not self._leads:
            return step
        row = {"update": update, **step._asdict(), "seconds": round(seconds, 6)}
        records.append_row(self._trial.folder / records.METRICS, {key: row[key] for key in METRICS_COLUMNS})
        self._progress.update(update, step.loss, self._performance.updates_per_second)
        if self._board:
            self._board.step(row)
        is_due = (update - 1) % math.ceil(learner.total_updates / _TRUST_RATIO_ROWS) == 0
        if is_due and self._settings.training_optimizer_name == "Lamb" and math.isfinite(step.grad_norm):
            ratios = zip(learner.program.trainable, learner.held.optimizer.trust_ratios.tolist(), strict=True)
            row = {"update": update} | {f"ratio/{name}": float(f"{ratio:.4g}") for name, ratio in ratios}
            records.append_row(self._trial.folder / records.TRUST_RATIOS, row)
        return step

    def _evaluate_if_due(self, update: int) -> None:
        period = self._settings.evaluation_period
        may_be_best = self._settings.export_best_weights and update == self._learner.total_updates
        if not period or (update % period and not may_be_best):
            return
        with self._performance.timing("evaluation"):
            figures = self._validation.measure()
            self._validation.note(row := {"update": update, **figures})
        if self._leads:
            records.append_row(
                self._trial.folder / records.EVALUATIONS, row | {"data_id": hashes.watched_data_id(self._trial)}
            )
            self._forget_best_models()
            self._progress.evaluation(update, figures)
            if self._board:
                self._board.scalars(figures, update)

    def _save_if_due(self, position: Position) -> None:
        settings, parent = self._settings, self._trial.periodic_folder
        period = 0 if settings.is_perf_test else settings.checkpoint_period
        if parent and period and position.update % period == 0:
            if self._board:
                self._board.flush()
            self._save(parent, settings.max_num_checkpoints)

    def _save(self, parent: Path, keep_last: int) -> None:
        with self._performance.timing("checkpoints"):
            self._checkpointer.save(self.position, parent, keep_last)

    def _forget_best_models(self) -> None:
        if self._settings.export_best_weights:
            checkpoints = Checkpoint.all_in(self._trial.state_folder, self._trial.periodic_folder)
            self._validation.forget_models([each.update for each in checkpoints])

    def _outcome(self) -> dict[str, Any]:
        divergence = self.position.divergence
        status, loss = ("diverged", None) if divergence else ("completed", records.training_loss(self._trial.folder))
        return {"status": status, "reason": divergence, "updates": self.position.update, "train_loss": loss}

    def figures_at_stop(self) -> dict[str, Any]:
        validation, position, model = self._validation, self.position, self._trial.folder / records.STOPPED_MODEL
        figures = validation.measure() if self._trial.watched_folder and not position.divergence else {}
        write_model(self._trial, self._learner, model)
        exported = {"exported_update": position.update, "has_ended": validation.is_out_of_patience}
        if self._leads and figures and validation.best_model and validation.best_beats(figures):
            mirror(validation.best_model, model)
            figures, exported["exported_update"] = validation.best_figures, int(validation.best_update or 0)
        return self._outcome() | figures | exported

    def write_results(self) -> None:
        trial, learner, best = self._trial, self._learner, self._validation.best_model
        ranks = exchanged(self._world, self._performance.of_rank())
        if best is None:
            write_model(trial, learner, trial.folder / records.MODEL)
        if not self._leads:
            return
        outcome = self._outcome()
        if best:
            mirror(best, trial.folder / records.MODEL)
            self._forget_best_models()
        if self.position.update < self.last_update and not self.position.divergence:
            outcome["reason"] = f"it stopped early, after update {self.position.update}"
        remove(trial.folder / records.STOPPED_MODEL)
        copy_data_description(trial)
        machine = {"threads": self._threads, "optimizer_ops": learner.held.optimizer.backend}
        machine |= {"graph": learner.passes.target, "device": learner.held.device.type}
        machine |= {"executor": learner.machine.executor}
        machine = write_provenance(trial, self._checkpointer.hashes, machine)
        records.write(trial.folder / records.PERFORMANCE, self._performance.summary(self._batch_size, ranks) | machine)
        exported = self._validation.best_update if best else self.position.update
        records.write(trial.folder / records.TRAINING, outcome | {"exported_update": exported})
