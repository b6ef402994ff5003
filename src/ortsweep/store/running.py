"""Says whether a Snakemake is at work on an output folder."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil

from ortsweep.store import records

_RECORD = "plans/running"


def this_process() -> tuple[int, float]:
    """Its id and its start, which together no later process has."""
    return os.getpid(), psutil.Process().create_time()


def is_alive(host: str, process: tuple[int, float]) -> bool:
    """Whether that process runs on this machine."""
    with suppress(psutil.NoSuchProcess):
        found = psutil.Process(process[0])
        is_same = host == socket.gethostname() and abs(found.create_time() - process[1]) < 2
        return is_same and found.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def marked(mark: Path) -> Iterator[None]:
    """Within the block, that file names this process."""
    records.write(mark, {"host": socket.gethostname(), "process": this_process()})
    try:
        yield
    finally:
        mark.unlink(missing_ok=True)


def is_marked(mark: Path) -> bool:
    """A process on another machine cannot be asked, and is taken at its word."""
    found = records.read_if_whole(mark)
    return bool(found) and (found["host"] != socket.gethostname() or is_alive(found["host"], found["process"]))


def running_in(output_dir: Path) -> AbstractContextManager[None]:
    """Marks the folder as this process's, within the block."""
    return marked(output_dir / _RECORD)


def has_a_run(output_dir: Path) -> bool:
    """Whether a process has marked it so."""
    return is_marked(output_dir / _RECORD)
