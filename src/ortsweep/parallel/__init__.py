"""Ranks and what they send each other. The public names load on first use, so that a launcher needs no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend
    from ortsweep.parallel.backends.joining import join
    from ortsweep.parallel.backends.seat import Seat
    from ortsweep.parallel.launcher.failures import RankError
    from ortsweep.parallel.launcher.local import launch
    from ortsweep.parallel.launcher.signals import stop_requests
    from ortsweep.parallel.synchronize import synchronize_gradients

__all__ = ["Backend", "RankError", "Seat", "join", "launch", "stop_requests", "synchronize_gradients"]
_MODULES = {
    "Backend": "backends.base",
    "RankError": "launcher.failures",
    "Seat": "backends.seat",
    "join": "backends.joining",
    "launch": "launcher.local",
    "stop_requests": "launcher.signals",
    "synchronize_gradients": "synchronize",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
