"""What the launcher hands to ranks that are processes, through a private folder."""

import logging
import multiprocessing.spawn
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortsweep.errors import UserError

SOCKET, LOGGER = "launcher", "ortsweep"
_FILE = "job.pickle"
_importing_script = False


@dataclass(frozen=True)
class Job:
    call: bytes
    """The function and its arguments. They stay pickled until a rank needs them, since that imports their modules."""
    script: str | None
    size: int
    backend: str
    timeout: float
    preload: Sequence[str]
    import_path: list[str]
    log_level: int

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        args: Sequence[Any],
        size: int,
        backend: str,
        timeout: float,
        preload: Sequence[str],
    ) -> "Job":
        if _importing_script:
            raise UserError('Each rank imports the script, so call `launch` under `if __name__ == "__main__":`.')
        script = None
        if getattr(function, "__module__", None) == "__main__":
            script = getattr(sys.modules["__main__"], "__file__", None)
        level = logging.getLogger(LOGGER).getEffectiveLevel()
        return cls(pickle.dumps((function, args)), script, size, backend, timeout, preload, list(sys.path), level)

    @property
    def heartbeat_seconds(self) -> float:
        return min(1.0, self.timeout / 8)

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_bytes(pickle.dumps(self))

    @staticmethod
    def enter(folder: Path) -> "Job":
        """Reads the job, and makes importable what the launcher can import."""
        job: Job = pickle.loads((folder / _FILE).read_bytes())
        sys.path[:] = job.import_path
        return job

    def unpack_call(self) -> tuple[Callable[..., Any], Sequence[Any]]:
        global _importing_script
        if self.script:
            _importing_script = True
            multiprocessing.spawn.import_main_path(self.script)
            _importing_script = False
        return pickle.loads(self.call)
