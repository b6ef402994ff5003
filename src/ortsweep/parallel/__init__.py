"""Ranks and what they send each other. The names that need torch load on first use, so that a launcher starts fast."""

from typing import TYPE_CHECKING, Any

from ortsweep.parallel.backends.joining import join
from ortsweep.parallel.backends.seat import Seat
from ortsweep.parallel.launcher.failures import RankError
from ortsweep.parallel.launcher.local import launch
from ortsweep.parallel.launcher.signals import stop_requests

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend
    from ortsweep.parallel.synchronize import synchronize_gradients

__all__ = ["Backend", "RankError", "Seat", "join", "launch", "stop_requests", "synchronize_gradients"]


def __getattr__(name: str) -> Any:
    if name == "Backend":
        from ortsweep.parallel.backends.base import Backend

        return Backend
    if name == "synchronize_gradients":
        from ortsweep.parallel.synchronize import synchronize_gradients

        return synchronize_gradients
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
