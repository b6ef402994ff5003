"""What the launcher asks of ranks that are processes. It reaches them as a file."""

import logging
import multiprocessing.spawn
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ortsweep
from ortsweep.errors import UserError

_FILE = "call.pickle"
_importing_script = False


@dataclass(frozen=True)
class Call:
    """`function(backend, *args)` on each of `size` ranks, and what a new process needs in order to run it."""

    pickled: bytes
    """The function and its arguments. They stay pickled until a rank needs them, since that imports their modules."""
    script: str | None
    """The launcher's main script, if the function is defined there."""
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
        preload: Sequence[str] = (),
    ) -> "Call":
        """Describes the call, with this process's import path and log level."""
        if _importing_script:
            raise UserError('Each rank imports the script, so call `launch` under `if __name__ == "__main__":`.')
        script = None
        if getattr(function, "__module__", None) == "__main__":
            script = getattr(sys.modules["__main__"], "__file__", None)
        level = logging.getLogger(ortsweep.__name__).getEffectiveLevel()
        return cls(pickle.dumps((function, args)), script, size, backend, timeout, preload, list(sys.path), level)

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_bytes(pickle.dumps(self))

    @staticmethod
    def read(folder: Path) -> "Call":
        """Reads the call, and replaces `sys.path`, so that this process can import what the launcher can."""
        call: Call = pickle.loads((folder / _FILE).read_bytes())
        sys.path[:] = call.import_path
        return call

    def unpack(self) -> tuple[Callable[..., Any], Sequence[Any]]:
        """Imports and returns the function and its arguments."""
        global _importing_script
        if self.script:
            _importing_script = True
            multiprocessing.spawn.import_main_path(self.script)
            _importing_script = False
        return pickle.loads(self.pickled)
