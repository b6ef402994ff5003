"""The launcher's side of ranks that are threads."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ortsweep.parallel.backends.in_memory import InMemory, Mailboxes
from ortsweep.parallel.backends.traffic import Traffic
from ortsweep.parallel.launcher.failures import Status, portable_error, raise_if_hung, stack_of
from ortsweep.parallel.launcher.signals import raise_on_third_interrupt

_POLL_SECONDS, _SECONDS_TO_UNWIND = 0.2, 2.0


def run_threads(
    function: Callable[..., Any], args: Sequence[Any], size: int, timeout: float, signals: list[str]
) -> list[Any]:
    """Calls `function(backend, *args)` in `size` threads joined by the in_memory backend, and returns each result."""
    mailboxes = Mailboxes()
    outcomes: queue.SimpleQueue[Exception | tuple[int, Any]] = queue.SimpleQueue()
    traffic: dict[int, Traffic] = {}
    finished_at: dict[int, float] = {}

    def run(rank: int) -> None:
        backend = InMemory(mailboxes, rank, size)
        traffic[rank] = backend.traffic
        try:
            result = function(backend, *args)
            backend.flush()
        except BaseException as error:
            outcomes.put(portable_error(rank, error))
        else:
            finished_at[rank] = time.monotonic()
            outcomes.put((rank, result))

    def status(rank: int) -> Status:
        if rank in finished_at:
            return Status(time.monotonic() - finished_at[rank])
        return Status(traffic[rank].current_wait if rank in traffic else None, stack_of(threads[rank].ident))

    # Daemons, because nothing can end a thread that hangs outside a backend.
    threads = [threading.Thread(target=run, args=(rank,), name=f"rank {rank}", daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    results: dict[int, Any] = {}
    try:
        while len(results) < size:
            with suppress(queue.Empty):
                if isinstance(outcome := outcomes.get(timeout=_POLL_SECONDS), Exception):
                    raise outcome
                results[outcome[0]] = outcome[1]
                continue
            raise_if_hung([status(rank) for rank in range(size)], timeout)
            raise_on_third_interrupt(signals)
    finally:
        mailboxes.close()
        deadline = time.monotonic() + _SECONDS_TO_UNWIND
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
    return [results[rank] for rank in range(size)]
