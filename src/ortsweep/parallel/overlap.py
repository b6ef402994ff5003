"""Runs communication in order: at once, or on a thread while the backward pass goes on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ortsweep.parallel.traffic import Traffic


class Tasks:
    def __init__(self, in_background: bool, traffic: Traffic, device: torch.device) -> None:
        self.in_background, self._traffic = in_background, traffic
        self._thread = ThreadPoolExecutor(1, "gradients")  # started by the first task
        self._stream = torch.cuda.Stream(device) if in_background and device.type == "cuda" else None
        self._running: deque[Future[torch.cuda.Event | None]] = deque()

    def start(self, task: Callable[[], None]) -> None:
        if self.in_background:
            computed = torch.cuda.current_stream(self._stream.device).record_event() if self._stream else None
            self._running.append(self._thread.submit(self._run, task, computed))
        else:
            task()

    def wait(self, but_for_last: int = 0) -> None:
        with self._traffic.waiting():
            while len(self._running) > but_for_last:
                if (done := self._running.popleft().result()) and self._stream:
                    torch.cuda.current_stream(self._stream.device).wait_event(done)

    def _run(self, task: Callable[[], None], computed: torch.cuda.Event | None) -> torch.cuda.Event | None:
        if not self._stream or not computed:
            task()
            return None
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(computed)
            task()
            return self._stream.record_event()
