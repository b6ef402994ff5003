"""gloo, through torch.distributed. Its global default group is left alone, for the caller's own use.

Only sends and receives are gloo's. Its reduce-scatter is an all-reduce of a copy, with twice the bytes, and its
all-gather fills a temporary of the whole size.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ortsweep.parallel.backends.base import Alone, Backend
from ortsweep.parallel.backends.collectives import Delivery
from ortsweep.parallel.backends.meeting import open_store, own_address
from ortsweep.parallel.backends.seat import Seat


def connect(seat: Seat) -> Backend:
    """Joins the other ranks over gloo, and returns the group of all. Every rank calls it."""
    if seat.size == 1:
        return Alone()
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._timeout = timedelta(seconds=seat.timeout)
    with _new_threads_do_not_preempt():
        options._devices = [_network_device(seat)]
    return Gloo(open_store(seat), seat.rank, seat.size, options)


def _network_device(seat: Seat) -> Any:
    if not seat.one_machine and (interface := os.environ.get("GLOO_SOCKET_IFNAME")):
        return dist.ProcessGroupGloo.create_device(interface=interface.split(",")[0])
    return dist.ProcessGroupGloo.create_device(hostname=own_address(seat))


@contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """With no idle core, gloo's network thread may displace a sender and then spin on its lock for a whole tick."""
    if not hasattr(os, "SCHED_BATCH") or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):  # some sandboxes forbid it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class _Send:
    """gloo reports a send as complete only once someone has waited for it. So asking starts a wait on a thread."""

    def __init__(self, work: dist.Work, waiter: ThreadPoolExecutor) -> None:
        self._work, self._waiter = work, waiter
        self._waited: Future[bool] | None = None

    def is_completed(self) -> bool:
        self._waited = self._waited or self._waiter.submit(self._work.wait)
        return self._waited.done()

    def wait(self) -> bool:
        return self._waited.result() if self._waited else self._work.wait()


class Gloo(Backend):
    """A group of ranks that talk over TCP, through a gloo process group of their own."""

    def __init__(self, store: dist.Store, rank: int, size: int, options: Any) -> None:
        super().__init__(rank, size)
        self._store, self._options = store, options
        self._group: Any = dist.ProcessGroupGloo(store, rank, size, options)
        self._waiters: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))

    def _start_send(self, tensor: Tensor, destination: int, tag: int) -> Delivery:
        return _Send(self._group.send([tensor], destination, tag), self._waiters[destination])

    def _receive(self, tensor: Tensor, source: int, tag: int) -> None:
        self._group.recv([tensor], source, tag).wait()

    def _subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        return Gloo(dist.PrefixStore(name, self._store), ranks.index(self.rank), len(ranks), self._options)
