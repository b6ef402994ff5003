"""Ranks and what they send each other. The public names load on first use, so that a launcher needs no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ortsweep.parallel.backend import Backend
    from ortsweep.parallel.failures import RankError
    from ortsweep.parallel.joining import join
    from ortsweep.parallel.launcher import launch
    from ortsweep.parallel.seat import Seat
    from ortsweep.parallel.signals import stop_requests
    from ortsweep.parallel.synchronize import synchronize_gradients

__all__ = ["Backend", "RankError", "Seat", "join", "launch", "stop_requests", "synchronize_gradients"]
_MODULES = {
    "Backend": "backend",
    "RankError": "failures",
    "Seat": "seat",
    "join": "joining",
    "launch": "launcher",
    "stop_requests": "signals",
    "synchronize_gradients": "synchronize",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
