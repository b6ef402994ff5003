"""Where a trial's time and memory go, over all its attempts."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_WARM_UP_UPDATES = 3  # in each process: ONNX Runtime plans its memory, and pages are touched for the first time


class Performance:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(("data", "compute", "optimizer", "evaluation", "checkpoints"), 0.0)
        self._timed = {"warm_up": [0, 0.0], "steady": [0, 0.0]}  # updates and seconds
        self._earlier_peak_mb = 0.0
        self._updates_in_process = 0

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[activity] += time.perf_counter() - start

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
        unit = 1 if sys.platform == "darwin" else 1024
        return max(self._earlier_peak_mb, round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20, 1))

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._seconds, "timed": self._timed, "peak_memory_mb": self.peak_memory_mb}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seconds |= state["seconds"]
        self._timed, self._earlier_peak_mb = state["timed"], state["peak_memory_mb"]

    def summary(self, global_batch_size: int) -> dict[str, Any]:
        return {
            "samples_per_second": round(self.updates_per_second * global_batch_size, 2),
            "peak_memory_mb": self.peak_memory_mb,
            "seconds": {activity: round(seconds, 4) for activity, seconds in self._seconds.items()},
        }
