"""The record of each try at training a trial."""

import re
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from ortsweep.files import read_record
from ortsweep.store.paths import TrialPaths
from ortsweep.store.running import this_process

FORMAT_VERSION = 1
OUT_OF_MEMORY = "out of memory"
SLURM_ON_MEMORY = re.compile(r"oom[-_]kill|Out Of Memory|[Ee]xceeded (job )?memory limit")
_SECONDS_TO_BE_WRITTEN = 10


@dataclass
class Attempt:
    """One try at training a trial: who made it, and how it ended."""

    number: int
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    host: str = field(default_factory=socket.gethostname)
    process: tuple[int, float] = field(default_factory=this_process)
    slurm_job: str | None = None
    slurm_log: str | None = None
    memory_mb: int | None = None
    outcome: str | None = None  # None while it runs, and if it was killed
    reason: str | None = None

    def file(self, paths: TrialPaths, suffix: str = ".json") -> Path:
        """Returns the path of its record, or with ".log" of its log."""
        return paths.attempts / f"{self.number}{suffix}"

    @property
    def has_failed(self) -> bool:
        """Whether it failed or was killed. One that still runs looks the same."""
        return self.outcome not in ("finished", "stopped")

    def ran_out_of_memory(self) -> bool:
        """Whether the host's memory ended it. SLURM may have ended the whole job, which then could not record that."""
        with suppress(OSError):
            if self.slurm_log and self.outcome in (None, "stopped", "failed"):
                return bool(SLURM_ON_MEMORY.search(Path(self.slurm_log).read_text(errors="replace")))
        return self.outcome == OUT_OF_MEMORY


def attempts_of(paths: TrialPaths) -> list[Attempt]:
    """Reads the records of all tries at training a trial, oldest first."""
    found = []
    for path in (path for path in paths.attempts.glob("*.json") if path.stem.isdigit()):
        try:
            found.append(Attempt(**read_record(path, FORMAT_VERSION)))
        except ValueError:  # it is being created, or its process was killed in that moment
            is_recent = time.time() - path.stat().st_mtime < _SECONDS_TO_BE_WRITTEN
            found.append(Attempt(int(path.stem), outcome=None if is_recent else "failed"))
    return sorted(found, key=lambda attempt: attempt.number)


def has_just_failed(paths: TrialPaths) -> bool:
    """Whether the trial's last attempt has."""
    return any(each.has_failed for each in attempts_of(paths)[-1:])
