"""A SLURM job that several trials share. It leaves what their own jobs would, so Snakemake then needs none of those.

Snakemake's groups would not do: when one member fails, Snakemake deletes the results of all.
"""

import logging
import os
import signal
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ortsweep.errors import OutOfMemory, Stopped
from ortsweep.jobs.forks.forking import FOR_TRAINING, fork, preload
from ortsweep.jobs.train import train
from ortsweep.jobs.train_on_slurm import newest_update
from ortsweep.logs import job as logging_to
from ortsweep.parallel.launcher.failures import RankError
from ortsweep.parallel.launcher.signals import stop_requests
from ortsweep.slurm.batch import go_on_later
from ortsweep.slurm.commands import SlurmJob
from ortsweep.slurm.sharing import SharedJob, is_due
from ortsweep.slurm.site import Site
from ortsweep.slurm.step import launch_step
from ortsweep.store import products
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02


def train_together(plan: Plan, shared: SharedJob, site: Site) -> None:
    """Trains the trials that are still due. One that fails is no failure of this job: it gets a job of its own."""
    job, trials = SlurmJob.current(), [plan.trials[name] for name in shared.trials]

    def progress() -> list[tuple[bool, int]]:
        return [(is_due(trial, shared.stop), newest_update(trial)) for trial in trials]

    before, folder = progress(), SharedJob.file(plan.output_dir, shared.id).parent
    with stop_requests() as own_signals:
        try:
            signals = launch_step(
                _in_turns,
                *(trials, shared, job),
                ranks=1,
                backend="gloo",
                timeout=60,
                job=job,
                site=site,
                shared_folder=folder,
            )
        except (OutOfMemory, RankError) as error:
            logger.warning("%s The remaining trials get jobs of their own.", error)
            signals = []
        signals = [*signals, *own_signals]
        if signals and any(is_due(trial, shared.stop) for trial in trials):
            if progress() != before:
                go_on_later(job.id)
            raise Stopped(f"The job stopped on {signals[0]}. Run again to resume its trials.")


def _in_turns(_: "Backend", trials: list[Trial], shared: SharedJob, job: SlurmJob, __: int) -> list[str]:
    """Runs each trial in a fork, until all have ended or a signal has come. Returns the signals' names."""
    import torch

    torch.set_num_threads(1)
    preload(FOR_TRAINING)
    waiting, running, passed_on = [each for each in reversed(trials) if is_due(each, shared.stop)], set[int](), 0
    threads = max(1, job.cpus_per_task // shared.at_once)
    with stop_requests() as signals:
        while running or (waiting and not signals):
            if waiting and not signals and len(running) < shared.at_once:
                running.add(fork(partial(_train_and_evaluate, waiting.pop(), threads, shared.stop, job)))
                continue
            for name in signals[passed_on:]:
                passed_on += 1
                for pid in running:
                    os.kill(pid, signal.Signals[name])
            time.sleep(_POLL_SECONDS)
            running = {pid for pid in running if not os.waitpid(pid, os.WNOHANG)[0]}
        return list(signals)


def _train_and_evaluate(trial: Trial, threads: int, stop: float | None, job: SlurmJob) -> None:
    import torch

    from ortsweep.jobs.evaluate import evaluate

    torch.set_num_threads(threads)
    if products.training(trial, stop).fault():
        with logging_to(_new_log(trial, "train", stop)):
            train(trial, threads, stop, job=job)
    if not stop:
        with logging_to(_new_log(trial, "evaluate")):
            evaluate(trial, threads)


def _new_log(trial: Trial, rule: str, stop: float | None = None) -> Path:
    """The file to which the trial's own job would log."""
    log = Path(trial.settings.output_dir, "logs", rule, f"{trial.name}.{stop}.log" if stop else f"{trial.name}.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    log.unlink(missing_ok=True)
    return log
