"""The process that starts the ranks, and kills them all when its input closes."""

import importlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

from ortsweep.errors import UserError
from ortsweep.parallel.launcher import rank
from ortsweep.parallel.launcher.failures import describe
from ortsweep.parallel.launcher.job import Job
from ortsweep.parallel.launcher.signals import STOP_SIGNALS

_POLL_SECONDS, _SECONDS_TO_DIE = 0.02, 5.0
# Defaults, which the user's environment overrides. Each MPI ignores the other's.
_MPI_ON_ONE_MACHINE = {
    # Open MPI: any number of ranks, each free to use several cores, that talk through shared memory.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp,ofi,openib,uct,usnic",
    "OMPI_MCA_oob_tcp_if_include": "127.0.0.0/8",
    # MPICH
    "UCX_TLS": "self,sm",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}


def main(folder: Path) -> None:
    job = Job.enter(folder)
    line = rank.Line(folder)
    try:
        if job.backend == "mpi":
            _run_mpiexec(job, folder)
        else:
            _fork_ranks(job, folder, line)
    except Exception as error:
        line.tell("error", 0, describe(0, error))


def _launcher_is_gone(seconds: float = _POLL_SECONDS) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _run_mpiexec(job: Job, folder: Path) -> None:
    # The environment's own comes first, as it would if that were activated.
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if not mpiexec:
        raise UserError("The mpi backend found no `mpiexec` on PATH. Install or load an MPI library, or choose gloo.")
    command = [mpiexec, "-n", str(job.size), sys.executable, "-P", "-m", "ortsweep.parallel.launcher.rank", str(folder)]
    # A killed Open MPI leaves its files behind, so they go where they are removed.
    files = dict.fromkeys(("OMPI_MCA_orte_tmpdir_base", "OMPI_MCA_btl_vader_backing_directory"), str(folder))
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=_MPI_ON_ONE_MACHINE | files | dict(os.environ))
    while process.poll() is None and not _launcher_is_gone():
        pass


def _fork_ranks(job: Job, folder: Path, line: rank.Line) -> None:
    import torch

    # OpenMP's threads do not survive a fork, so no import may start them.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for module in job.preload:
        importlib.import_module(module)

    running = {}
    for number in range(job.size):
        if _launcher_is_gone(0):
            return
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            line.close()
            torch.set_num_threads(max(1, threads // job.size))
            _be_rank(job, folder, number)
        running[pid] = number
    while running and not _launcher_is_gone():
        for pid in list(running):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                line.tell("exited", running.pop(pid), os.waitstatus_to_exitcode(status))


def _be_rank(job: Job, folder: Path, number: int) -> None:
    try:
        rank.run(job, folder, number)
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
        main(Path(sys.argv[1]))
    except Exception:
        traceback.print_exc()
    finally:
        _leave_nothing(Path(sys.argv[1]))
        os._exit(0)  # unloading torch takes half a second
