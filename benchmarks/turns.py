"""Contenders that take turns, so that all meet the same noise. Each has a process of its own, for its memory."""

import atexit
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from watching import status_mb

PROCESSES = multiprocessing.get_context("spawn")

Turn = tuple[float, float]  # the seconds of an update, and the peak memory in MB


def timed(update: Callable[[], object]) -> Callable[[], Turn]:
    update()

    def turn() -> Turn:
        start = time.perf_counter()
        update()
        seconds = time.perf_counter() - start
        time.sleep(0.05)  # lets this process's threads stop spinning
        return seconds, status_mb("VmHWM")

    return turn


class Contender:
    """Starts at once. `make(*arguments)` warms up, and returns the function that takes a turn."""

    def __init__(self, make: Callable[..., Callable[[], Turn]], *arguments: Any) -> None:
        self._pipe, theirs = PROCESSES.Pipe()
        self._process = PROCESSES.Process(target=_serve, args=(theirs, make, arguments))
        self._process.start()
        atexit.register(self._process.terminate)  # if another fails, this one would wait for ever
        theirs.close()
        self.turns: list[Turn] = []

    def await_start(self) -> None:
        """Raises EOFError if it has failed."""
        self._pipe.recv()

    def ask(self) -> Any:
        """Has that function called, and returns its result."""
        self._pipe.send(True)
        return self._pipe.recv()

    def take_turn(self) -> None:
        self.turns.append(self.ask())

    def finish(self) -> None:
        self._pipe.send(False)
        self._process.join()

    @property
    def seconds(self) -> float:
        return statistics.median(seconds for seconds, _ in self.turns)

    def speed_beside(self, other: "Contender") -> str:
        """The median of the ratios within a round."""
        ratios = [theirs[0] / own[0] for own, theirs in zip(self.turns, other.turns, strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        return f"{middle:.2f}x ({low:.2f}-{high:.2f})"


def _serve(parent: Connection, make: Callable[..., Callable[[], Turn]], arguments: tuple[Any, ...]) -> None:
    turn = make(*arguments)
    parent.send(None)
    while parent.recv():
        parent.send(turn())


def run_rounds(contenders: list[Contender], rounds: int) -> None:
    for _ in range(rounds):
        for contender in contenders:
            contender.take_turn()
    for contender in contenders:
        contender.finish()
