"""What every rule's entry point shares: its log, and mistakes shown as one message."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from ortsweep.errors import Stopped, causes_of, message_for

# Records of this logger reach the terminal at any level; the others only as warnings and errors.
terminal = logging.getLogger("ortsweep.terminal")
# So do these, unless the view of the whole sweep stands in for them.
progress = logging.getLogger("ortsweep.progress")
VIEW_VARIABLE = "ORTSWEEP_HAS_VIEW"
_job: ContextVar[object] = ContextVar("job", default=None)  # tells a worker's jobs apart, each of which has its own log


def printable(text: str) -> str:
    """Spells out the control characters that a terminal would obey. Line breaks and tabs stay."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


class PrintableFormatter(logging.Formatter):
    """For messages, which quote the names and values in users' files."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


class _FileHandler(logging.FileHandler):
    def __init__(self, path: str | Path) -> None:
        super().__init__(path, encoding="utf-8")
        self.setFormatter(PrintableFormatter("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a full disk is reported once, by the work that it stops
            assert self.stream
            self.stream.write(self.format(record) + self.terminator)
            self.stream.flush()


class _Warnings(logging.Handler):
    def __init__(self, found: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._found = found

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and record.getMessage() not in self._found:
            self._found.append(record.getMessage())


def also_logging_to(path: Path) -> AbstractContextManager[logging.Handler]:
    """Copies the library's log to a further file, within the `with` block."""
    return _handled_by(_FileHandler(path))


def noting_warnings(found: list[str]) -> AbstractContextManager[logging.Handler]:
    """Adds each of the library's warnings to the list, once, within the `with` block."""
    return _handled_by(_Warnings(found))


@contextmanager
def _handled_by(handler: logging.Handler) -> Iterator[logging.Handler]:
    logger, owner = logging.getLogger("ortsweep"), _job.get()
    handler.addFilter(lambda _: not (owner and _job.get()) or _job.get() is owner)
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def log_to_the_terminal() -> None:
    """Call it once in a process that runs jobs."""
    to_terminal = logging.StreamHandler()
    to_terminal.setFormatter(PrintableFormatter())
    shown = [terminal.name] if os.environ.get(VIEW_VARIABLE) else [terminal.name, progress.name]
    to_terminal.addFilter(lambda record: record.levelno >= logging.WARNING or record.name in shown)

    logger = logging.getLogger("ortsweep")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [to_terminal]


def job(log_path: str | Path) -> AbstractContextManager[None]:
    """Wraps a rule's script: logs to its file and the terminal, and ends with one message at a UserError.

    Scripts import the library within it, since that takes seconds, in which Ctrl-C would end in a traceback.
    """
    log_to_the_terminal()
    return one_of_several_jobs(log_path)


@contextmanager
def one_of_several_jobs(log_path: str | Path) -> Iterator[None]:
    """The same in a process that logs to the terminal already. The file gets nothing of other threads' jobs."""
    logger, ending = logging.getLogger("ortsweep"), ExitStack()
    ending.callback(_job.reset, _job.set(object()))
    try:
        ending.enter_context(also_logging_to(Path(log_path)))
        yield
    except Stopped as error:
        terminal.info("%s", error)
        sys.exit(1)
    except (Exception, KeyboardInterrupt) as error:
        if any(isinstance(each, KeyboardInterrupt) for each in causes_of(error)):
            logger.info("Interrupted.")
            sys.exit(130)
        if message := message_for(error):
            logger.error("ortsweep: %s", message)
        else:
            logger.exception("ortsweep failed unexpectedly:")
        sys.exit(1)
    finally:
        ending.close()


def flush_output() -> None:
    """Empties Python's buffers, before a fork or an exit that would copy or lose them. A stream may be closed."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()


@contextmanager
def without_native_logging() -> Iterator[None]:
    """Discards stderr, to which the C++ of onnxruntime-training and of torch's exporter writes at any log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
