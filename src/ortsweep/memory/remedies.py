"""Why a trial cannot fit, and the settings with which it would. None of them changes the weights that it learns."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from ortsweep.config import keys
from ortsweep.config.parse import parse
from ortsweep.config.resolve import resolve
from ortsweep.config.settings import Settings
from ortsweep.config.values import show
from ortsweep.errors import UserError
from ortsweep.memory.capacity import Capacity
from ortsweep.memory.footprint import Footprint

Changes = dict[str, Any]

_MOST_REMEDIES = 3
_MOST_REPLICAS = 1024
_SPLIT_FURTHER = (
    "No batch size, recomputation or ZeRO stage would make it fit. Raise `horizontal_parallel_size` or "
    "`pipeline_parallel_size`, freeze weights with `weights_not_to_train`, or use more memory."
)
_USE_A_CLUSTER = (
    "No batch size, recomputation or ZeRO stage would make it fit. Use fewer ranks, freeze weights with "
    "`weights_not_to_train`, or use a cluster with `--profile slurm`."
)


def memory_obstacle(settings: Settings, footprint: Footprint, capacity: Capacity) -> str | None:
    """Returns None if the trial may fit. Otherwise says what it needs, and which settings would make it fit."""
    if not (lacking := capacity.shortfall(settings, footprint)):
        return None
    if found := remedies(settings, footprint, capacity):
        advice = f"It would fit with {', or with '.join(_in_words(settings, each) for each in found)}."
    else:
        advice = _SPLIT_FURTHER if capacity.is_cluster or capacity.uses_gpus(settings) else _USE_A_CLUSTER
    if settings.data and settings.data.has_automatic_context:
        advice += " `data.context` now holds the longest sample: a lower one takes less, and truncates."
    return f"It is predicted to need {lacking}. {advice}"


def remedies(settings: Settings, footprint: Footprint, capacity: Capacity) -> list[Changes]:
    """Returns changes with which the trial is predicted to fit. None has a key to spare, or changes one too far."""
    found: list[Changes] = []
    backend = settings.sharding.communication_backend or ("nccl" if capacity.uses_gpus(settings) else "gloo")
    for changes in _candidates(settings, footprint, capacity.is_cluster):
        if "deepspeed_zero.stage" in changes and not settings.deepspeed_zero.stage:
            changes["sharding.communication_backend"] = backend  # ZeRO must be told one, even if it is the default
        if not any(earlier.keys() <= changes.keys() for earlier in found):
            changed = changed_settings(settings, changes)
            found += [changes] * bool(changed and capacity.holds(changed, footprint))
    return found[:_MOST_REMEDIES]


def changed_settings(settings: Settings, changes: Changes) -> Settings | None:
    """Returns the settings with these changes and the same global batch, or None if they do not go together."""
    derived = dict.fromkeys(("gradient_accumulation_steps", "num_train_steps"))
    try:
        return resolve(parse(keys.overridden(settings.model_dump(), derived | changes))).settings
    except UserError:
        return None


def smaller_micro_batches(settings: Settings) -> list[int]:
    """Returns sizes that give the same global batch, the largest first."""
    of_a_replica = (settings.global_batch_size or 1) // settings.data_parallel_size
    return _thinned([size for size in _divisors(of_a_replica) if size < (settings.batch_size or 1)])[::-1]


def _candidates(settings: Settings, footprint: Footprint, can_grow: bool) -> Iterator[Changes]:
    """Fewer keys come first, and for the same keys the smaller steps."""
    whole, replicas = settings.global_batch_size or 1, settings.data_parallel_size
    more = [count for count in _divisors(whole) if replicas < count <= _MOST_REPLICAS]
    options: dict[str, list[Any]] = {
        "batch_size": [] if footprint.fixed_batch_size else smaller_micro_batches(settings),
        "recompute_activations": [] if settings.recompute_activations else [True],
        "deepspeed_zero.stage": list(range(settings.deepspeed_zero.stage + 1, 4)),
        "data_parallel_size": _thinned(more) if can_grow else [],
    }
    for count in range(1, len(options) + 1):
        for names in itertools.combinations(options, count):
            if replicas > 1 or "data_parallel_size" in names or "deepspeed_zero.stage" not in names:
                for values in itertools.product(*map(options.__getitem__, names)):
                    yield dict(zip(names, values, strict=True))


def _divisors(number: int) -> list[int]:
    low = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*low, *(number // each for each in low)})


def _thinned(sizes: list[int]) -> list[int]:
    """The smallest of each power of two is enough to choose from."""
    return [next(group) for _, group in itertools.groupby(sizes, int.bit_length)]


def _in_words(settings: Settings, changes: Changes) -> str:
    words = " and ".join(show(key, value) for key, value in changes.items())
    moves_batch = not changes.keys().isdisjoint(("batch_size", "data_parallel_size"))
    return f"{words} at {show('global_batch_size', settings.global_batch_size)}" if moves_batch else words
