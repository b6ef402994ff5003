"""Decides how many trials share a GPU, and how many threads a trial has on a CPU, from the speeds that they report."""

import statistics
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from ortsweep.jobs.workers.needs import Needs
from ortsweep.training.pace import Pace

MOST_LANES = 6  # torch has 32 streams on a device, and a trial takes up to 4
_LEAST_GAIN = 1.05
_LEAST_REPORTS, _MOST_REPORTS = 5, 50
_SHARE_OF_MEMORY = 0.85  # that the predictions may add up to


@dataclass(eq=False)
class Seat:
    """A job that runs."""

    needs: Needs
    started: float
    threads: int
    pace: Pace | None = None
    has_trained: bool = False  # and only writes its results, which leaves the device to others

    @property
    def is_training(self) -> bool:
        return self.needs.trains and not self.has_trained


class Seating:
    """`cores` are those that trials on the CPU may spread over. `gpu_bytes` is a GPU's memory, if that is known."""

    def __init__(self, cores: int, gpu_bytes: int | None, most_lanes: int = MOST_LANES) -> None:
        self._cores, self._gpu_bytes, self._most_lanes = cores, gpu_bytes, min(most_lanes, MOST_LANES)
        # An update's seconds, by the kind of trial and by the trials on its GPU or its threads on the CPU.
        self._seconds: dict[tuple[str, int], deque[float]] = defaultdict(partial(deque, maxlen=_MOST_REPORTS))
        self._seconds_to_start: dict[str, float] = {}  # of the first trial of a kind, which had to warm up
        self._updates: dict[str, int] = {}

    def note(self, seat: Seat, pace: Pace | None, on_its_device: Collection[Seat], now: float) -> None:
        """Takes a trial's report. Its first says how long it took to start, and nothing of its speed."""
        kind, is_first = seat.needs.kind, seat.pace is None
        seat.pace, seat.has_trained = pace, pace is None
        training = [each for each in on_its_device if each.is_training]
        if pace and is_first:
            self._seconds_to_start.setdefault(kind, now - seat.started)
            self._updates[kind] = pace.updates_left + 1
        elif pace and not seat.needs.on_gpu:
            self._seconds[kind, pace.threads or 0].append(pace.seconds)
        elif pace and all(each.pace for each in training):
            self._seconds[kind, len(training)].append(pace.seconds)

    def admits(self, needs: Needs, seated: Sequence[Seat], waiting: int, warm_lanes: int) -> bool:
        """Whether a job may join those on a GPU. That has had `warm_lanes` trials at once, and `waiting` ones wait."""
        if not seated:
            return True
        needed = needs.gpu_bytes + sum(each.needs.gpu_bytes for each in seated)
        if len(seated) >= MOST_LANES or (self._gpu_bytes and needed > _SHARE_OF_MEMORY * self._gpu_bytes):
            return False
        if not needs.trains:
            return True
        trials, kinds = sum(x.needs.trains for x in seated), [x.needs.kind for x in seated if x.is_training]
        if len(kinds) >= self._most_lanes or (trials >= warm_lanes and not self._repays_a_lane(seated, waiting)):
            return False
        if not kinds:
            return True
        if (gain := self._gain_of_trials(kinds, len(kinds) + 1)) is not None:
            return gain >= _LEAST_GAIN
        last_gain = self._gain_of_trials(kinds, len(kinds))
        is_measured = all(self._median(kind, len(kinds)) for kind in kinds)
        return is_measured and (last_gain is None or last_gain >= _LEAST_GAIN)

    def threads_for(self, seat: Seat, seated: Collection[Seat]) -> int:
        """A trial on the CPU gets a share of the cores that no job has, unless those have not made it faster."""
        own, takers = seat.needs.threads, [each for each in seated if each.pace and each.pace.threads]
        if seat not in takers or seat.needs.on_gpu:
            return own
        idle = max(self._cores - sum(each.needs.threads for each in seated), 0)
        threads = own + len(range(takers.index(seat), idle, len(takers)))
        without, with_more = (self._median(seat.needs.kind, each) for each in (own, threads))
        return own if not without or (with_more and without / with_more < _LEAST_GAIN) else threads

    def _repays_a_lane(self, seated: Sequence[Seat], waiting: int) -> bool:
        """A further trial at once must warm up, which is not worth it for a little work."""
        kind = next((each.needs.kind for each in seated if each.needs.trains), None)
        if kind is None:
            return True
        seconds = self._median(kind, 1)
        return bool(seconds and waiting * self._updates[kind] * seconds >= 2 * self._seconds_to_start[kind])

    def _gain_of_trials(self, kinds: Sequence[str], trials: int) -> float | None:
        """How many times as many updates so many trials make as one fewer do, if that has been measured."""
        pairs = [(self._median(kind, trials - 1), self._median(kind, trials)) for kind in kinds]
        slowing = [more / fewer for fewer, more in pairs if fewer and more]
        return trials / (trials - 1) / statistics.fmean(slowing) if slowing else None

    def _median(self, kind: str, level: int) -> float | None:
        seconds = self._seconds.get((kind, level), ())
        return statistics.median(seconds) if len(seconds) >= _LEAST_REPORTS else None
