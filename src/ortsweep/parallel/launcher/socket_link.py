"""How a rank reports to a launcher on the same machine: over a Unix socket, with a heartbeat."""

import logging
import logging.handlers
import os
import pickle
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NoReturn

from ortsweep.parallel.backends.seat import Seat
from ortsweep.parallel.launcher.call import Call
from ortsweep.parallel.launcher.failures import Status, stack_of
from ortsweep.parallel.launcher.rank import Link
from ortsweep.parallel.launcher.reports import Report

SOCKET = "launcher"
_EXTRA_SECONDS = 60.0  # on the backend's own timeout: the launcher's must come first, as it can name the rank


def heartbeat_seconds(timeout: float) -> float:
    """How often each rank tells the launcher its status."""
    return min(1.0, timeout / 8)


class Reporter:
    """Sends reports to the launcher's socket in `folder`, from any thread."""

    def __init__(self, folder: Path) -> None:
        self._connection = Client(os.fspath(folder / SOCKET), "AF_UNIX")
        self._lock = threading.Lock()

    def send(self, report: Report) -> None:
        message = pickle.dumps(report)
        with self._lock, suppress(OSError):
            self._connection.send_bytes(message)

    def launcher_hangs_up_within(self, seconds: float) -> bool:
        return self._connection.poll(seconds)  # the launcher never writes

    def close(self) -> None:
        self._connection.close()


class SocketLink(Link):
    """Sends logs and a regular status too. The process lives until the launcher hangs up."""

    def __init__(self, call: Call, folder: Path, rank: int) -> None:
        super().__init__(call, folder, rank)
        self._reporter = Reporter(folder)
        self._finished_at: float | None = None
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)
        self._heartbeat.start()

    def route_logs(self, logger: logging.Logger) -> None:
        logger.handlers = [_LogToLauncher(self._reporter, self.rank)]
        logger.setLevel(self.call.log_level)

    def begin(self) -> Seat:
        self._reporter.send(Report("started", self.rank, os.getpid()))
        return Seat(self.rank, self.call.size, self.folder, self.rank, timeout=self.call.timeout + _EXTRA_SECONDS)

    def finish(self, result: Any) -> None:
        self._finished_at = time.monotonic()
        self._reporter.send(Report("result", self.rank, result))
        self._heartbeat.join()

    def fail(self, error: Exception) -> NoReturn:
        self._finished_at = None
        self._reporter.send(Report("error", self.rank, error))
        self._heartbeat.join()
        os._exit(1)

    def _beat(self) -> None:
        while not self._reporter.launcher_hangs_up_within(heartbeat_seconds(self.call.timeout)):
            self._reporter.send(Report("status", self.rank, self._status()))
        if self._finished_at is None:
            os._exit(1)

    def _status(self) -> Status:
        if (finished_at := self._finished_at) is not None:
            return Status(time.monotonic() - finished_at)
        waiting = None if self.backend is None else self.backend.traffic.current_wait
        return Status(waiting, stack_of(threading.main_thread().ident))


class _LogToLauncher(logging.handlers.QueueHandler):
    def __init__(self, reporter: Reporter, rank: int) -> None:
        logging.Handler.__init__(self)
        self._reporter, self._rank = reporter, rank

    def enqueue(self, record: logging.LogRecord) -> None:
        self._reporter.send(Report("log", self._rank, record))
