"""Where a trial's time and memory go, over all its attempts."""

import resource
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from ortsweep.parallel.backends.traffic import Traffic

_WARM_UP_UPDATES = 3  # in each process: ONNX Runtime plans its memory, and pages are touched for the first time


class Performance:
    """Measures one rank's time for each activity, its traffic and its peak memory, for `perf.json`."""

    def __init__(self, traffic: Traffic | None = None) -> None:
        self._traffic = traffic or Traffic()
        activities = ("data", "compute", "communication", "optimizer", "evaluation", "checkpoints")
        self._seconds = dict.fromkeys(activities, 0.0)
        self._timed = {"warm_up": [0, 0.0], "steady": [0, 0.0]}  # updates and seconds
        self._earlier_peak_mb = self._earlier_gpu_peak_mb = 0.0
        self._updates_in_process = 0
        self._bytes_sent = self._messages = 0

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Adds the time of a `with` block to an activity. In an update, waiting for others counts as communication."""
        traffic = self._traffic
        start, waited, sent, messages = (
            time.perf_counter(),
            traffic.seconds_waiting,
            traffic.bytes_sent,
            traffic.messages,
        )
        yield
        self._seconds[activity] += time.perf_counter() - start
        if activity not in ("evaluation", "checkpoints"):
            self._seconds[activity] -= traffic.seconds_waiting - waited
            self._seconds["communication"] += traffic.seconds_waiting - waited
            self._bytes_sent += traffic.bytes_sent - sent
            self._messages += traffic.messages - messages

    def count_update(self, seconds: float) -> None:
        self._updates_in_process += 1
        totals = self._timed["steady" if self._updates_in_process > _WARM_UP_UPDATES else "warm_up"]
        totals[0] += 1
        totals[1] += seconds

    @property
    def updates_per_second(self) -> float:
        updates, seconds = self._timed["steady"] if self._timed["steady"][0] else self._timed["warm_up"]
        return updates / seconds if updates else 0.0

    @property
    def peak_memory_mb(self) -> float:
        return max(self._earlier_peak_mb, round(_peak_bytes() / 2**20, 1))

    def state_dict(self) -> dict[str, Any]:
        counts = {"peak_memory_mb": self.peak_memory_mb, "bytes_sent": self._bytes_sent, "messages": self._messages}
        if gpu_peak := max(self._earlier_gpu_peak_mb, round(torch.cuda.max_memory_reserved() / 2**20, 1)):
            counts["peak_gpu_memory_mb"] = gpu_peak
        return counts | {"seconds": self._seconds, "timed": self._timed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seconds |= state["seconds"]
        self._timed, self._earlier_peak_mb = state["timed"], state["peak_memory_mb"]
        self._earlier_gpu_peak_mb = state.get("peak_gpu_memory_mb", 0.0)
        self._bytes_sent, self._messages = state["bytes_sent"], state["messages"]

    def of_rank(self) -> dict[str, Any]:
        own = {key: value for key, value in self.state_dict().items() if key != "timed"}
        return own | {"seconds": {activity: round(abs(seconds), 4) for activity, seconds in self._seconds.items()}}

    def summary(self, global_batch_size: int, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the contents of `perf.json`. `ranks` holds every rank's `of_rank`."""
        gpu_peak = max(each.get("peak_gpu_memory_mb", 0) for each in ranks)
        return {
            "samples_per_second": round(self.updates_per_second * global_batch_size, 2),
            "peak_memory_mb": max(each["peak_memory_mb"] for each in ranks),
            **({"peak_gpu_memory_mb": gpu_peak} if gpu_peak else {}),
            "bytes_sent": sum(each["bytes_sent"] for each in ranks),
            "seconds": {
                key: round(statistics.fmean(each["seconds"][key] for each in ranks), 4) for key in self._seconds
            },
            "ranks": ranks,
        }


def forget_peaks() -> None:
    """Lets this process's peaks start from what it holds now, which a worker does between trials."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage's figure starts from that of the parent process.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
