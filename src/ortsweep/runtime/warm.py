"""What a worker keeps from one job for the next. Anywhere else, everything is made anew and nothing is kept."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from ortsweep.runtime.turns import alone_on_the_device

Thing = TypeVar("Thing")


class _Kept(NamedTuple):
    use: Hashable
    key: object
    thing: Any


_loans: ContextVar[dict[Hashable, _Kept] | None] = ContextVar("loans", default=None)
_idle: list[_Kept] = []
_shared: dict[Hashable, _Kept] = {}
_lock = threading.Lock()


@contextmanager
def keeping() -> Iterator[None]:
    """Wraps a job. What it has borrowed is kept for later ones, unless it fails."""
    token = _loans.set(loans := dict[Hashable, _Kept]())
    try:
        yield
    finally:
        _loans.reset(token)
    with _lock:
        _idle.extend(loans.values())


def borrowed(use: Hashable, key_of: Callable[[], object], make: Callable[[], Thing]) -> tuple[Thing, bool]:
    """Returns a thing that only this job uses, and whether an earlier job has left it.

    The key must cover all that `make` goes by. Idle things of that use with other keys are freed to make room.
    """
    if (loans := _loans.get()) is None:
        return make(), False
    loans.pop(use, None)
    key = key_of()
    with _lock:
        if found := next((each for each in _idle if (each.use, each.key) == (use, key)), None):
            _idle[:] = (each for each in _idle if each is not found)
    if not found:
        forget(use)
    loans[use] = found or _Kept(use, key, make())
    return cast(Thing, loans[use].thing), bool(found)


def shared(use: Hashable, key_of: Callable[[], object], make: Callable[[], Thing]) -> Thing:
    """Returns a thing that all jobs use at once, and none changes. It takes the place of the last one of that use."""
    if _loans.get() is None:
        return make()
    key = key_of()
    if not ((kept := _shared.get(use)) and kept.key == key):
        del kept
        with alone_on_the_device():  # or two jobs might each make it
            if use not in _shared or _shared[use].key != key:
                _shared.pop(use, None)
                _shared[use] = _Kept(use, key, make())
            kept = _shared[use]
    return cast(Thing, kept.thing)


def forget(use: Hashable | None = None) -> bool:
    """Frees the idle things of that use. Without one it frees all that no job uses. Returns whether there was any."""
    if not any(use in (None, each.use) for each in tuple(_idle)) and not (use is None and _shared):
        return False
    with alone_on_the_device(), _lock:
        if use is None:
            _shared.clear()
        _idle[:] = (each for each in _idle if use not in (None, each.use))
        gc.collect()
    return True
