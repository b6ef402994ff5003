"""How a trial tells its worker how fast it goes, and takes up the threads that other trials leave idle."""

import statistics
import time
from collections.abc import Callable
from contextvars import ContextVar

from ortsweep.runtime.onnxruntime.native_library import lend_threads
from ortsweep.training.pace import Pace

_SECONDS_BETWEEN_REPORTS = 0.1


# Takes a pace, or None when the last update is made. It returns the threads that the trial may have.
LISTENER: ContextVar[Callable[[Pace | None], int] | None] = ContextVar("listener", default=None)


class Pacing:
    """Reports to the worker, if the trial runs in one. Only our own kernels take more threads, so no bit changes."""

    def __init__(self, threads: int, takes_more: bool) -> None:
        self._listener, self._seconds, self._due = LISTENER.get(), list[float](), 0.0
        self._own, self._threads = threads, threads if takes_more else None

    def count(self, seconds: float, updates_left: int) -> None:
        """Takes the time of an update."""
        if not self._listener:
            return
        self._seconds.append(seconds)
        if time.monotonic() >= self._due:
            self._use(self._listener(Pace(statistics.fmean(self._seconds), updates_left, self._threads)))
            self._seconds, self._due = [], time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def close(self) -> None:
        if listener := self._listener:
            self._listener = None
            listener(None)
            self._use(self._own)

    def _use(self, threads: int) -> None:
        if self._threads not in (None, threads):
            self._threads = threads
            lend_threads(threads * (threads > self._own))
