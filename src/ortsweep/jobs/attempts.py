"""Each try at training a trial has a record and a log. Creating the next record is what lets a process train."""

import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import psutil

from ortsweep.errors import OutOfMemory, Stopped, UserError, first_line
from ortsweep.files import read_record, write_record
from ortsweep.logs import also_logging_to, terminal
from ortsweep.slurm import commands
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
OUT_OF_MEMORY = "out of memory"
_OUTCOMES: dict[type, str] = {Stopped: "stopped", OutOfMemory: OUT_OF_MEMORY}
_SECONDS_BETWEEN_LOOKS = 2


@dataclass
class Attempt:
    number: int
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    host: str = field(default_factory=socket.gethostname)
    process: tuple[int, float] = field(default_factory=lambda: (os.getpid(), psutil.Process().create_time()))
    slurm_job: str | None = None
    slurm_log: str | None = None
    memory_mb: int | None = None
    outcome: str | None = None  # None while it runs, and if it was killed
    reason: str | None = None

    def file(self, trial: Trial, suffix: str = ".json") -> Path:
        return _folder(trial) / f"{self.number}{suffix}"

    def is_running(self) -> bool:
        """A process on another machine, outside SLURM, cannot be asked. Snakemake's own lock covers that case."""
        if self.outcome:
            return False
        if self.slurm_job:
            return commands.is_running(self.slurm_job)
        with suppress(psutil.NoSuchProcess):
            owner = psutil.Process(self.process[0])
            is_same = self.host == socket.gethostname() and abs(owner.create_time() - self.process[1]) < 2
            return is_same and owner.status() != psutil.STATUS_ZOMBIE
        return False

    def ran_out_of_memory(self) -> bool:
        """SLURM may have ended the whole job, which then could not record it."""
        with suppress(OSError):
            if self.slurm_log and self.outcome in (None, "stopped", "failed"):
                return bool(commands.OUT_OF_MEMORY_MESSAGE.search(Path(self.slurm_log).read_text(errors="replace")))
        return self.outcome == OUT_OF_MEMORY


def _folder(trial: Trial) -> Path:
    return trial.folder / "attempts"


def full_gpu_mark(trial: Trial) -> Path:
    """Exists if that is why its last evaluation failed, so that the retry asks for no more of the host's memory."""
    return trial.folder / "evaluation.gpu_was_full"


def attempts_of(trial: Trial) -> list[Attempt]:
    """Oldest first."""
    found = []
    for path in (path for path in _folder(trial).glob("*.json") if path.stem.isdigit()):
        try:
            found.append(Attempt(**read_record(path, FORMAT_VERSION)))
        except ValueError:  # it is being created, or its process was killed in that moment
            is_recent = time.time() - path.stat().st_mtime < 5 * _SECONDS_BETWEEN_LOOKS
            found.append(Attempt(int(path.stem), outcome=None if is_recent else "failed"))
    return sorted(found, key=lambda attempt: attempt.number)


@contextmanager
def next_attempt(trial: Trial, job: commands.SlurmJob | None = None) -> Iterator[None]:
    """Waits while another runs, as one that a lost Snakemake left behind may."""
    attempt = _claim(trial, job)
    with also_logging_to(attempt.file(trial, ".log")) as log:
        logger.info("Attempt %d, on %s%s.", attempt.number, attempt.host, f" as SLURM job {job.id}" if job else "")
        try:
            yield
            attempt.outcome = "finished"
        except BaseException as error:
            attempt.outcome = _OUTCOMES.get(type(error), "failed")
            is_explained = isinstance(error, UserError)
            attempt.reason = str(error) if is_explained else _in_one_line(error)
            details = None if is_explained else (type(error), error, error.__traceback__)
            log.handle(logging.LogRecord(__name__, logging.ERROR, "", 0, "%s", (attempt.reason,), details))
            raise
        finally:
            with suppress(OSError):  # a full disk must not hide the error that it caused
                write_record(attempt.file(trial), FORMAT_VERSION, asdict(attempt))


def _in_one_line(error: BaseException) -> str:
    heading, has_traceback, rest = str(error).partition("\nTraceback")
    return f"{heading} {rest.splitlines()[-1]}" if has_traceback else first_line(error)


def _claim(trial: Trial, job: commands.SlurmJob | None) -> Attempt:
    _folder(trial).mkdir(parents=True, exist_ok=True)
    awaited = None
    while True:
        last = next(reversed(attempts_of(trial)), None)
        # A requeued job has the id of its earlier attempt.
        if last and not (job and last.slurm_job == job.id) and last.is_running():
            if awaited != last.number:
                owner = f"SLURM job {last.slurm_job}" if last.slurm_job else f"process {last.process[0]}"
                terminal.info("%s: waiting for %s, which is training it.", trial.name, owner)
            awaited = last.number
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            continue
        attempt = Attempt(last.number + 1 if last else 1)
        if job:
            attempt.slurm_job, attempt.slurm_log, attempt.memory_mb = job.id, job.log, job.memory_mb
        # Exclusive creation works on cluster file systems, where locks may hold only within a node.
        with suppress(FileExistsError), attempt.file(trial).open("x") as stream:
            json.dump({"format_version": FORMAT_VERSION, **asdict(attempt)}, stream)
            return attempt
