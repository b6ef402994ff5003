"""The training rule: starts a trial's ranks."""

import logging
from typing import TYPE_CHECKING

from ortsweep.config.trial import Trial
from ortsweep.parallel.launcher import launch

if TYPE_CHECKING:
    from ortsweep.parallel.backend import Backend


def train(trial: Trial, threads: int = 1) -> None:
    """The ranks share `threads`, and each has at least one."""
    if trial.ranks == 1:
        _rank(None, trial, threads)
        return
    sharding, logger = trial.settings.sharding, logging.getLogger("ortsweep")
    said_once = _SaidOnce()
    handlers = list(logger.handlers)
    for handler in handlers:
        handler.addFilter(said_once)
    try:
        launch(
            _rank,
            trial,
            max(1, threads // trial.ranks),
            ranks=trial.ranks,
            backend=sharding.communication_backend or "gloo",
            timeout=sharding.timeout,
            preload=["ortsweep.training.loop"],
        )
    finally:
        for handler in handlers:
            handler.removeFilter(said_once)


def _rank(backend: "Backend | None", trial: Trial, threads: int) -> None:
    from ortsweep.training.loop import train_rank  # a process that only starts others needs neither torch nor ONNX

    train_rank(backend, trial, threads)


class _SaidOnce(logging.Filter):
    """Most of what one rank has to say, all of them say."""

    def __init__(self) -> None:
        super().__init__()
        self._first: dict[str, logging.LogRecord] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        return self._first.setdefault(record.getMessage(), record) is record
