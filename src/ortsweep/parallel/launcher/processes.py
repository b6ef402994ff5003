"""The launcher's side of processes on this machine: it passes on their logs and its signals, and watches for a hang.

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

from ortsweep.parallel.launcher import starter as starter_module
from ortsweep.parallel.launcher.call import Call
from ortsweep.parallel.launcher.failures import RankError, Status, name_ranks, raise_if_hung
from ortsweep.parallel.launcher.reports import Report, Reports
from ortsweep.parallel.launcher.signals import raise_on_third_interrupt
from ortsweep.parallel.launcher.socket_link import SOCKET, heartbeat_seconds

_POLL_SECONDS = 0.05
_SECONDS_TO_SETTLE = 0.3  # a rank's death may be reported just after the errors that it causes
_SECONDS_TO_START = 300.0  # at least: imports from a cluster's file system can outlast a short timeout
_SECONDS_TO_EXIT = 10.0
_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path has about 100 bytes


def run_processes(call: Call, signals: list[str]) -> list[Any]:
    """Runs the call, and returns each rank's result. Each name that `signals` gains is passed on to the ranks."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER else "/tmp"
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory("", "ortsweep-", parent, ignore_cleanup_errors=True))
        call.write(Path(folder))
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(os.fspath(Path(folder, SOCKET)))
        listener.listen(call.size + 1)
        watcher = _Watcher(call, listener)
        cleanup.callback(watcher.hang_up)
        starter = subprocess.Popen(
            [sys.executable, "-P", "-m", starter_module.__name__, folder],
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
    def __init__(self, call: Call, listener: socket.socket) -> None:
        self._call, self._listener = call, listener
        self._ranks = [_Rank() for _ in range(call.size)]
        self._connections: dict[Connection, int | None] = {}
        self._reports = Reports()
        self._now = 0.0

    def watch(self, starter: subprocess.Popen[bytes], signals: list[str]) -> list[Any]:
        while len(self._reports.results) < self._call.size:
            self._listen()
            if self._reports.has_failure or starter.poll() is not None:
                deadline = self._now + _SECONDS_TO_SETTLE
                while self._now < deadline:
                    self._listen()
                raise self._reports.first_cause("The ranks could not be started. The standard error output says why.")
            self._pass_on(signals)
            raise_on_third_interrupt(signals)
            self._raise_if_stuck()
        return [self._reports.results[rank] for rank in range(self._call.size)]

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
                    self._reports.disconnected.append(rank)
                source.close()
            else:
                self._handle(source, pickle.loads(message))
        self._now += min(time.monotonic() - start, 1.0)  # time spent suspended is not the ranks' silence

    def _handle(self, source: Connection, report: Report) -> None:
        kind, rank, content = report
        self._ranks[rank].heard_at = self._now
        match kind:
            case "started":
                self._connections[source], self._ranks[rank].pid = rank, content
            case "status":
                self._ranks[rank].status = content
            case "log":
                logging.getLogger(content.name).handle(content)
            case _:
                self._reports.add(report)

    def _pass_on(self, signals: list[str]) -> None:
        for rank in self._ranks:
            while rank.pid and rank.signals_passed_on < len(signals):
                with suppress(ProcessLookupError):
                    os.kill(rank.pid, signal.Signals[signals[rank.signals_passed_on]])
                rank.signals_passed_on += 1

    def _raise_if_stuck(self) -> None:
        timeout = self._call.timeout
        # The last word of a rank that has fallen silent may have been that it waits.
        stale = self._now - 4 * heartbeat_seconds(timeout)
        raise_if_hung([r.status if r.heard_at > stale else Status(None, r.status.stack) for r in self._ranks], timeout)
        limit = max(timeout, _SECONDS_TO_START)
        if silent := [number for number, rank in enumerate(self._ranks) if self._now - rank.heard_at > limit]:
            raise RankError(f"{name_ranks(silent)} gave no sign of life for {limit:g} s.")
