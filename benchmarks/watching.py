"""Runs Snakemake, and watches the memory of all its processes from outside."""

import itertools
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import psutil

from ortsweep.machine import cache_dir

_SECONDS_BETWEEN_LOOKS = 0.1
_LOG = re.compile(r"/results/logs/(\w+)")  # which tells a job's rule, also in a fork


@dataclass
class Usage:
    """Resident memory in MB, with mapped files. Pages that processes share count once for each."""

    peak_mb: float = 0.0  # of all its processes together
    largest_process_mb: float = 0.0
    seconds: float = 0.0


@dataclass
class Watch:
    whole: Usage = field(default_factory=Usage)
    rules: dict[str, Usage] = field(default_factory=dict)
    own_mb: float = 0.0  # the peak of all processes together, without mapped files
    _peaks: dict[int, float] = field(default_factory=dict)
    _rules: dict[int, str | None] = field(default_factory=dict)

    def look(self, root: psutil.Process, seconds: float) -> None:
        found: dict[str | None, list[float]] = {}
        own_mb = 0.0
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error, OSError, TypeError):  # it has just ended
                rule = self._rules.get(process.pid) or self._rules.get(process.ppid()) or _rule_of(process)
                self._rules[process.pid] = rule
                megabytes = self._megabytes(process.pid)
                found.setdefault(rule, []).append(megabytes)
                own_mb += status_mb("RssAnon", process.pid) + status_mb("RssShmem", process.pid)
        self.own_mb = max(self.own_mb, own_mb)
        groups = [(self.rules.setdefault(rule, Usage()), sizes) for rule, sizes in found.items() if rule]
        for usage, sizes in [*groups, (self.whole, list(itertools.chain(*found.values())))]:
            usage.peak_mb = max(usage.peak_mb, sum(sizes))
            usage.largest_process_mb = max([usage.largest_process_mb, *sizes])
            usage.seconds += seconds

    def print(self) -> None:
        for rule, usage in [*self.rules.items(), ("whole workflow", self.whole)]:
            print(f"  {rule:15} {usage.seconds:6.1f} s {usage.peak_mb:7.0f} MB")

    def _megabytes(self, pid: int) -> float:
        """If the process has reached a new peak since the last look, that counts, so no short one is missed."""
        now, peak = (status_mb(key, pid) for key in ("VmRSS", "VmHWM"))
        is_new, self._peaks[pid] = peak > self._peaks.get(pid, 0), peak
        return peak if is_new else now


def _rule_of(process: psutil.Process) -> str | None:
    log = _LOG.search(" ".join(file.path for file in process.open_files()))
    return log[1] if log else None


def status_mb(key: str, pid: int | str = "self") -> float:
    return int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def proportional_mb(root: psutil.Process) -> float:
    """The resident memory of a process and its descendants, in which a page that they share counts once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):  # it has just ended
                total += process.memory_full_info().pss
    return total / 2**20


def gpu_mb() -> float:
    """What all processes hold on the GPUs."""
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(float, subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()))


@contextmanager
def empty_cache() -> Iterator[None]:
    """Within the block, the user's cache holds the native kernels, and no earlier export, program or verdict."""
    with tempfile.TemporaryDirectory() as cache:
        for built in cache_dir().glob("ortsweep_*/"):
            shutil.copytree(built, Path(cache, built.name))
        with mock.patch.dict(os.environ, ORTSWEEP_CACHE_DIR=cache):
            yield


def watched(command: list[str], log: Path) -> Watch:
    """Raises SystemExit with the end of the log if the command fails."""
    watch, last = Watch(), time.perf_counter()
    with log.open("w") as stream, psutil.Popen(command, stdout=stream, stderr=subprocess.STDOUT) as root:
        while root.poll() is None:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            last, before = time.perf_counter(), last
            with suppress(psutil.NoSuchProcess):
                watch.look(root, last - before)
    if root.returncode:
        raise SystemExit(log.read_text()[-4000:])
    return watch
