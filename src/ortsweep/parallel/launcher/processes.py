"""The launcher's side of ranks that are processes: it passes on their logs and its signals, and finds what failed.

    launcher --- starter.py --- rank.py, forked or under mpiexec

Each of the others reports over its own Unix socket. They are in a session of their own, so that a signal to the
launcher's process group cannot make mpiexec kill ranks that are about to save.
"""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ortsweep.parallel.launcher.failures import RankError, RankKilled, Status, name_ranks, raise_if_hung
from ortsweep.parallel.launcher.job import SOCKET, Job
from ortsweep.parallel.launcher.signals import raise_if_impatient

_POLL_SECONDS = 0.05
_SECONDS_TO_SETTLE = 0.3  # a rank's death may be reported just after the errors that it causes
_SECONDS_TO_START = 300.0  # at least: imports from a cluster's file system can outlast a short timeout
_SECONDS_TO_EXIT = 10.0
_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path has about 100 bytes


def run_processes(job: Job, signals: list[str]) -> list[Any]:
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER else "/tmp"
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory("", "ortsweep-", parent, ignore_cleanup_errors=True))
        job.write(Path(folder))
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(os.fspath(Path(folder, SOCKET)))
        listener.listen(job.size + 1)
        watcher = _Watcher(job, listener)
        cleanup.callback(watcher.hang_up)
        starter = subprocess.Popen(
            [sys.executable, "-P", "-m", "ortsweep.parallel.launcher.starter", folder],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        cleanup.callback(_end, starter)
        results = watcher.watch(starter, signals)
        watcher.hang_up()  # lets the ranks exit
        with suppress(subprocess.TimeoutExpired):
            starter.wait(_SECONDS_TO_EXIT)
        return results


def _end(starter: subprocess.Popen[bytes]) -> None:
    """The starter kills its descendants when its input closes, as it also does if this process is killed."""
    assert starter.stdin
    starter.stdin.close()
    with suppress(subprocess.TimeoutExpired):
        starter.wait(_SECONDS_TO_EXIT)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(starter.pid, signal.SIGKILL)
    starter.wait()


@dataclass
class _Rank:
    pid: int | None = None
    status: Status = Status(None)  # noqa: RUF009
    heard_at: float = 0.0
    signals_passed_on: int = 0


class _Watcher:
    def __init__(self, job: Job, listener: socket.socket) -> None:
        self._job, self._listener = job, listener
        self._ranks = [_Rank() for _ in range(job.size)]
        self._connections: dict[Connection, int | None] = {}
        self._results: dict[int, Any] = {}
        self._errors: list[Exception] = []
        self._vanished: list[int] = []
        self._exit_codes: dict[int, int] = {}
        self._now = 0.0

    def watch(self, starter: subprocess.Popen[bytes], signals: list[str]) -> list[Any]:
        while len(self._results) < self._job.size:
            self._listen()
            if self._errors or self._vanished or self._exit_codes or starter.poll() is not None:
                deadline = self._now + _SECONDS_TO_SETTLE
                while self._now < deadline:
                    self._listen()
                raise self._first_cause()
            self._pass_on(signals)
            raise_if_impatient(signals)
            self._raise_if_stuck()
        return [self._results[rank] for rank in range(self._job.size)]

    def hang_up(self) -> None:
        for connection in self._connections:
            connection.close()

    def _listen(self) -> None:
        start = time.monotonic()
        for source in wait([self._listener, *self._connections], _POLL_SECONDS):
            if not isinstance(source, Connection):
                self._connections[Connection(self._listener.accept()[0].detach())] = None
                continue
            try:
                message = source.recv_bytes()
            except (EOFError, OSError):
                if (rank := self._connections.pop(source)) is not None:
                    self._vanished.append(rank)
                source.close()
            else:
                self._handle(source, *pickle.loads(message))
        self._now += min(time.monotonic() - start, 1.0)  # time spent suspended is not the ranks' silence

    def _handle(self, source: Connection, kind: str, rank: int, content: Any) -> None:
        self._ranks[rank].heard_at = self._now
        match kind:
            case "started":
                self._connections[source], self._ranks[rank].pid = rank, content
            case "status":
                self._ranks[rank].status = content
            case "log":
                logging.getLogger(content.name).handle(content)
            case "result":
                self._results[rank] = content
            case "error":
                self._errors.append(content)
            case "exited":
                self._exit_codes[rank] = content

    def _pass_on(self, signals: list[str]) -> None:
        for rank in self._ranks:
            while rank.pid and rank.signals_passed_on < len(signals):
                with suppress(ProcessLookupError):
                    os.kill(rank.pid, signal.Signals[signals[rank.signals_passed_on]])
                rank.signals_passed_on += 1

    def _raise_if_stuck(self) -> None:
        timeout = self._job.timeout
        # The last word of a rank that has fallen silent may have been that it waits.
        stale = self._now - 4 * self._job.heartbeat_seconds
        raise_if_hung([r.status if r.heard_at > stale else Status(None, r.status.stack) for r in self._ranks], timeout)
        limit = max(timeout, _SECONDS_TO_START)
        if silent := [number for number, rank in enumerate(self._ranks) if self._now - rank.heard_at > limit]:
            raise RankError(f"{name_ranks(silent)} gave no sign of life for {limit:g} s.")

    def _first_cause(self) -> Exception:
        """A rank that raises stays alive until the end, so only a death makes others fail."""
        if dead := self._vanished or list(self._exit_codes):
            code = self._exit_codes.get(dead[0])
            return (RankKilled if code == -signal.SIGKILL else RankError)(f"Rank {dead[0]} {_how_it_ended(code)}")
        if self._errors:
            return self._errors[0]
        return RankError("The ranks could not be started. The standard error output says why.")


def _how_it_ended(code: int | None) -> str:
    if code is None:
        return "died. The standard error output may say why."
    if code >= 0:
        return f"exited with status {code} before it had finished."
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL. The usual cause is a lack of memory."
    return f"was killed by signal {-code}: {signal.strsignal(-code)}."
