"""What one rank has sent, and how long it has waited, over all its groups."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Traffic:
    """Counts a rank's messages, bytes and waiting time. Several threads may use it."""

    def __init__(self) -> None:
        self.bytes_sent = 0
        self.messages = 0
        """Sends and collectives."""
        self.seconds_waiting = 0.0
        """Of the thread that made this object. What another thread spends overlaps with computing."""
        self._thread = threading.get_ident()
        self._waiting_since: float | None = None
        self._lock = threading.Lock()

    def count(self, bytes_sent: int) -> None:
        with self._lock:
            self.bytes_sent += bytes_sent
            self.messages += 1

    @contextmanager
    def waiting(self) -> Iterator[None]:
        if threading.get_ident() != self._thread or self._waiting_since is not None:
            yield
            return
        self._waiting_since = start = time.perf_counter()
        try:
            yield
        finally:
            self._waiting_since = None
            self.seconds_waiting += time.perf_counter() - start

    @property
    def current_wait(self) -> float | None:
        """Seconds in the wait that is going on, if one is."""
        since = self._waiting_since
        return None if since is None else time.perf_counter() - since
