"""Turns the signals that ask a program to end into a request that each rank answers when it can."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_received: list[str] | None = None


@contextmanager
def stop_requests() -> Iterator[list[str]]:
    """Catches SIGINT, SIGTERM and SIGUSR1, and yields a list that gains the name of each one received.

    In a rank of `launch`, process or thread, it holds all that arrived since the launch. Ranks see one at different
    moments, so they must agree on when to stop.
    """
    global _received
    if _received is not None or threading.current_thread() is not threading.main_thread():
        yield [] if _received is None else _received
        return
    received: list[str] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
        for number in STOP_SIGNALS
    }
    _received = received
    try:
        yield received
    finally:
        _received = None
        for number, handler in previous.items():
            signal.signal(number, handler)


def raise_on_third_interrupt(received: list[str]) -> None:
    """Raises KeyboardInterrupt, to end ranks that never look at their stop requests."""
    if received.count("SIGINT") >= 3:  # the `timeout` command alone sends two
        raise KeyboardInterrupt
