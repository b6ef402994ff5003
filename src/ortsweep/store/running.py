"""Says whether a Snakemake is at work on an output folder."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
def running_in(output_dir: Path) -> Iterator[None]:
    """Marks the folder as this process's, within the block."""
    records.write(output_dir / _RECORD, {"host": socket.gethostname(), "process": this_process()})
    try:
        yield
    finally:
        (output_dir / _RECORD).unlink(missing_ok=True)


def has_a_run(output_dir: Path) -> bool:
    """A process on another machine cannot be asked, and is taken at its word."""
    mark = records.read_if_whole(output_dir / _RECORD)
    return bool(mark) and (mark["host"] != socket.gethostname() or is_alive(mark["host"], mark["process"]))
