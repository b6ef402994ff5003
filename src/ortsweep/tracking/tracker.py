"""What the sender needs of a tracker."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

URI_VARIABLE = "MLFLOW_TRACKING_URI"  # has the password, which no stored config keeps

Rows = Sequence[Mapping[str, float]]  # in the order of their `update`

SECONDS_FOR_AN_ANSWER = 30
# Each tracker has a thread. Two that import the same packages at once can see them half made.
IMPORTING = threading.Lock()


class Curves(NamedTuple):
    """All that a trial has recorded so far."""

    updates: Rows
    evaluations: Rows


class Ending(NamedTuple):
    """How a trial ended."""

    status: str
    figures: Mapping[str, float]  # by their names in the tracker


class Tracker(Protocol):
    """A place that holds a run for each trial. It alone knows what has reached it, so it gets all rows each time."""

    def check(self) -> None:
        """Raises an exception unless the tracker answers."""

    def start(self, name: str) -> str:
        """Makes a run, and returns its id."""

    def resume(self, run: str, name: str) -> bool:
        """Readies an earlier run for more. Returns False if it has been deleted."""

    def log(self, run: str, settings: Mapping[str, Any], curves: Curves) -> None:
        """Sends what the run lacks. That may still be in a queue when this returns."""

    def settle(self, run: str, ending: Ending | None) -> bool:
        """Adds the ending, waits for any queue, and returns whether all that was logged is safely stored."""
