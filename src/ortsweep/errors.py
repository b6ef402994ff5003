"""The exceptions that reach users as a message instead of a traceback."""

import difflib
import errno
import os
import re
from collections.abc import Iterable, Iterator


class UserError(Exception):
    """Something the user can mend. The message says what is wrong, where, and what to do."""


class Impossible(UserError):
    """Settings that are each valid, and do not go together. A sweep skips such a point."""


class Damaged(UserError, ValueError):
    """A stored file that cannot be read, because it was cut short or altered."""


class Stopped(UserError):
    """Training answered a signal by saving its state."""


class Removed(Stopped):
    """Training saved its state, because the user took the trial out of its sweep."""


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


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then each one in whose handling the last was raised."""
    while error:
        yield error
        error = error.__context__


def is_disk_full(error: BaseException) -> bool:
    """Whether that caused the error. Native libraries and other ranks pass on only the system's words for it."""
    return any(os.strerror(number) in str(each) for each in causes_of(error) for number in (errno.ENOSPC, errno.EDQUOT))


def message_for(error: BaseException) -> str | None:
    """Says what went wrong and what to do, if the user can mend it. Returns None for a fault of ours."""
    if is_disk_full(error):
        file = next((each.filename for each in causes_of(error) if isinstance(each, OSError) and each.filename), None)
        return f"The disk{f' that holds {file}' * bool(file)} is full. Free some space, and run again."
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return f"{error}. Change its permissions, or use another folder."
    return str(error) if isinstance(error, UserError) else None


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to stand within a message."""
    line = re.sub(r":\n\s*", ": ", str(error).strip(), count=1).partition("\n")[0]  # a colon announces the cause
    return f"{type(error).__name__}: {line.rstrip('. ')}"
