"""What every rule's entry point shares: its log, and mistakes shown as one message."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ortsweep.errors import UserError

# Records of this logger reach the terminal at any level; the others only as warnings and errors.
terminal = logging.getLogger("ortsweep.terminal")


@contextmanager
def job(log_path: str | Path) -> Iterator[None]:
    to_file = logging.FileHandler(log_path, encoding="utf-8")
    to_file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    to_terminal = logging.StreamHandler()
    to_terminal.addFilter(lambda record: record.levelno >= logging.WARNING or record.name == terminal.name)

    logger = logging.getLogger("ortsweep")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [to_file, to_terminal]
    try:
        yield
    except UserError as error:
        logger.error("ortsweep: %s", error)
        sys.exit(1)
    except Exception:
        logger.exception("ortsweep failed unexpectedly:")
        sys.exit(1)
