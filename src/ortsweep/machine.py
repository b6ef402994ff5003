"""Refuses work that this machine cannot hold, before the system would kill it without a word."""

import os
import shutil
from pathlib import Path

from ortsweep.errors import OutOfMemory, UserError

MOST_LOCAL_RANKS = 1024
FEWER_RANKS = "Lower the parallel sizes or `sweep.layouts`, or use a cluster with `--profile slurm`."


def total_memory() -> int:
    """Returns the bytes of memory that the machine has, free or not."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require_memory(needed: int, what: str, remedy: str) -> None:
    """Raises OutOfMemory if `what` needs more bytes than the machine has in all."""
    if needed > (total := total_memory()):
        raise OutOfMemory(f"{what} would take {_size(needed)} of memory, and this machine has {_size(total)}. {remedy}")


def require_disk(needed: int, folder: Path, what: str, remedy: str) -> None:
    """Raises UserError if `what` needs more bytes than are free in `folder`."""
    usage = shutil.disk_usage(folder)
    if usage.total and needed > usage.free:  # some network file systems report no sizes
        raise UserError(f"{what} would take {_size(needed)} of disk, and {_size(usage.free)} are free. {remedy}")


def require_local_ranks(ranks: int) -> None:
    """Raises OutOfMemory if that many ranks are too many for any one machine."""
    if ranks > MOST_LOCAL_RANKS:
        raise OutOfMemory(
            f"A layout has {ranks:,} ranks, and one machine runs at most {MOST_LOCAL_RANKS:,}. {FEWER_RANKS}"
        )


def _size(count: int) -> str:
    return f"{count // 10**9:,}.{count // 10**8 % 10} GB"
