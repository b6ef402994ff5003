"""The process that forks for each job. It ends when its input closes, as it does if Snakemake is killed."""

import faulthandler
import json
import math
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ortsweep.jobs.forks.client import SOCKET_VARIABLE, run_here
from ortsweep.jobs.forks.forking import exit_status_of, fork, preload
from ortsweep.parallel.launcher.signals import STOP_SIGNALS

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")  # a job sets its own


@contextmanager
def serving(
    modules: Sequence[str], environment: Mapping[str, str], variable: str = SOCKET_VARIABLE, patience: float = math.inf
) -> Iterator[None]:
    """Within the block, the jobs that this process starts run as forks of one that has imported `modules`.

    That one gives its memory back `patience` seconds after its last job. Later jobs then run by themselves.
    """
    folder = Path(tempfile.mkdtemp(prefix="ortsweep-"))  # which only this user can enter
    with socket.socket(socket.AF_UNIX) as listener:
        with suppress(OSError):  # a path too long for a socket: each job then finds none, and runs by itself
            listener.bind(os.fspath(folder / "socket"))
            listener.listen(1024)
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno()), folder, str(patience), *modules],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env={**environment, **_ONE_THREAD},
        )
    os.environ[variable] = os.fspath(folder / "socket")
    try:
        yield
    finally:
        del os.environ[variable]
        server.kill()
        server.communicate()
        shutil.rmtree(folder, ignore_errors=True)


def _serve(listener: socket.socket, patience: float, modules: Sequence[str]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    preload(modules)
    deadline = math.inf
    while sys.stdin not in (ready := select.select([listener, sys.stdin], [], [], 0.25)[0]):
        if not ready and time.monotonic() > deadline:
            return
        if ready:
            with listener.accept()[0] as client:
                fork(partial(_be_job, listener, client))
        with suppress(ChildProcessError):
            while True:
                has_ended, deadline = os.waitpid(-1, os.WNOHANG)[0], time.monotonic() + patience
                if not has_ended:
                    break


def _be_job(listener: socket.socket, client: socket.socket) -> None:
    listener.close()
    for each in STOP_SIGNALS:
        signal.signal(each, signal.default_int_handler if each == signal.SIGINT else signal.SIG_DFL)
    streams = [os.open(os.devnull, os.O_RDONLY), *socket.recv_fds(client, 1, 2)[1]]
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with client.makefile("rb") as lines:
        request = json.loads(lines.readline())
    os.chdir(request["directory"])
    os.environ.update(request["environment"])
    sys.path[:] = request["path"]
    if torch := sys.modules.get("torch"):  # as if it had been imported with this job's environment
        torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    faulthandler.enable()
    threading.Thread(target=_die_with, args=[client], daemon=True).start()
    client.sendall(b"%d\n" % os.getpid())
    client.sendall(b"%d\n" % exit_status_of(partial(run_here, *request["call"])))


def _die_with(client: socket.socket) -> None:
    with suppress(OSError):
        client.recv(1)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv[1])) as given:
        if given.getsockname():
            _serve(given, float(sys.argv[3]), sys.argv[4:])
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    os._exit(0)  # unloading torch takes half a second
