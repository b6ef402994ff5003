"""The training rule: trains here or within a SLURM job, and lets a search go on without a trial that keeps failing."""

import itertools
import logging
import os

from ortsweep.errors import Removed, Stopped, first_line, is_disk_full
from ortsweep.jobs.train import record_without_weights, train
from ortsweep.jobs.train_on_slurm import train_in_job
from ortsweep.logs import terminal
from ortsweep.slurm.site import site_of_this_job
from ortsweep.store import products, records
from ortsweep.store.attempts import attempts_of
from ortsweep.sweep.plan import TRIES_VARIABLE
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)


def train_rule(trial: Trial, threads: int, stop: float | None) -> None:
    """Trains a trial to its end, or up to `stop`."""
    tries = int(os.environ.get(TRIES_VARIABLE) or 0)
    failures = itertools.takewhile(lambda each: each.has_failed, reversed(attempts_of(trial.paths)))
    is_last_try = 0 < tries <= len(list(failures)) + 1
    try:
        if trial.paths.removal_mark.exists():
            raise Removed(f"{trial.name} was removed from the sweep.")
        if site := site_of_this_job():
            train_in_job(trial, site, stop)
        else:
            train(trial, threads, stop, outlives_ranks=is_last_try)
    except Removed as removal:
        terminal.info("%s", removal)
        _end_without_result(trial, stop, "stopped", "it was removed from the sweep")
    except Exception as error:
        # A full disk says nothing about the trial, and would fail all others too.
        if isinstance(error, Stopped) or is_disk_full(error) or not is_last_try:
            raise
        reason = attempts_of(trial.paths)[-1].reason or first_line(error)
        logger.warning("%s has failed again, so the search goes on without it: %s", trial.name, reason)
        _end_without_result(trial, stop, "failed", reason)


def _end_without_result(trial: Trial, stop: float | None, status: str, reason: str) -> None:
    """The job succeeds, since Snakemake runs nothing below a failed one. Without a receipt, the next run repeats it."""
    products.training(trial, stop).file.unlink(missing_ok=True)
    if stop:
        records.write(trial.paths.stop_record(stop), {"status": status, "reason": reason, "updates": 0})
    else:
        record_without_weights(trial, status, reason)
