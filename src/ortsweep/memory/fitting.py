"""Chooses the micro-batch and the recomputation of a trial with `fit_memory`. The global batch stays."""

from dataclasses import replace

from ortsweep.config.settings import Settings
from ortsweep.memory.capacity import TOLERANCE, Capacity
from ortsweep.memory.footprint import Footprint
from ortsweep.memory.remedies import Changes, changed_settings, smaller_micro_batches


def changes_to_fit(settings: Settings, footprint: Footprint, capacity: Capacity | None, mixes_samples: bool) -> Changes:
    """Returns the least that makes the trial fit with room to spare, or else all that helps.

    A smaller micro-batch costs less time than recomputing. It stays as it is where it changes what is learnt.
    """
    if not (settings.fit_memory and capacity):
        return {}
    with_room = replace(
        capacity,
        host=round(capacity.host * (1 - TOLERANCE)),
        gpu=capacity.gpu and round(capacity.gpu * (1 - TOLERANCE)),
    )
    if with_room.holds(settings, footprint):
        return {}
    smaller = [] if mixes_samples or footprint.fixed_batch_size else smaller_micro_batches(settings)
    sizes: list[Changes] = [{}, *({"batch_size": size} for size in smaller)]
    recomputing: list[Changes] = [{}, {"recompute_activations": True}]
    changes = {}
    for candidate in (size | recomputes for recomputes in recomputing for size in sizes):
        if changed := changed_settings(settings, candidate):
            changes = candidate
            if with_room.holds(changed, footprint):
                break
    return changes


def fitted(settings: Settings, changes: Changes) -> Settings:
    """Returns the settings with those changes."""
    return (changes and changed_settings(settings, changes)) or settings
