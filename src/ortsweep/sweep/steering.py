"""How a second run hands its edited config to the sweep that is running. The Snakefile imports this."""

import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ortsweep.config.values import flatten
from ortsweep.errors import UserError, list_some
from ortsweep.files import remove, write_text
from ortsweep.store import records
from ortsweep.store.running import is_marked, marked
from ortsweep.sweep.plan import Plan

_POINTS = ("grid", "trials", "sample", "layouts", "seeds", "skip", "max_trials")  # the keys of `sweep` that may change
_SECONDS_TO_BE_TAKEN = 60


@dataclass(frozen=True)
class Wish:
    """What a plan is made from: a config without its secrets, and the part of it that the command line gave."""

    config: dict[str, Any]
    overrides: dict[str, Any]

    def text(self) -> str:
        return yaml.safe_dump([_plain(self.config), _plain(self.overrides)], sort_keys=False)

    @classmethod
    def from_text(cls, text: str) -> "Wish":
        return cls(*yaml.safe_load(text))


class Request(NamedTuple):
    """A wish that the running sweep has taken, and must answer."""

    wish: Wish
    file: Path

    def answer(self, text: str, is_granted: bool) -> None:
        records.write(self.file.with_suffix(".answer"), {"text": text, "is_granted": is_granted})


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _folder(output_dir: Path) -> Path:
    return output_dir / "plans/steering"


@contextmanager
def listening(output_dir: Path) -> Iterator[None]:
    """Within the block, other runs hand their wishes to this process."""
    remove(folder := _folder(output_dir))
    with marked(folder / "listener"):
        yield


def hand_over(output_dir: Path, wish: Wish) -> str | None:
    """Returns what the running sweep has changed, or None if none listens. Raises UserError if it refuses."""
    if not is_marked(listener := _folder(output_dir) / "listener"):
        return None
    write_text(request := listener.with_name(f"{time.time_ns()}-{uuid.uuid4().hex}.request"), wish.text())
    answer, deadline = request.with_suffix(".answer"), time.monotonic() + _SECONDS_TO_BE_TAKEN
    try:
        # A process on another machine may have been killed, and have left its mark.
        while not answer.exists() and is_marked(listener) and not (time.monotonic() > deadline and request.exists()):
            time.sleep(0.1)
        if not (found := records.read_if_whole(answer)):
            return None
    finally:
        for ending in (".request", ".taken", ".answer"):
            request.with_suffix(ending).unlink(missing_ok=True)
    if not found["is_granted"]:
        raise UserError(found["text"])
    return str(found["text"])


def take_requests(output_dir: Path) -> list[Request]:
    """Returns the new ones, the oldest first."""
    found = []
    for file in sorted(_folder(output_dir).glob("*.request")):
        with suppress(OSError):  # it was withdrawn
            found.append(Request(Wish.from_text(file.rename(file.with_suffix(".taken")).read_text()), file))
    return found


def check_change(running: Plan, before: Wish, wanted: Wish) -> None:
    """Raises UserError unless the two differ only in their points. Another config must not end a sweep by mistake."""
    old, new = (flatten(_without_points(each.config)) for each in (before, wanted))
    if changed := sorted(key for key in old | new if str(old.get(key)) != str(new.get(key))):
        raise UserError(
            f"A sweep is running in {running.output_dir}, and only its points can change meanwhile. This config also "
            f"changes {list_some((f'`{key}`' for key in changed), 4)}. Stop that sweep, or use another `output_dir`."
        )
    if running.best_layouts:
        raise UserError(f"A sweep with `sweep.best_layouts` is running in {running.output_dir}. Stop it to change it.")


def _without_points(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, "sweep": {key: x for key, x in (config.get("sweep") or {}).items() if key not in _POINTS} or None}


def change_in_words(before: Plan, after: Plan) -> str:
    """Raises UserError if there is none."""
    if after.file == before.file:
        raise UserError(
            f"This sweep is running already, in {before.output_dir}. `ortsweep status` shows how far it is."
        )
    added, removed = (
        [name for name in one.trials if name not in other.trials] for one, other in ((after, before), (before, after))
    )
    parts = [f"{word}: {list_some(names)}." for word, names in (("Added", added), ("Removed", removed)) if names]
    return " ".join(["The running sweep has taken the change.", *parts])
