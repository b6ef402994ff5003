"""The training loop: load, step, evaluate, save. Every rank of every layout runs it."""

import logging
import math
import time
from contextlib import closing, nullcontext
from pathlib import Path

from ortsweep.config.settings import Settings
from ortsweep.errors import Impossible, Removed, Stopped
from ortsweep.ir.program import Program
from ortsweep.parallel.exchange import all_gather_json
from ortsweep.parallel.launcher.signals import stop_requests
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.turns import alone_on_the_device, give_way
from ortsweep.store import hashes
from ortsweep.store.paths import Inputs, TrialPaths
from ortsweep.store.programs import load_program
from ortsweep.training.checkpointer import Checkpointer
from ortsweep.training.learner import Learner, Outcome
from ortsweep.training.length import last_update
from ortsweep.training.pacing import Pacing
from ortsweep.training.rank_state import NeedsFloat32
from ortsweep.training.recorder import Recorder
from ortsweep.training.validation import Validation, check_evaluation_data

logger = logging.getLogger(__name__)

# A crash, or a job that is killed before it has saved, loses only the work since the last checkpoint.
SECONDS_BETWEEN_SAVES = 600
_MOST_SHARE_FOR_SAVING = 0.02
_REMOVAL, _SECONDS_BETWEEN_LOOKS = "removal", 1.0


class Trainer:
    """One rank of a trial, loaded from its newest checkpoint. With `stop`, it trains that share of its schedule."""

    def __init__(
        self,
        settings: Settings,
        paths: TrialPaths,
        inputs: Inputs,
        mesh: Mesh,
        threads: int,
        local_rank: int,
        stop: float | None = None,
    ) -> None:
        self.settings, self.paths, self.inputs, self.world = settings, paths, inputs, mesh.world
        program = load_program(inputs.artifacts)
        if program.obstacle:
            raise Impossible(program.obstacle)
        try:
            self._load(program, mesh, threads, local_rank, stop)
        except NeedsFloat32 as inherited:
            self._load(program.widening(inherited.args[0]), mesh, threads, local_rank, stop)

    def _load(self, program: Program, mesh: Mesh, threads: int, local_rank: int, stop: float | None) -> None:
        settings, paths, inputs = self.settings, self.paths, self.inputs
        self.learner = learner = Learner(settings, inputs, program, threads, mesh, local_rank)
        if self.world.rank == 0:
            check_evaluation_data(inputs, program)  # now, and not after hours of training
        is_short = settings.is_perf_test and not inputs.starting_checkpoint
        learner.score_with_initial_weights(inputs, settings.perf_test_updates if is_short else learner.total_updates)
        self.validation = Validation(settings, paths, inputs, learner, bool(stop or settings.evaluation_period))
        self.checkpointer = Checkpointer(settings, paths, hashes.of_weights(inputs), learner)

        self.position = self.checkpointer.load(inputs.starting_checkpoint)
        self.validation.recall()
        self.last_update = last_update(settings, learner.total_updates, stop, self.checkpointer.first_update)
        self._next_save, self._next_look = time.monotonic() + SECONDS_BETWEEN_SAVES, 0.0

    def train(self) -> None:
        """Trains until the end, divergence or the end of patience. A signal saves the state, and raises Stopped."""
        position, signal_name = self.position, None
        updates = range(position.update + 1, self.last_update + 1)
        recorder = Recorder(self.settings, self.paths, self.inputs, self.learner, updates)
        pacing = Pacing(self.learner.machine.threads, takes_more=self.learner.runner.target == "native")
        with closing(recorder), closing(pacing), stop_requests() as signals:
            while not self._has_ended and not signal_name:
                position.update += 1
                is_overdue = time.monotonic() >= self._next_save and not self.settings.is_perf_test
                requests = [*signals, *[_REMOVAL] * self._is_removed()]
                step = self._step(position.update, recorder, pacing, is_asked_to_stop=bool(requests) or is_overdue)
                position.divergence = _divergence(step, position.update)
                if not position.divergence:
                    self._evaluate_if_due(position.update, recorder)
                    self._save_if_due(position.update, recorder)
                # The ranks' clocks and signals differ, so they halt when any has asked, and then find out why.
                requests = [*signals, *requests]
                if not self._has_ended and (step.stop if self.world.size > 1 else requests or is_overdue):
                    signal_name = next((x for names in all_gather_json(self.world, requests) for x in names), None)
                    if not signal_name:
                        self._save(recorder, self.paths.checkpoints, 1)
            pacing.close()
            if not self.settings.is_perf_test:
                self.checkpointer.save(position, self.paths.checkpoints, keep_last=1)
        if not self._has_ended:
            self.world.barrier()  # until rank 0 has finished the checkpoint
            if signal_name == _REMOVAL:
                raise Removed(f"{self.paths.name} was removed from the sweep after update {position.update}.")
            raise Stopped(
                f"{self.paths.name} stopped on {signal_name} after update {position.update}. Run again to resume."
            )
        if position.divergence and self.world.rank == 0:
            logger.warning("%s diverged: %s.", self.paths.name, position.divergence)

    def _step(self, update: int, recorder: Recorder, pacing: Pacing, is_asked_to_stop: bool) -> Outcome:
        learner = self.learner
        give_way()
        start = time.perf_counter()
        with alone_on_the_device() if learner.runner.uses_torchs_generator else nullcontext():
            learner.compute_gradients(update)
            seconds = time.perf_counter() - start
            recorder.record_gradients(update)
            start = time.perf_counter()
            step = learner.apply_gradients(update, is_asked_to_stop)
        recorder.record_update(update, step, seconds := seconds + time.perf_counter() - start)
        pacing.count(seconds, self.last_update - update)
        return step

    def _is_removed(self) -> bool:
        """Looks for the mark only now and then, since the file system may be a cluster's."""
        if self.world.rank or time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        return self.paths.removal_mark.exists()

    def _evaluate_if_due(self, update: int, recorder: Recorder) -> None:
        period = self.settings.evaluation_period
        may_be_best = self.settings.export_best_weights and update == self.learner.total_updates
        if period and (update % period == 0 or may_be_best):
            with self.learner.performance.timing("evaluation"):
                figures = self.validation.measure()
                self.validation.note({"update": update, **figures})
            recorder.record_evaluation(update, figures)
            self.validation.forget_models()

    def _save_if_due(self, update: int, recorder: Recorder) -> None:
        settings, parent = self.settings, self.paths.periodic_checkpoints
        period = 0 if settings.is_perf_test else settings.checkpoint_period
        if parent and period and update % period == 0:
            self._save(recorder, parent, settings.max_num_checkpoints)

    def _save(self, recorder: Recorder, parent: Path, keep_last: int) -> None:
        start = time.monotonic()
        recorder.flush()
        self.checkpointer.save(self.position, parent, keep_last)
        self._next_save = start + max(SECONDS_BETWEEN_SAVES, (time.monotonic() - start) / _MOST_SHARE_FOR_SAVING)

    @property
    def _has_ended(self) -> bool:
        position = self.position
        return position.update >= self.last_update or bool(position.divergence) or self.validation.is_out_of_patience


def _divergence(step: Outcome, update: int) -> str | None:
    for what, value in [("loss", step.loss if step.has_labels else 0), ("gradient norm", step.grad_norm)]:
        if not math.isfinite(value) and not step.may_overflow:
            return f"the {what} was {value} at update {update}"
    return None
