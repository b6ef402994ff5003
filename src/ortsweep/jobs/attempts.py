"""Lets one process at a time train a trial: the one that creates the record of the next attempt."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from ortsweep.errors import OutOfMemory, Removed, Stopped, first_line, message_for
from ortsweep.files import write_record
from ortsweep.logs import also_logging_to, terminal
from ortsweep.slurm import commands
from ortsweep.store.attempts import FORMAT_VERSION, OUT_OF_MEMORY, Attempt, attempts_of
from ortsweep.store.paths import TrialPaths
from ortsweep.store.running import is_alive

logger = logging.getLogger(__name__)

_OUTCOMES: dict[type, str] = dict.fromkeys((Stopped, Removed, KeyboardInterrupt), "stopped") | {
    OutOfMemory: OUT_OF_MEMORY
}
_SECONDS_BETWEEN_LOOKS = 2


def is_running(attempt: Attempt) -> bool:
    """Whether its process or SLURM job still lives.

    A process on another machine, outside SLURM, cannot be asked. Snakemake's own lock covers that case.
    """
    if attempt.outcome:
        return False
    if attempt.slurm_job:
        return commands.is_running(attempt.slurm_job)
    return is_alive(attempt.host, attempt.process)


@contextmanager
def next_attempt(paths: TrialPaths, job: commands.SlurmJob | None = None) -> Iterator[None]:
    """Claims the trial, logs the attempt and records its outcome.

    It first waits while another attempt runs, as one that a lost Snakemake left behind may.
    """
    attempt = _claim(paths, job)
    with also_logging_to(attempt.file(paths, ".log")) as log:
        logger.info("Attempt %d, on %s%s.", attempt.number, attempt.host, f" as SLURM job {job.id}" if job else "")
        try:
            yield
            attempt.outcome = "finished"
        except BaseException as error:
            attempt.outcome = _OUTCOMES.get(type(error), "failed")
            message = "it was interrupted" if isinstance(error, KeyboardInterrupt) else message_for(error)
            attempt.reason = message or _in_one_line(error)
            details = None if message else (type(error), error, error.__traceback__)
            log.handle(logging.LogRecord(__name__, logging.ERROR, "", 0, "%s", (attempt.reason,), details))
            raise
        finally:
            with suppress(OSError):  # a full disk must not hide the error that it caused
                write_record(attempt.file(paths), FORMAT_VERSION, asdict(attempt))


def excuse(attempt: Attempt, paths: TrialPaths, reason: str) -> None:
    """Records that an attempt has ended through no fault of its trial, so that it counts as no failure."""
    attempt.outcome, attempt.reason = "stopped", reason
    write_record(attempt.file(paths), FORMAT_VERSION, asdict(attempt))


def _in_one_line(error: BaseException) -> str:
    heading, has_traceback, rest = str(error).partition("\nTraceback")
    return f"{heading} {rest.splitlines()[-1]}" if has_traceback else first_line(error)


def _claim(paths: TrialPaths, job: commands.SlurmJob | None) -> Attempt:
    paths.attempts.mkdir(parents=True, exist_ok=True)
    awaited = None
    while True:
        last = next(reversed(attempts_of(paths)), None)
        # A requeued job has the id of its earlier attempt.
        if last and job and last.slurm_job == job.id and not last.outcome:
            excuse(last, paths, "its job was put back in the queue")
        if last and is_running(last):
            if awaited != last.number:
                owner = f"SLURM job {last.slurm_job}" if last.slurm_job else f"process {last.process[0]}"
                terminal.info("%s: waiting for %s, which is training it.", paths.name, owner)
            awaited = last.number
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            continue
        attempt = Attempt(last.number + 1 if last else 1)
        if job:
            attempt.slurm_job, attempt.slurm_log, attempt.memory_mb = job.id, job.log, job.memory_mb
        # Exclusive creation works on cluster file systems, where locks may hold only within a node.
        with suppress(FileExistsError), attempt.file(paths).open("x") as stream:
            json.dump({"format_version": FORMAT_VERSION, **asdict(attempt)}, stream)
            return attempt
