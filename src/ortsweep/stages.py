"""How a job that comes before training tells the console what it is doing, and how far it is."""

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

FOLDER_VARIABLE = "ORTSWEEP_STAGES"  # the view names a folder in it, with a file for each stage that is under way
_SECONDS_BETWEEN_NOTES = 0.25


class Stage(NamedTuple):
    """Without a total, nobody knows how long it will take."""

    title: str
    done: float = 0
    total: float = 0


class _Noted:
    def __init__(self, title: str, folder: str) -> None:
        self._title, self._due = title, 0.0
        self.file = Path(folder, f"{time.time_ns()}-{uuid.uuid4().hex}.json")

    def note(self, done: float, total: float) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _SECONDS_BETWEEN_NOTES * bool(total)
            with suppress(OSError):
                (partial := self.file.with_suffix(".partial")).write_text(json.dumps([self._title, done, total]))
                partial.replace(self.file)


_under_way: list[_Noted] = []


@contextmanager
def stage(title: str) -> Iterator[None]:
    """Shows the title within the block, if a view is watching."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        yield
        return
    _under_way.append(noted := _Noted(title, folder))
    try:
        noted.note(0, 0)
        yield
    finally:
        _under_way.remove(noted)
        with suppress(OSError):
            noted.file.unlink()


def reached(done: float, total: float) -> None:
    """Moves the bar of this process's innermost stage."""
    for noted in _under_way[-1:]:
        noted.note(done, total)


def stages_in(folder: Path) -> list[Stage]:
    """Returns those that are under way, the oldest first."""
    found = []
    for file in sorted(folder.glob("*.json")):
        with suppress(FileNotFoundError):
            found.append(Stage(*json.loads(file.read_text())))
    return found
