"""What the launcher raises when a rank fails, dies or hangs."""

import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple

from ortsweep.errors import UserError


class RankError(RuntimeError):
    """A rank raised something other than a UserError, died or hung."""


class RankKilled(RankError):
    """A rank was killed by SIGKILL, which is how the system ends a process that takes too much memory."""


class Status(NamedTuple):
    """What a rank is doing."""

    waiting: float | None
    """Seconds that it has waited for other ranks, or None while it works. One that has finished waits for the rest."""
    stack: str = ""


def portable_error(rank: int, error: BaseException) -> Exception:
    """A rank's error in a form that another process can unpickle: a UserError, or a RankError with the traceback."""
    if isinstance(error, UserError):
        return (type(error) if type(error).__module__ == UserError.__module__ else UserError)(str(error))
    return RankError(f"Rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}")


def stack_of(thread: int | None) -> str:
    """The innermost frames of the thread with this identifier, as text. Empty if there is no such thread."""
    frame = sys._current_frames().get(thread or 0)
    return "".join(traceback.format_stack(frame, limit=8)) if frame else ""


def raise_if_hung(statuses: Sequence[Status], timeout: float) -> None:
    """Raises a RankError that names the ranks at fault, if any rank has waited for more than `timeout` seconds."""
    if not any((status.waiting or 0) > timeout for status in statuses):
        return
    if absent := [rank for rank, status in enumerate(statuses) if status.waiting is None]:
        what = f"{name_ranks(absent)} kept the others waiting for more than the timeout of {timeout:g} s."
    else:
        what = f"The ranks all waited for each other, for more than the timeout of {timeout:g} s."
    shown = [rank for rank in absent or range(len(statuses)) if statuses[rank].stack]
    raise RankError(what + "".join(f"\nRank {rank} was last seen at:\n{statuses[rank].stack}" for rank in shown))


def name_ranks(ranks: Sequence[int]) -> str:
    """The subject of a message: "Rank 1" or "Ranks 1, 2"."""
    return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
