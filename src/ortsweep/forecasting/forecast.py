"""The time of an update in each layout, from the costs of its stages."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ortsweep.config.settings import Settings
from ortsweep.forecasting.links import Network
from ortsweep.forecasting.timing import COLLECTIVES, COMPUTE, LONE_SENDS, MICRO_BATCH, SENDS, UPDATE, time_stage
from ortsweep.sweep.trial import Trial

_STEP = 4  # between the micro-batch sizes that are timed
_LONGEST_SECONDS = 0.25  # of a timed micro-batch. Beyond it, time is taken to grow with the size
_SHARE_OF_BACKWARD = 2 / 3


class Seating(NamedTuple):
    """Where a trial's ranks would run."""

    threads: int  # of each rank
    ranks_per_node: int
    shared_cores: int | None = None  # if the ranks have fewer than one each
    on_gpus: bool = False


@dataclass(frozen=True)
class Forecast:
    """One trial's update."""

    trial: Trial
    seconds: float
    seconds_communicating: float

    @property
    def samples_per_second(self) -> float:
        return int(self.trial.settings.global_batch_size or 0) / self.seconds


class _Curve:
    """A stage's cost at any micro-batch size, from a few that are timed."""

    def __init__(self, cost_at: Callable[[int], np.ndarray], sizes: Sequence[int]) -> None:
        self.least = size = min(sizes)
        self._costs = {size: cost_at(size)}
        while size < max(sizes) and self._costs[size][MICRO_BATCH, COMPUTE] < _LONGEST_SECONDS:
            size = min(_STEP * size, max(sizes))
            self._costs[size] = cost_at(size)

    def at(self, size: int) -> np.ndarray:
        timed, costs = list(self._costs), np.array(list(self._costs.values()))
        cost = np.median(costs, axis=0)  # an update's own work does not depend on the size
        for column in range(cost.shape[1]):
            cost[MICRO_BATCH, column] = np.interp(size, timed, costs[:, MICRO_BATCH, column])
        cost[MICRO_BATCH] *= max(1, size / timed[-1])
        return cost


def forecast(trials: Iterable[Trial], network: Network, seating_of: Callable[[Trial], Seating]) -> list[Forecast]:
    """Returns a forecast for each trial, the fastest first. Their models must be compiled, and fit a rank."""
    partitions: dict[object, list[Trial]] = {}
    for trial in trials:
        partitions.setdefault(
            (trial.inputs.verdict, trial.settings.ranks, trial.settings.recompute_activations), []
        ).append(trial)
    found = [each for group in partitions.values() for each in _of_partition(group, network, seating_of(group[0]))]
    return sorted(found, key=lambda each: -each.samples_per_second)


def _of_partition(trials: Sequence[Trial], network: Network, seating: Seating) -> Iterable[Forecast]:
    """ZeRO and the optimizer change a stage's cost by the same at any size, so only one variant is timed at several."""

    def timed(trial: Trial, stage: int, size: int) -> np.ndarray:
        gc.collect()  # the last rank's memory
        return time_stage(trial, stage, size, seating.threads, network, seating.ranks_per_node)

    def variant(trial: Trial) -> str:
        return str([trial.identity.layout, trial.settings.training_optimizer_name])

    sizes = [int(trial.settings.batch_size or 0) for trial in trials]
    first, stages = trials[sizes.index(max(sizes))], trials[0].settings.pipeline_parallel_size  # it fits at all sizes
    # The stages between the first and the last are balanced, so one stands for them all.
    stand_ins = [stage if stage in (0, stages - 1) else stages // 2 for stage in range(stages)]
    curves = {stage: _Curve(partial(timed, first, stage), sizes) for stage in set(stand_ins)}
    offsets = {variant(first): dict.fromkeys(curves, np.zeros(1))}
    for trial, size in zip(trials, sizes, strict=True):
        if variant(trial) not in offsets:
            offsets[variant(trial)] = {
                s: timed(trial, s, each.least) - each.at(each.least) for s, each in curves.items()
            }
        costs = [np.maximum(0, curves[stage].at(size) + offsets[variant(trial)][stage]) for stage in stand_ins]
        yield _of_update(trial, np.array(costs), seating)


def _of_update(trial: Trial, costs: np.ndarray, seating: Seating) -> Forecast:
    seconds, without_messages = costs.copy(), costs.copy()
    if seating.on_gpus if trial.settings.sharding.overlap is None else trial.settings.sharding.overlap:
        hidden = _SHARE_OF_BACKWARD * costs[:, MICRO_BATCH, COMPUTE]
        seconds[:, UPDATE, COLLECTIVES] = np.maximum(0, costs[:, UPDATE, COLLECTIVES] - hidden)
    without_messages[:, :, [COLLECTIVES, SENDS, LONE_SENDS]] = 0
    total, computing = (_seconds_of_update(trial.settings, each, seating) for each in (seconds, without_messages))
    return Forecast(trial, total, total - computing)


def _seconds_of_update(settings: Settings, costs: np.ndarray, seating: Seating) -> float:
    """The first micro-batch goes through the stages alone, and the others follow at the slowest stage's pace.

    No more are in flight than there are stages, so a slow round trip lowers that pace too.
    """
    stages, micro_batches = len(costs), settings.gradient_accumulation_steps

    def busy(row: int, stages_at_work: int) -> np.ndarray:
        crowding = settings.ranks / stages * stages_at_work / seating.shared_cores if seating.shared_cores else 1
        return max(1, crowding) * costs[:, row, COMPUTE] + costs[:, row, COLLECTIVES]

    first = (busy(MICRO_BATCH, 1) + costs[:, MICRO_BATCH, LONE_SENDS]).sum()
    round_trip = (busy(MICRO_BATCH, min(stages, micro_batches)) + costs[:, MICRO_BATCH, SENDS]).sum()
    pace = max(busy(MICRO_BATCH, 1).max(), round_trip / stages)
    return float(first + (micro_batches - 1) * pace + busy(UPDATE, stages).max())
