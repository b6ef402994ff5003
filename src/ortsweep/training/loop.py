"""One rank's training loop. A trial of one process has one rank."""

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
from ortsweep.parallel.backend import Backend
from ortsweep.parallel.mesh import Mesh
from ortsweep.parallel.signals import stop_requests
from ortsweep.training import records
from ortsweep.training.board import Board
from ortsweep.training.evaluator import Evaluator
from ortsweep.training.learner import Learner, Step
from ortsweep.training.performance import Performance
from ortsweep.training.pieces import exchanged
from ortsweep.training.progress import Progress
from ortsweep.training.resume import Checkpointer, Position

logger = logging.getLogger(__name__)


def train_rank(backend: Backend | None, trial: Trial, threads: int) -> None:
    settings = trial.settings
    torch.set_num_threads(threads)
    mesh = Mesh(
        backend, settings.data_parallel_size, settings.horizontal_parallel_size, settings.pipeline_parallel_size
    )
    with ExitStack() as cleanup:
        run = _Run(trial, mesh, threads, cleanup)
        position, stop = run.position, False
        with stop_requests() as signals:
            while position.update < run.learner.total_updates and not position.divergence and not stop:
                position.update += 1
                step = run.update(position.update, bool(signals))
                position.divergence = _divergence(step, position.update)
                if not position.divergence:
                    run.evaluate_if_due(position.update)
                    run.save_if_due(position)
                stop = step.stop if mesh.world.size > 1 else bool(signals)
            run.save_final_state(position)
        if position.update < run.learner.total_updates and not position.divergence:
            # This also holds the other ranks back until rank 0 has finished the checkpoint.
            name = next(name for names in exchanged(mesh.world, signals) for name in names)
            raise UserError(f"{trial.name} stopped on {name} after update {position.update}. Run again to resume.")
        run.write_results(position)


def _divergence(step: Step, update: int) -> str | None:
    for what, value in [("loss", step.loss), ("gradient norm", step.grad_norm)]:
        if not math.isfinite(value) and not step.may_overflow:
            return f"the {what} was {value} at update {update}"
    return None


class _Run:
    def __init__(self, trial: Trial, mesh: Mesh, threads: int, cleanup: ExitStack) -> None:
        settings = trial.settings
        self._trial, self._settings, self._threads, self._world = trial, settings, threads, mesh.world
        self._leads = mesh.world.rank == 0
        self._batch_size = int(settings.global_batch_size or 0)
        self._program = program = Program.load(trial.artifacts_folder)
        self._performance = Performance(mesh.world.traffic)
        self.learner = Learner(trial, program, threads, self._performance, mesh, mesh.world.rank)

        self._replicas_share_evaluation = (
            1 < mesh.data.size == mesh.world.size and settings.sharding.auto_sync_gradients
        )
        self._evaluator = None
        if trial.test_folder and (self._leads or self._replicas_share_evaluation):
            self._evaluator = Evaluator(trial, trial.test_folder, program, threads, self.learner.gpu)
            if self._leads:
                self._evaluator.feed.check_whole_numbers()  # now, and not after hours of training
        self._checkpointer = Checkpointer(trial, self.learner, self._performance, program.hashes, threads)
        self.position = self._checkpointer.start()
        self._progress = Progress(trial.name, self.learner.total_updates, self._batch_size)
        self._board = None
        if settings.log_dir and not settings.is_perf_test:
            self._board = Board(trial, self.learner, self.position.update + 1, threads)
            cleanup.callback(self._board.close)

    def update(self, update: int, stop: bool) -> Step:
        start = time.perf_counter()
        self.learner.compute_gradients(update)
        seconds = time.perf_counter() - start
        if self._board:
            self._board.histograms(update)
        start = time.perf_counter()
        step = self.learner.apply_gradients(update, stop)
        seconds += time.perf_counter() - start

        self._performance.count_update(seconds)
        if self._leads:
            row = {"update": update, **step._asdict(), "seconds": round(seconds, 6)}
            records.append_row(self._trial.folder / records.METRICS, METRICS_COLUMNS, row)
            self._progress.update(update, step.loss, self._performance.updates_per_second)
            if self._board:
                self._board.step(row)
        return step

    def evaluate_if_due(self, update: int) -> None:
        period = self._settings.evaluation_period
        if not period or update % period:
            return
        with self._performance.timing("evaluation"):
            figures = self._measure()
        if self._leads:
            row = {"update": update, **figures}
            records.append_row(self._trial.folder / records.EVALUATIONS, records.EVALUATIONS_COLUMNS, row)
            self._progress.evaluation(update, figures)
            if self._board:
                self._board.scalars(figures, update)

    def _measure(self) -> dict[str, float]:
        held, world, evaluator = self.learner.held, self._world, self._evaluator
        if evaluator and self._replicas_share_evaluation:
            weights = {name: tensor.cpu().numpy() for name, tensor in held.tensors.items()}
            world.all_reduce(
                totals := torch.tensor(evaluator.totals(weights, world.rank, world.size), dtype=torch.float64)
            )
            return evaluator.figures(totals.numpy())
        weights = dict(held.whole("weights", self._program.shapes))
        figures = evaluator.measure(weights) if evaluator else {}
        world.barrier()  # so that the wait does not count as the next update's time
        return figures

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
        trial, learner = self._trial, self.learner
        ranks = exchanged(self._world, self._performance.of_rank())
        weights = learner.held.whole("weights", self._program.shapes)
        if not self._leads:
            list(weights)
            return
        if position.divergence:
            logger.warning("%s diverged: %s.", trial.name, position.divergence)
        write_with_weights(
            trial.artifacts_folder / INFERENCE_MODEL, self._program, weights, trial.folder / records.MODEL
        )
        machine = {"threads": self._threads, "optimizer_ops": learner.held.optimizer.backend}
        machine |= {"graph": learner.passes.target, "device": learner.held.device.type}
        records.write(trial.folder / records.PERFORMANCE, self._performance.summary(self._batch_size, ranks) | machine)
        losses = [row["loss"] for row in records.read_rows(trial.folder / records.METRICS)]
        last_tenth = [loss for loss in losses[-math.ceil(len(losses) / 10) :] if math.isfinite(loss)]
        outcome = {
            "status": "diverged" if position.divergence else "completed",
            "reason": position.divergence,
            "updates": position.update,
            "train_loss": statistics.fmean(last_tenth) if last_tenth and not position.divergence else None,
        }
        records.write(trial.folder / records.TRAINING, outcome)
