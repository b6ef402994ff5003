"""How many updates a trial makes."""

import math

from ortsweep.config.checks import check_warmup
from ortsweep.config.settings import Settings


def scheduled_updates(settings: Settings, samples: int) -> int:
    """Returns the number of weight updates: `num_updates`, or what `num_epochs` over `samples` takes."""
    assert settings.global_batch_size, "only for resolved settings"
    epochs_in_updates = (settings.num_epochs or 0) * samples / settings.global_batch_size
    return settings.num_updates or max(1, math.ceil(round(epochs_in_updates, 6)))


def checked_updates(settings: Settings, samples: int) -> int:
    """Returns `scheduled_updates`. Raises UserError if the warm-up is longer."""
    check_warmup(settings.lr_params, total := scheduled_updates(settings, samples))
    return total


def last_update(settings: Settings, scheduled: int, stop: float | None = None, first: int = 0) -> int:
    """Returns the update at which this run ends. A speed test or a search's stop ends the schedule early.

    `first` is the update of the checkpoint from which the trial starts.
    """
    if settings.is_perf_test:
        return min(scheduled, first + settings.perf_test_updates)
    return first + math.ceil(round(stop * (scheduled - first), 9)) if stop else scheduled
