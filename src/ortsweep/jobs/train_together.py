"""A SLURM job that several trials share. It leaves what their own jobs would, so Snakemake then needs none of those.

Snakemake's groups would not do: when one member fails, Snakemake deletes the results of all.
"""

import logging
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from ortsweep.errors import OutOfMemory, Removed, Stopped
from ortsweep.jobs.going_on import Round, following_round
from ortsweep.jobs.train import train
from ortsweep.jobs.train_on_slurm import newest_update
from ortsweep.jobs.workers import imports
from ortsweep.jobs.workers.job import TRIAL, Job
from ortsweep.jobs.workers.pool import Pool
from ortsweep.logs import terminal
from ortsweep.memory.capacity import Capacity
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

_POLL_SECONDS = 0.05


def train_together(plan: Plan, shared: SharedJob, site: Site) -> None:
    """Trains the trials that are still due. One that fails is no failure of this job: it gets a job of its own."""
    job, folder = SlurmJob.current(), SharedJob.file(plan.output_dir, shared.id).parent
    with stop_requests() as own_signals:
        try:
            signals, has_progressed, has_work_left = launch_step(
                _in_workers,
                *(plan.file, shared, job, site),
                ranks=1,
                backend="gloo",
                timeout=60,
                job=job,
                site=site,
                shared_folder=folder,
            )
        except (OutOfMemory, RankError) as error:
            logger.warning("%s The remaining trials get jobs of their own.", error)
            signals, has_progressed, has_work_left = [], False, True
        if (signals := [*signals, *own_signals]) and has_work_left:
            if has_progressed:
                go_on_later(job.id)
            raise Stopped(f"The job stopped on {signals[0]}. Run again to resume its trials.")


def train_in_turn(trial: Trial, threads: int, stop: float | None, job: SlurmJob) -> None:
    """What a worker of that job calls."""
    try:
        train(trial, threads, stop, job=job)
    except Removed as removal:  # which is no failure, after which the worker would have to end
        terminal.info("%s", removal)


def _in_workers(
    _: "Backend", plan_file: Path, shared: SharedJob, job: SlurmJob, site: Site, __: int
) -> tuple[list[str], bool, bool]:
    """Returns the names of the signals that have ended it, whether any trial got further, and whether one is due."""
    plan, has_progressed = Plan.load(plan_file), False
    due: Round | None = Round(plan, [plan.trials[name] for name in shared.trials], shared.stop)
    with stop_requests() as signals:
        limits = Capacity.of_this_machine(), job.cpus_per_task, lambda: bool(signals)
        with closing(Pool(*limits, imports.FOR_TRIALS, most_lanes=shared.at_once)) as pool:
            while due:
                before = _progress(due)
                _run_round(pool, due, shared.at_once, job, signals)
                has_progressed |= (after := _progress(due)) != before
                if signals:
                    return list(signals), has_progressed, any(is_left for is_left, _ in after)
                may_go_on = shared.wish and not any(is_left for is_left, _ in after)
                due = following_round(due.plan, shared, site, job) if may_go_on else None
    return [], has_progressed, False


def _progress(due: Round) -> list[tuple[bool, int]]:
    return [(is_due(trial, due.stop), newest_update(trial)) for trial in due.trials]


def _run_round(pool: Pool, due: Round, at_once: int, job: SlurmJob, signals: list[str]) -> None:
    threads, passed_on = max(1, job.cpus_per_task // at_once), 0

    def train_and_evaluate(trial: Trial) -> None:
        if signals or not is_due(trial, due.stop):
            return
        config, arguments = str(trial.paths.config), (threads, due.stop, job)
        if products.training(trial, due.stop).fault():
            training = Job(
                "training", f"{__name__}:train_in_turn", TRIAL, config, _new_log(trial, "train", due.stop), arguments
            )
            if not pool.run(training, threads, trial):
                return
        if not due.stop and is_due(trial, None):
            log = _new_log(trial, "evaluate")
            pool.run(
                Job("evaluation", "ortsweep.jobs.evaluate:evaluate", TRIAL, config, log, (threads,)), threads, trial
            )

    with ThreadPoolExecutor(at_once) as lanes:
        turns = [lanes.submit(train_and_evaluate, trial) for trial in due.trials]
        while wait(turns, _POLL_SECONDS).not_done:
            for name in signals[passed_on:]:
                passed_on += 1
                pool.pass_on(name)
    for turn in turns:
        turn.result()


def _new_log(trial: Trial, rule: str, stop: float | None = None) -> str:
    """The file to which the trial's own job would log."""
    log = Path(trial.settings.output_dir, "logs", rule, f"{trial.name}.{stop}.log" if stop else f"{trial.name}.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    log.unlink(missing_ok=True)
    return str(log)
