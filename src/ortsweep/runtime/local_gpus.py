"""Spreads the jobs that run side by side on one machine over its GPUs. On a cluster, SLURM does that."""

import itertools
import logging
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ortsweep.config.settings import Settings

logger = logging.getLogger(__name__)

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"


@contextmanager
def least_busy_gpus_first(settings: Settings, count: int = 1) -> Iterator[None]:
    """Reorders the GPUs that this process and its children see. CUDA reads the order when it is first used."""
    gpus = [] if settings.device == "cpu" else visible_gpus()
    with ExitStack() as held:
        if count < len(gpus):
            chosen = claim(gpus, count, held)
            logger.info("The least busy GPUs: %s.", ", ".join(chosen))
            os.environ[VISIBLE_VARIABLE] = ",".join(dict.fromkeys([*chosen, *gpus]))
        yield


def visible_gpus() -> list[str]:
    """Returns their names for CUDA_VISIBLE_DEVICES, as far as they can be told."""
    if (given := os.environ.get(VISIBLE_VARIABLE)) is not None:
        # CUDA ignores all from the first entry that is no device, such as -1.
        names = (name.strip() for name in given.split(","))
        return list(dict.fromkeys(itertools.takewhile(lambda name: name[:1].isalnum(), names)))
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True, timeout=60).stdout
        if "MIG" not in listing:  # whose parts CUDA numbers in its own way
            return [str(number) for number in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]
    return []


def claim(gpus: list[str], count: int, held: ExitStack) -> list[str]:
    """Each GPU has a row of seats, and a job takes the lowest that are free. A job that dies frees its own."""
    folder = Path(tempfile.gettempdir(), f"ortsweep-gpus-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    chosen: list[str] = []
    seats = ((seat, gpu) for seat in itertools.count() for gpu in gpus if gpu not in chosen)
    while len(chosen) < count:
        seat, gpu = next(seats)
        with suppress(Timeout):
            held.enter_context(FileLock(folder / f"{gpu.replace('/', '-')}.{seat}.lock", timeout=0, thread_local=False))
            chosen.append(gpu)
    return chosen
