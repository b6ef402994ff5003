"""A worker's own process. It takes orders from the pool, and says how each goes."""

import faulthandler
import os
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from ortsweep.jobs.workers.job import Job
from ortsweep.logs import flush_output, log_to_the_terminal
from ortsweep.parallel.launcher.signals import STOP_SIGNALS, raise_on_third_interrupt, stop_requests
from ortsweep.training.pace import Pace


class Order(NamedTuple):
    """From the pool: run this job."""

    number: int
    job: Job
    environment: dict[str, str]
    threads: int
    keeps_warm: bool


class Threads(NamedTuple):
    """From the pool: that order's trial may have so many."""

    number: int
    threads: int


class Beginning(NamedTuple):
    """To the pool."""

    number: int


class Report(NamedTuple):
    """To the pool: how fast that order's trial goes, or None after its last update."""

    number: int
    pace: Pace | None


class Ending(NamedTuple):
    """To the pool."""

    number: int
    has_succeeded: bool


def work(connection: Connection, lanes: int) -> None:
    """Runs so many orders at a time, until the pool hangs up or a signal has stopped them."""
    faulthandler.enable()
    for each in STOP_SIGNALS:
        signal.signal(each, signal.default_int_handler if each == signal.SIGINT else signal.SIG_DFL)
    worker = _Worker(connection)
    with suppress(KeyboardInterrupt):
        worker.one_by_one() if lanes == 1 else worker.side_by_side(lanes)


class _Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self._orders, self._allowed = (
            queue.SimpleQueue[Order | None](),
            dict[int, list[int]](),
        )  # the threads of each order under way
        log_to_the_terminal()
        self._send(os.getpid())
        threading.Thread(target=self._listen, daemon=True).start()

    def one_by_one(self) -> None:
        """In the main thread, so that a job can handle signals itself."""
        while order := self._orders.get():
            self._run(self._take(order))

    def side_by_side(self, lanes: int) -> None:
        """At a signal, it waits only for the trials that train, which save their state."""
        threads, training = ThreadPoolExecutor(lanes), list[Future[None]]()
        with stop_requests() as signals:
            while (training := [each for each in training if not each.done()]) or not signals:
                raise_on_third_interrupt(signals)
                with suppress(queue.Empty):
                    if order := self._orders.get(timeout=0.05):
                        running = threads.submit(self._run, self._take(order))
                        training += [running] * (order.job.work == "training")

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = self._connection.recv()
                if isinstance(message, Order):
                    self._allowed[message.number] = [message.threads]
                    self._orders.put(message)
                elif allowed := self._allowed.get(message.number):
                    allowed[0] = message.threads
        self._orders.put(None)
        os.kill(os.getpid(), signal.SIGTERM)  # at which a trial saves its state

    def _send(self, message: object) -> None:
        with self._sending, suppress(OSError):
            self._connection.send(message)

    def _take(self, order: Order) -> Order:
        """Sets only the variables that change, since native code in another thread may be reading one."""
        os.environ.update(dict(order.environment.items() - os.environ.items()))
        if len(self._allowed) == 1 and (performance := sys.modules.get("ortsweep.training.performance")):
            performance.forget_peaks()
        return order

    def _run(self, order: Order) -> None:
        has_succeeded = False
        self._send(Beginning(order.number))
        try:
            if torch := sys.modules.get("torch"):  # as if it had been imported with this job's environment
                torch.set_num_threads(order.threads)
            with suppress(SystemExit), ExitStack() as surroundings:
                if order.keeps_warm:
                    surroundings.enter_context(self._beside_others(order.number))
                order.job.call()
                has_succeeded = True
        finally:
            flush_output()
            del self._allowed[order.number]
            self._send(Ending(order.number, has_succeeded))

    @contextmanager
    def _beside_others(self, number: int) -> Iterator[None]:
        from ortsweep.runtime import turns, warm
        from ortsweep.training.pacing import LISTENER

        def report(pace: Pace | None) -> int:
            self._send(Report(number, pace))
            return self._allowed[number][0]

        LISTENER.set(report)
        with turns.sharing_the_device(), warm.keeping():
            yield
