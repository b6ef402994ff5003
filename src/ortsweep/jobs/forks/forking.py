"""Prepares a process to be forked, and runs a function in a fork."""

import gc
import importlib
import os
import traceback
from collections.abc import Callable, Iterable

from ortsweep.logs import flush_output

FOR_PRUNING = ["ortsweep.jobs.prune"]
FOR_TRAINING = ["ortsweep.jobs.train_rule", "ortsweep.training.run", "ortsweep.jobs.evaluate", *FOR_PRUNING]
FOR_PRETRAINED_MODELS = ["ortsweep.jobs.forks.pretrained"]


def preload(modules: Iterable[str]) -> None:
    """Imports the modules. They must not use a GPU, nor start OpenMP's threads, which do not survive a fork."""
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or a fork's collector would copy every page that holds an object


def exit_status_of(work: Callable[[], object]) -> int:
    """Calls `work`, and returns the status with which a program of its own would have ended."""
    try:
        work()
    except SystemExit as end:
        return int(bool(end.code))
    except KeyboardInterrupt:
        return 130
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        flush_output()
    return 0


def fork(work: Callable[[], object]) -> int:
    """Starts a fork that calls `work` and exits, and returns its process id."""
    flush_output()
    if pid := os.fork():
        return pid
    os._exit(exit_status_of(work))
