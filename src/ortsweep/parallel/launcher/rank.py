"""The life of a rank that the launcher started as a process."""

import faulthandler
import logging
import logging.handlers
import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

from ortsweep.errors import UserError
from ortsweep.parallel.backends.joining import join
from ortsweep.parallel.backends.seat import Seat
from ortsweep.parallel.backends.traffic import Traffic
from ortsweep.parallel.launcher.failures import Status, describe, stack_of
from ortsweep.parallel.launcher.job import LOGGER, SOCKET, Job
from ortsweep.parallel.launcher.signals import stop_requests

_EXTRA_SECONDS = 60.0  # on the backend's own timeout: the launcher's must come first, as it can name the rank


class Line:
    """To the launcher, for any thread."""

    def __init__(self, folder: Path) -> None:
        self._connection = Client(os.fspath(folder / SOCKET), "AF_UNIX")
        self._lock = threading.Lock()

    def tell(self, kind: str, rank: int, content: Any) -> None:
        message = pickle.dumps((kind, rank, content))
        with self._lock, suppress(OSError):
            self._connection.send_bytes(message)

    def hangs_up_within(self, seconds: float) -> bool:
        return self._connection.poll(seconds)  # the launcher never writes

    def close(self) -> None:
        self._connection.close()


class _LogToLauncher(logging.handlers.QueueHandler):
    def __init__(self, line: Line, rank: int) -> None:
        logging.Handler.__init__(self)
        self._line, self._rank = line, rank

    def enqueue(self, record: logging.LogRecord) -> None:
        self._line.tell("log", self._rank, record)


class _Heartbeat(threading.Thread):
    """Tells the launcher whether this rank waits or works, until the launcher hangs up."""

    def __init__(self, line: Line, rank: int, seconds: float) -> None:
        super().__init__(daemon=True)
        self._line, self._rank, self._seconds = line, rank, seconds
        self.traffic: Traffic | None = None
        self.finished_at: float | None = None

    def run(self) -> None:
        while not self._line.hangs_up_within(self._seconds):
            self._line.tell("status", self._rank, self._status())
        if self.finished_at is None:
            os._exit(1)

    def _status(self) -> Status:
        if self.finished_at is not None:
            return Status(time.monotonic() - self.finished_at)
        return Status(self.traffic.current_wait if self.traffic else None, stack_of(threading.main_thread().ident))


def run(job: Job, folder: Path, rank: int) -> None:
    faulthandler.enable()
    line = Line(folder)
    logger = logging.getLogger(LOGGER)
    logger.handlers, logger.propagate = [_LogToLauncher(line, rank)], False
    logger.setLevel(job.log_level)
    heartbeat = _Heartbeat(line, rank, job.heartbeat_seconds)
    heartbeat.start()
    with stop_requests():
        line.tell("started", rank, os.getpid())
        try:
            function, args = job.unpack_call()
            backend = join(job.backend, Seat(rank, job.size, folder, rank, timeout=job.timeout + _EXTRA_SECONDS))
            heartbeat.traffic = backend.traffic
            result = function(backend, *args)
            backend.flush()
            _flush_output()
            heartbeat.finished_at = time.monotonic()
            line.tell("result", rank, result)
        except BaseException as error:
            heartbeat.finished_at = None
            _flush_output()
            line.tell("error", rank, describe(rank, error))
            heartbeat.join()  # here, as the traceback keeps the sockets open, whose closing would make others fail
        heartbeat.join()


def _flush_output() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()


def _run_under_mpiexec(folder: Path) -> None:
    job = Job.enter(folder)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // job.size)))
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != job.size:
        message = f"mpiexec and mpi4py use different MPI libraries: {job.size} ranks started, and each is alone."
        Line(folder).tell("error", 0, UserError(f"{message} Put the matching mpiexec first on PATH."))
        return
    run(job, folder, MPI.COMM_WORLD.rank)


if __name__ == "__main__":
    _run_under_mpiexec(Path(sys.argv[1]))
