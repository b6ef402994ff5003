"""Keeps attempts at one build apart, on machines that share the cache and may not share its locks."""

import hashlib
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ortsweep.machine import locking

_SECONDS_OF_ANY_BUILD = 24 * 3600


@contextmanager
def taking_turns(entry: Path) -> Iterator[None]:
    """Spares work, and guarantees nothing: other machines may be building this entry of the cache at the same time."""
    with locking(entry / "lock") as is_granted, ExitStack() as held:
        if not is_granted:
            held.enter_context(locking(Path(tempfile.gettempdir(), f"{entry.name}.{os.getuid()}.lock")))
        yield


@contextmanager
def new_folder(entry: Path) -> Iterator[Path]:
    """Yields a folder to build in. Each attempt needs its own, since a killed one leaves torch's lock file behind."""
    of_this_machine = f"attempt-{_machine()}-"
    for other in entry.glob("attempt-*"):
        with suppress(OSError):
            process = other.name.removeprefix(of_this_machine).partition("-")[0]
            has_died = process.isdigit() and not Path("/proc", process).exists()
            if has_died or time.time() - other.stat().st_mtime > _SECONDS_OF_ANY_BUILD:
                shutil.rmtree(other)
    prefix = f"{of_this_machine}{os.getpid()}-"
    with tempfile.TemporaryDirectory(prefix=prefix, dir=entry, ignore_cleanup_errors=True) as name:
        yield Path(name)


def _machine() -> str:
    """Names the processes among which an id is unique. Containers may share a kernel, or a host's name."""
    marks: list[object] = [socket.gethostname()]
    with suppress(OSError):
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/pid").readlink()]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:12]


def is_newer_than_this_process(path: Path) -> bool:
    """Whether the file has been written since this process started."""
    with suppress(OSError):
        ticks_at_start = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks_at_start / os.sysconf("SC_CLK_TCK")
        return time.time() - path.stat().st_mtime < age
    return False
