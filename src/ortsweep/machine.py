"""What this machine has. Refuses work that it cannot hold, before the system would kill that without a word."""

import fcntl
import functools
import importlib.metadata
import math
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ortsweep.errors import OutOfMemory, UserError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 8
MOST_LOCAL_RANKS = 1024
BFLOAT16_GENERATION = 8  # the compute capability of Ampere
FEWER_RANKS = "Lower the parallel sizes or `sweep.layouts`, or use a cluster with `--profile slurm`."


def total_memory(root: Path = Path("/")) -> int:
    """Returns the bytes of memory, free or not, that the machine has for this process's container or SLURM job."""
    limits = [each[0] for each in _limits(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits, *_memory_from_slurm()])


def usable_memory(root: Path = Path("/")) -> int:
    """Returns the most bytes that this process and its children can have: `total_memory`, and the swap open to them."""
    swap = 0
    with suppress(OSError, IndexError):
        swap = 1024 * int((root / "proc/meminfo").read_text().partition("SwapTotal:")[2].split()[0])
    swap = min([swap, *(each[0] for each in _limits(root, "memory", ["memory.swap.max"]))])
    of_both = [each[0] for each in _limits(root, "memory", ["memory.memsw.limit_in_bytes"])]
    return min([total_memory(root) + swap, *of_both, *_memory_from_slurm()])


def usable_cpus(root: Path = Path("/")) -> int:
    """Returns how many processors this process and its children can keep busy."""
    quotas = _limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    limits = [math.ceil(quota / period) for quota, period in quotas]
    return min([len(os.sched_getaffinity(0)), *limits, *_cpus_from_slurm()])


def in_threads(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Like `map`, on several processors. It is for work that memory or a disk limits, and that frees Python's lock."""
    if len(items) < 2:
        return list(map(work, items))
    count = min(len(items), len(os.sched_getaffinity(0)), _MOST_THREADS)
    with ThreadPoolExecutor(count) as pool:
        shares = list(pool.map(lambda first: list(map(work, items[first::count])), range(count)))
    return [shares[number % count][number // count] for number in range(len(items))]


def _limits(root: Path, controller: str, *alternatives: list[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each control group that has them. Version 1 and 2 name their files apart."""
    for group in _control_groups(root, controller):
        for names in alternatives:
            with suppress(OSError, ValueError):  # "max" is no limit, and neither is -1
                numbers = [int(word) for name in names for word in (group / name).read_text().split()]
                if min(numbers) >= 0:
                    yield numbers


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's groups, and of all above them, whose limits hold for it too."""
    own = {}
    with suppress(OSError):
        lines = (line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines())
        own = {name: Path(path).parts[1:] for _, names, path in lines for name in names.split(",")}
    for name in ("", controller):  # version 2 has one tree, without a name
        top, parts = root / "sys/fs/cgroup" / name, own.get(name, ())
        while parts and not top.joinpath(*parts).is_dir():  # a container may see only its own part of the tree
            parts = parts[1:]
        yield from (top.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def _memory_from_slurm() -> list[int]:
    """A site without control groups enforces a job's memory by polling. 0 stands for a whole node's."""
    for_cpus = [mb * cpus for mb in _from_slurm("MEM_PER_CPU") for cpus in _cpus_from_slurm()]
    return [mb << 20 for mb in _from_slurm("MEM_PER_NODE") or for_cpus]


def _cpus_from_slurm() -> list[int]:
    return _from_slurm("CPUS_ON_NODE") or _from_slurm("JOB_CPUS_PER_NODE")


def _from_slurm(name: str) -> list[int]:
    """The number above 0 that the variable starts with, if there is one."""
    return [int(number) for number in re.findall(r"^[1-9]\d*", os.environ.get(f"SLURM_{name}", ""))]


@contextmanager
def locking(path: Path, waits: bool = True) -> Iterator[bool]:
    """Waits for a lock on the file, and yields whether the file system has granted one. Its holder's death frees it.

    It may keep out only this machine's processes, as with Lustre's `localflock` and NFS's `local_lock`.
    Unless it `waits`, it raises BlockingIOError if another holds the lock.
    """
    with path.open("a") as file:
        is_granted = True
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB * (not waits))
        except BlockingIOError:
            raise
        except OSError:
            is_granted = False
        yield is_granted


def cache_dir() -> Path:
    """The folder of what is built once for all projects: ORTSWEEP_CACHE_DIR, or else `ortsweep` in the user's cache."""
    if chosen := os.environ.get("ORTSWEEP_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ortsweep"


def has_gpu_driver() -> bool:
    """Whether a GPU may be there to use. The second file is how Windows' Linux subsystem shows one."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return not is_hidden and (Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists())


def _of_gpus(quantity: str) -> dict[str, float]:
    """Asks nvidia-smi about each kind of GPU that this process may use. That starts no CUDA context."""
    visible, found = os.environ.get("CUDA_VISIBLE_DEVICES"), {}
    command = ["nvidia-smi", f"--query-gpu=index,uuid,name,{quantity}", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        rows = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
        for index, uuid, name, value in (map(str.strip, row.split(",")) for row in rows):
            if visible is None or {index, uuid}.intersection(visible.split(",")) or len(rows) == 1:
                found[name] = float(value)
    return found


@functools.cache
def gpus() -> dict[str, int]:
    """Returns the bytes of memory of each kind of GPU that this process may use."""
    return {name: int(megabytes) << 20 for name, megabytes in _of_gpus("memory.total").items()}


@functools.cache
def gpus_have_bfloat16() -> bool:
    """Whether all those GPUs multiply in bfloat16, and torch is built for them. If not, a trial would simulate it."""
    with suppress(importlib.metadata.PackageNotFoundError):
        if has_gpu_driver() and not importlib.metadata.version("torch").endswith("+cpu"):
            return min(_of_gpus("compute_cap").values(), default=0) >= BFLOAT16_GENERATION
    return False


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether the processor multiplies in bfloat16. x86 calls that avx512_bf16 or amx_bf16, and Arm bf16."""
    description = Path("/proc/cpuinfo")
    return description.exists() and bool(re.search(r"bf16\b", description.read_text()))


def require_memory(needed: int, what: str, remedy: str) -> None:
    """Raises OutOfMemory if `what` needs more bytes than `total_memory`."""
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
