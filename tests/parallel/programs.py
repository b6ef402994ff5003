"""What the ranks of the launcher's tests run. Importing this imports no torch."""

import ctypes
import logging
import os
import resource
import signal
import subprocess
import sys
import time

from ortsweep.errors import UserError
from ortsweep.parallel import stop_requests


def announce(world, folder):
    """Leaves this process's id, and that of a child of it, for the test to look for afterwards."""
    child = subprocess.Popen(["sleep", "300"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    for pid in (os.getppid(), os.getpid(), child.pid):
        (folder / f"{pid}.pid").touch()
    world.barrier()
    if world.rank == 0:
        (folder / "ready").touch()


def dawdle():
    time.sleep(60)


def misbehave(world, how, folder=None):
    """Rank 1 does, while the others wait for it."""
    if folder:
        announce(world, folder)
    if world.rank == 1:
        match how:
            case "user_error":
                raise UserError("Mend the config.")
            case "bug":
                return {}["missing"]
            case "exit":
                sys.exit(0)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "segfault":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                ctypes.string_at(0)
            case "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "hang":
                dawdle()
    return world.barrier()


def wait_for_signals(world, folder, count):
    announce(world, folder)
    with stop_requests() as signals:
        while len(signals) < count:
            time.sleep(0.01)
    world.barrier()
    return sorted(signals)


def hold_the_interpreter(world, folder):
    announce(world, folder)
    ctypes.PyDLL(None).sleep(300)  # keeps the GIL, so that no thread of this rank can end it


def log_and_add(world, term):
    import torch

    logging.getLogger("ortsweep.terminal").info("rank %d adds %d", world.rank, term)
    logging.getLogger("ortsweep.training").debug("too fine")
    torch.set_num_threads(2)
    world.all_reduce(tensor := torch.full((200_000,), term).add_(world.rank))  # long enough for OpenMP
    return tensor[-1].item()
