"""The exceptions that reach users as a message instead of a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can mend. The message says what is wrong, where, and what to do."""


class Impossible(UserError):
    """Settings that are each valid, and do not go together. A sweep skips such a point."""


class Damaged(UserError, ValueError):
    """A stored file that cannot be read, because it was cut short or altered."""


class Stopped(UserError):
    """Training answered a signal by saving its state."""


class OutOfMemory(UserError):
    """The host's memory is full. A cluster job can ask for more of it."""


class OutOfGpuMemory(UserError):
    """The GPU is full. More memory on the host would not help, so a cluster job is not tried again with more."""


def suggest(word: str, choices: Iterable[str], most_listed: int = 12) -> str:
    """A sentence that offers the nearest choice, or lists the choices when none is near."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lowercase, n=1):
        return f"Did you mean '{by_lowercase[near[0]]}'?"
    return f"Choose from: {list_some(by_lowercase.values(), most_listed)}."


def list_some(names: Iterable[str], most: int = 12) -> str:
    """Returns the first names joined by commas, and says how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def remedy_for_disk(error: BaseException) -> str | None:
    """Says what to do about a full disk or a folder that may not be written. Returns None for other errors."""
    number = error.errno if isinstance(error, OSError) else None
    if number in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space, and run again."
    return "Change its permissions, or use another folder." if number in (errno.EACCES, errno.EROFS) else None


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to stand within a message."""
    line = re.sub(r":\n\s*", ": ", str(error).strip(), count=1).partition("\n")[0]  # a colon announces the cause
    return f"{type(error).__name__}: {line.rstrip('. ')}"
