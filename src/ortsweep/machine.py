"""What this machine has. Refuses work that it cannot hold, before the system would kill that without a word."""

import functools
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from ortsweep.errors import OutOfMemory, UserError

MOST_LOCAL_RANKS = 1024
FEWER_RANKS = "Lower the parallel sizes or `sweep.layouts`, or use a cluster with `--profile slurm`."


def total_memory() -> int:
    """Returns the bytes of memory that the machine has, free or not."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def usable_memory(root: Path = Path("/")) -> int:
    """Returns the most bytes that this process and its children can have: with swap, and within a container's limit."""
    memory, swap = total_memory(), 0
    with suppress(OSError, IndexError):
        swap = 1024 * int((root / "proc/meminfo").read_text().partition("SwapTotal:")[2].split()[0])
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # in versions 2 and 1 of control groups
        with suppress(OSError, ValueError):
            memory = min(memory, int((root / "sys/fs/cgroup" / name).read_text()))
    return memory + swap


def has_gpu_driver() -> bool:
    """Whether a GPU may be there to use. The second file is how Windows' Linux subsystem shows one."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return not is_hidden and (Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists())


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether the processor multiplies in bfloat16. x86 calls that avx512_bf16 or amx_bf16, and Arm bf16."""
    description = Path("/proc/cpuinfo")
    return description.exists() and bool(re.search(r"bf16\b", description.read_text()))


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
