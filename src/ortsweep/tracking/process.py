"""The process that sends while Snakemake runs. It reads the names of plans, and ends when its input closes."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from ortsweep.logs import job
from ortsweep.sweep.plan import Plan

if TYPE_CHECKING:
    from ortsweep.tracking.sending import Sender

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_FINISH = 10, 120


@contextmanager
def tracking(log: Path, environment: Mapping[str, str]) -> Iterator[Callable[[Path], None]]:
    """Starts the process, and yields a function that tells it the file of the plan to follow."""
    log.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-P", "-m", __name__, str(log), str(_SECONDS_TO_FINISH)]
    # In a session of its own, it can still send what the trials had recorded before a Ctrl-C.
    process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, env=environment, start_new_session=True)
    assert process.stdin
    os.set_blocking(pipe := process.stdin.fileno(), False)

    def follow(plan_file: Path) -> None:
        with suppress(OSError):
            os.write(pipe, bytes(plan_file) + b"\n")

    try:
        yield follow
    finally:
        try:
            process.communicate(timeout=_SECONDS_TO_FINISH)
        except subprocess.TimeoutExpired:
            logger.warning("The tracker is too slow to wait for. `ortsweep track` sends what is missing.")
        finally:
            process.kill()


class _Orders:
    """The latest line of the input."""

    def __init__(self) -> None:
        self.plan_file, self.has_closed = sys.stdin.readline().rstrip("\n"), threading.Event()

    def read_to_the_end(self) -> None:
        for line in sys.stdin:
            self.plan_file = line.rstrip("\n")
        self.has_closed.set()


def _serve(sender: "Sender", orders: _Orders) -> None:
    load = lru_cache(1)(Plan.load)
    while not orders.has_closed.is_set():
        sender.send(load(orders.plan_file))
        orders.has_closed.wait(_SECONDS_BETWEEN_LOOKS)
    sender.send(load(orders.plan_file), is_last_chance=True)


def _follow(seconds_to_finish: int) -> None:
    """Each tracker has a thread, so that one that hangs does not hold up the other."""
    from ortsweep.tracking.sending import senders_for

    orders = _Orders()
    senders = senders_for(Plan.load(orders.plan_file))
    with ThreadPoolExecutor(len(senders)) as pool:
        outcomes = [pool.submit(_serve, sender, orders) for sender in senders]
        orders.read_to_the_end()
        signal.alarm(seconds_to_finish + 1)  # it ends this process, if Snakemake was killed and cannot
    for outcome in outcomes:
        outcome.result()


if __name__ == "__main__":
    with job(sys.argv[1]):
        _follow(int(sys.argv[2]))
