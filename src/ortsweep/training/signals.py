"""Turns the signals that ask a job to end into a request that the loop answers between updates."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[list[str]]:
    """Yields a list that gains the name of each signal received."""
    received: list[str] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(signal.Signals(number).name))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
