"""The training rule on one machine: starts a trial's ranks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ortsweep.errors import Impossible, OutOfGpuMemory, OutOfMemory
from ortsweep.jobs.attempts import next_attempt
from ortsweep.jobs.fitting import settings_here
from ortsweep.jobs.takeover import take_over_from_twin
from ortsweep.logs import progress
from ortsweep.parallel.launcher.failures import RankKilled
from ortsweep.parallel.launcher.local import launch
from ortsweep.runtime.local_gpus import least_busy_gpus_first
from ortsweep.runtime.out_of_memory import LESS_MEMORY, explaining_lack_of_memory
from ortsweep.slurm.commands import SlurmJob
from ortsweep.store import products, records
from ortsweep.store.compiled import check_figures
from ortsweep.store.reuse import keep_results, remove_outdated, reuse_results
from ortsweep.sweep.trial import Trial

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend

logger = logging.getLogger(__name__)


def train(
    trial: Trial,
    threads: int = 1,
    stop: float | None = None,
    *,
    job: SlurmJob | None = None,
    outlives_ranks: bool = False,
) -> None:
    """Trains a trial on this machine, unless its results can be reused.

    The ranks share `threads`, and each has at least one. With `stop`, only that share of the schedule is run. `job` is
    the SLURM job that the trial shares with others. With `outlives_ranks`, even a single rank's death is an exception.
    """
    with skipping_what_does_not_fit(trial), next_attempt(trial.paths, job), making_results(trial, stop) as must_train:
        if must_train:
            with least_busy_gpus_first(trial.settings, trial.settings.ranks):
                start_ranks(trial, threads, stop, outlives_ranks)


@contextmanager
def making_results(trial: Trial, stop: float | None) -> Iterator[bool]:
    """Gets earlier results back where they still hold, and yields whether the trial must train. Keeps the results."""
    check_figures(trial.settings, trial.inputs.artifacts)
    with products.training(trial, stop).making():
        remove_outdated(trial)
        if stands := reuse_results(trial, stop) or (take_over_from_twin(trial) and reuse_results(trial, stop)):
            progress.info("%s: nothing that it learns from has changed, so its result stands.", trial.name)
        yield not stands
        if not trial.settings.is_perf_test:
            keep_results(trial.paths, stop)


def start_ranks(trial: Trial, threads: int, stop: float | None, outlives_ranks: bool = False) -> None:
    """Runs all of the trial's ranks on this machine, and waits for them. A single one runs in this process."""
    # A speed test must outlive a rank that the system kills for its memory.
    if trial.settings.ranks == 1 and not (outlives_ranks or trial.settings.is_perf_test):
        be_rank(None, trial, threads, stop)
        return
    try:
        with _saying_things_once():
            launch(
                be_rank,
                *(trial, max(1, threads // trial.settings.ranks), stop),
                ranks=trial.settings.ranks,
                backend=trial.settings.backend,
                timeout=trial.settings.sharding.timeout,
                preload=["ortsweep.training.run"],
            )
    except RankKilled as error:
        raise OutOfMemory(f"{error} {LESS_MEMORY}") from None


def be_rank(
    backend: "Backend | None", trial: Trial, threads: int, stop: float | None, local_rank: int | None = None
) -> None:
    """Trains as one rank of the trial. Without a backend, it is the only one."""
    from ortsweep.training.run import train_rank  # a process that only starts others needs neither torch nor ONNX

    with explaining_lack_of_memory(trial.name, trial.settings.gpu_mem_limit_in_gb):
        train_rank(
            backend,
            settings_here(trial, backend),
            trial.paths,
            trial.inputs,
            threads,
            stop,
            (backend.rank if backend else 0) if local_rank is None else local_rank,
        )


@contextmanager
def skipping_what_does_not_fit(trial: Trial) -> Iterator[None]:
    """Records a speed test as skipped if it runs out of memory, since that is an answer and no failure."""
    try:
        yield
    except (OutOfMemory, OutOfGpuMemory, Impossible) as error:
        if not trial.settings.is_perf_test:
            raise
        logger.warning("%s It is skipped.", error)
        reason = str(error).removeprefix(f"{trial.name} ")
        with products.training(trial).making():
            record_without_weights(trial, "skipped", reason)


def record_without_weights(trial: Trial, status: str, reason: str) -> None:
    """Writes the training rule's outputs for a trial that did not train. Snakemake needs every one."""
    trial.paths.weights.unlink(missing_ok=True)  # it may have a second name
    trial.paths.weights.touch()
    records.write(trial.folder / records.PERFORMANCE, {})
    records.write(trial.folder / records.TRAINING, {"status": status, "reason": reason, "updates": 0})


@contextmanager
def _saying_things_once() -> Iterator[None]:
    """Most of what one rank has to say, all of them say."""
    first: dict[str, logging.LogRecord] = {}

    def is_new(record: logging.LogRecord) -> bool:
        return first.setdefault(record.getMessage(), record) is record

    handlers = list(logging.getLogger("ortsweep").handlers)
    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)
