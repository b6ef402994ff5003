"""Keeps Snakemake's account of each job off the console, and its tracebacks where one line says more."""

import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ortsweep.errors import is_disk_full, message_for

CONSOLE_VARIABLE = "ORTSWEEP_CONSOLE"  # "snakemake" brings that account back

_EVENTS_AT_THE_START = ("workflow_started", "resources_info", "run_info")
_AT_THE_START = ("Assuming unrestricted", "Building DAG", "Using shell", "Conda environments: ", "Updating checkpoint")
_WORTH_SAYING = ("ortsweep: ", "Terminating ", "Will exit ", "Trying to restart", "Report: ")


class FullDisk(logging.Filter):
    """Replaces Snakemake's traceback, when there is no room for its own records."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and is_disk_full(error := OSError(record.getMessage())):
            record.msg, record.args = f"ortsweep: {message_for(error)}", ()
        return True


class Interruption(logging.Filter):
    """Notices Ctrl-C and SIGTERM. As a filter, it then drops Snakemake's errors about the jobs that they ended."""

    has_come = False

    def listen(self, logger: logging.Logger) -> None:
        """Takes Snakemake's logger. Its own handlers of the signals still run."""
        logger.addFilter(self)
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(handler := signal.getsignal(number)):
                with suppress(ValueError):  # Snakemake may have been started in a thread
                    signal.signal(number, partial(self._note, handler))

    def _note(self, handler: Callable[..., object], *arguments: object) -> None:
        self.has_come = True
        handler(*arguments)

    def filter(self, record: logging.LogRecord) -> bool:
        return not (self.has_come and record.levelno >= logging.ERROR)


class Quieting(logging.Filter):
    """A filter for Snakemake's handler of the console. Until `has_started`, it drops only the preamble of a run."""

    has_started = has_failed = False

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno > logging.INFO:
            return True
        if self.has_started:
            return str(record.msg).startswith(_WORTH_SAYING + ("Complete log",) * self.has_failed)
        return getattr(record, "event", None) not in _EVENTS_AT_THE_START and not str(record.msg).startswith(
            _AT_THE_START
        )
