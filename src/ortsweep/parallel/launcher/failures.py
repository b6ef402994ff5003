"""What the launcher raises when a rank fails, dies or hangs."""

import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from ortsweep.errors import UserError


class RankError(RuntimeError):
    """A rank raised something other than a UserError, died or hung."""


class RankKilled(RankError):
    """By SIGKILL, which is how the system ends a process that takes too much memory."""


class Status(NamedTuple):
    waiting: float | None
    """For other ranks, in seconds, and None if this one is not. One that has finished waits for the rest."""
    stack: str = ""


def describe(rank: int, error: BaseException) -> Exception:
    """In a form that another process can unpickle."""
    if isinstance(error, UserError):
        return (type(error) if type(error).__module__ == UserError.__module__ else UserError)(str(error))
    return RankError(f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


def stack_of(thread: int | None) -> str:
    frame = sys._current_frames().get(thread or 0)
    return "".join(traceback.format_stack(frame, limit=8)) if frame else ""


def raise_if_hung(statuses: Sequence[Status], timeout: float) -> None:
    if not any((status.waiting or 0) > timeout for status in statuses):
        return
    if absent := [rank for rank, status in enumerate(statuses) if status.waiting is None]:
        what = f"{name_ranks(absent)} kept the others waiting for more than the timeout of {timeout:g} s."
    else:
        what = f"The ranks all waited for each other, for more than the timeout of {timeout:g} s."
    shown = [rank for rank in absent or range(len(statuses)) if statuses[rank].stack]
    raise RankError(what + "".join(f"\nRank {rank} was last seen at:\n{statuses[rank].stack}" for rank in shown))


def name_ranks(ranks: Sequence[int]) -> str:
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
