"""The process from which workers are forked. It ends when its socket closes, as it does if Snakemake is killed."""

import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

from ortsweep.jobs.workers.worker import work
from ortsweep.logs import flush_output
from ortsweep.parallel.launcher.signals import STOP_SIGNALS

THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_LONGEST_REQUEST = 1 << 16


class Nursery:
    """Starts it. While no worker is wanted, it imports `ahead`, one module after another.

    No module may use a GPU, nor start threads, which do not survive a fork.
    """

    def __init__(self, ahead: Sequence[str], environment: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *ahead],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**environment, **dict.fromkeys(THREAD_VARIABLES, "1")},
                preexec_fn=_ignore_stop_signals,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, modules: Sequence[str], later: Sequence[str], lanes: int) -> Connection:
        """Returns the connection to a new worker, which has imported `modules`. `later` ones join `ahead`."""
        ours, theirs = socket.socketpair()
        with self._lock, theirs, suppress(OSError):  # the worker then seems to have died
            socket.send_fds(self._socket, [json.dumps([modules, later, lanes]).encode()], [theirs.fileno()])
        return Connection(ours.detach())

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()


def _ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _import(modules: Sequence[str]) -> None:
    for module in modules:
        with suppress(Exception):  # the job that needs a package says what is wrong with it
            importlib.import_module(module)


def _serve(requests: socket.socket, ahead: list[str]) -> None:
    _import(["ortsweep.runtime"])  # which sets OpenMP up, before torch is imported
    gc.disable()  # imports make little garbage
    while True:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not select.select([requests], [], [], 0 if ahead else 1)[0]:
            _import(ahead[:1])
            del ahead[:1]
            continue
        request, handles, *_ = socket.recv_fds(requests, _LONGEST_REQUEST, 1)
        if not request:
            return
        modules, later, lanes = json.loads(request)
        ahead += later
        _import(modules)
        gc.freeze()  # or a fork's collector would copy every page that holds an object
        flush_output()
        if os.fork() == 0:
            try:
                requests.close()
                gc.enable()
                os.set_inheritable(handles[0], False)
                work(Connection(handles[0]), lanes)
            except Exception:
                traceback.print_exc()
            finally:
                flush_output()
                os._exit(0)
        os.close(handles[0])


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    os._exit(0)  # unloading torch takes half a second
