"""The process that starts the ranks of one machine, and kills them all when its input closes."""

import importlib
import os
import select
import shutil
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

from ortsweep.machine import usable_cpus
from ortsweep.parallel.launcher.call import Call
from ortsweep.parallel.launcher.failures import portable_error
from ortsweep.parallel.launcher.mpiexec import start_mpiexec
from ortsweep.parallel.launcher.rank import run_rank
from ortsweep.parallel.launcher.reports import Report
from ortsweep.parallel.launcher.signals import STOP_SIGNALS
from ortsweep.parallel.launcher.socket_link import Reporter, SocketLink

_POLL_SECONDS, _SECONDS_TO_DIE = 0.02, 5.0


def _start_ranks(folder: Path) -> None:
    call = Call.read(folder)
    reporter = Reporter(folder)
    try:
        if call.backend == "mpi":
            _run_mpiexec(call, folder)
        else:
            _fork_ranks(call, folder, reporter)
    except Exception as error:
        reporter.send(Report("error", 0, portable_error(0, error)))


def _launcher_is_gone(seconds: float = _POLL_SECONDS) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _run_mpiexec(call: Call, folder: Path) -> None:
    process = start_mpiexec(call.size, folder)
    while process.poll() is None and not _launcher_is_gone():
        pass


def _fork_ranks(call: Call, folder: Path, reporter: Reporter) -> None:
    import torch

    # OpenMP's threads do not survive a fork, so no import may start them.
    threads = min(torch.get_num_threads(), usable_cpus())
    torch.set_num_threads(1)
    for module in call.preload:
        importlib.import_module(module)

    running = {}
    for rank in range(call.size):
        if _launcher_is_gone(0):
            return
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            reporter.close()
            torch.set_num_threads(max(1, threads // call.size))
            _be_rank(call, folder, rank)
        running[pid] = rank
    while running and not _launcher_is_gone():
        for pid in list(running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                reporter.send(Report("exited", running.pop(pid), os.waitstatus_to_exitcode(status)))


def _be_rank(call: Call, folder: Path, rank: int) -> None:
    try:
        run_rank(SocketLink(call, folder, rank))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _descendants() -> set[psutil.Process]:
    """Those whose parent has died are no longer in the tree, but are still in this process's session."""
    found = set(psutil.Process().children(recursive=True))
    for pid in psutil.pids():
        with suppress(OSError, psutil.NoSuchProcess):
            if os.getsid(pid) == os.getpid() != pid:
                found.add(psutil.Process(pid))
    return found


def _leave_nothing(folder: Path) -> None:
    descendants = _descendants()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _SECONDS_TO_DIE
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
    psutil.wait_procs(descendants, timeout=0)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # a scheduler signals every process of a job
    try:
        _start_ranks(Path(sys.argv[1]))
    except Exception:
        traceback.print_exc()
    finally:
        _leave_nothing(Path(sys.argv[1]))
        os._exit(0)  # unloading torch takes half a second
