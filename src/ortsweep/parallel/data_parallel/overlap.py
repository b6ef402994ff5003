"""Runs communication in order: at once, or in the background while the rank computes."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ortsweep.parallel.backends.base import Backend


class Tasks:
    """Runs communication in the background, in order, while the rank computes.

    On a GPU the background is a second stream. Only a backend that makes the host wait needs a thread as well.

    NCCL only queues its work. It is not safe from two threads, which would also call it in no fixed order.
    """

    def __init__(self, in_background: bool, group: Backend, device: torch.device) -> None:
        self.in_background, self._traffic = in_background, group.traffic
        needs_thread = group.device.type != "cuda" and not group.needs_one_order
        self._thread = ThreadPoolExecutor(1, "communication") if needs_thread else None
        self._stream = torch.cuda.Stream(device) if in_background and device.type == "cuda" else None
        self._running: deque[Future[torch.cuda.Event | None] | torch.cuda.Event | None] = deque()

    def start(self, task: Callable[[], None]) -> None:
        if not self.in_background:
            task()
            return
        computed = torch.cuda.current_stream(self._stream.device).record_event() if self._stream else None
        self._running.append(
            self._thread.submit(self._run, task, computed) if self._thread else self._run(task, computed)
        )

    def wait(self, but_for_last: int = 0) -> None:
        with self._traffic.waiting():
            while len(self._running) > but_for_last:
                oldest = self._running.popleft()
                if (done := oldest.result() if isinstance(oldest, Future) else oldest) and self._stream:
                    torch.cuda.current_stream(self._stream.device).wait_event(done)

    def _run(self, task: Callable[[], None], computed: torch.cuda.Event | None) -> torch.cuda.Event | None:
        if not self._stream or not computed:
            task()
            return None
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(computed)
            task()
            return self._stream.record_event()
