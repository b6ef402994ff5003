"""A job, and how a rule's script has it run. The Snakefile imports this, so it must stay light."""

import pkgutil
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from ortsweep.logs import log_to_the_terminal, one_of_several_jobs

Work = Literal["training", "evaluation", "records", "apart"]
"""The first two run in a device's worker, and `records` in a worker without one. `apart` has a process to itself."""

TRIAL = "ortsweep.sweep.trial:Trial.load"
SHARED_RESULT = "ortsweep.sweep.trial:Trial.from_shared_settings"
PLAN = "ortsweep.sweep.plan:Plan.load"


@dataclass(frozen=True)
class Job:
    """Calls `function(loader(source), *args)`. Both are named as `module:name`."""

    work: Work
    function: str
    loader: str
    source: str
    log: str
    args: tuple[Any, ...] = ()

    def call(self) -> None:
        """Runs it in this thread, with its log. A failure raises SystemExit."""
        with one_of_several_jobs(self.log):
            pkgutil.resolve_name(self.function)(pkgutil.resolve_name(self.loader)(self.source), *self.args)


# The Snakefile sets it, where it runs a script in its own process.
HAND_OVER: ContextVar[Callable[[Job], None] | None] = ContextVar("hand over", default=None)


def run(work: Work, function: str, loader: str, source: object, log: object, *args: Any) -> None:
    """Runs a rule's job: in a worker if there is a pool, and otherwise here."""
    job = Job(work, function, loader, str(source), str(log), args)
    if hand_over := HAND_OVER.get():
        hand_over(job)
    else:
        log_to_the_terminal()
        job.call()
