"""The settings with which a job's ranks run a trial, once `fit_memory` has had its say."""

import logging
import os
from typing import TYPE_CHECKING

from ortsweep.config.settings import Settings
from ortsweep.config.values import show
from ortsweep.memory.capacity import Capacity
from ortsweep.memory.fitting import fitted
from ortsweep.sweep.plan import PLAN_VARIABLE, Plan
from ortsweep.sweep.trial import Trial

if TYPE_CHECKING:
    from ortsweep.parallel.backends.base import Backend

logger = logging.getLogger(__name__)


def settings_here(trial: Trial, backend: "Backend | None" = None) -> Settings:
    """All ranks call this, and follow the first, since their machines may differ."""
    if not trial.settings.fit_memory:
        return trial.settings
    planned = Plan.load(file).capacity if (file := os.environ.get(PLAN_VARIABLE)) else None
    changes = trial.changes_to_fit((planned or Capacity.of_this_machine()).with_gpus_here())
    if backend:
        from ortsweep.parallel.exchange import all_gather_json  # which imports torch

        changes = all_gather_json(backend, changes)[0]
    if changes:
        logger.info("To fit in memory, it runs with %s.", " and ".join(show(*each) for each in changes.items()))
    return fitted(trial.settings, changes)
