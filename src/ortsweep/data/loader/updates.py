"""What one rank reads for each update. Small batches are read many at once, which spreads numpy's fixed costs."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ortsweep.data.loader.feed import LABELS, Feed
from ortsweep.data.loader.order import SampleOrder
from ortsweep.data.loader.randomness import dropout_keys
from ortsweep.data.loader.regrouping import MicroBatch, Regrouping
from ortsweep.data.loader.transform import Transform
from ortsweep.data.shards.pb import Batch
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.inputs import Input
from ortsweep.machine import require_memory

_BYTES_AT_ONCE = 1 << 20
_BYTES_OF_A_POSITION = 40  # each rank holds every sample's index, place and dropout key for the whole global batch


class Update(NamedTuple):
    """The data of one weight update, as one rank needs it."""

    number: int  # from 1
    samples: np.ndarray  # of the global batch
    counted_labels: float  # among them, each with its class's weight
    dropout_keys: np.ndarray  # for each of them
    micro_batches: Sequence[MicroBatch]  # this rank's
    read_ahead: dict[int, Batch]  # the samples of some of those


class Updates:
    """The data of each weight update of a trial, looked up by the update's number."""

    def __init__(
        self,
        shards: Shards,
        inputs: Sequence[Input],
        divisor: Callable[[Batch], float],
        order: SampleOrder,
        seed: int,
        micro_batches: Sequence[MicroBatch],
        regrouping: Regrouping | None = None,
        transform: Transform | None = None,
        given: Mapping[str, float | np.ndarray] | None = None,
    ) -> None:
        """This rank has the same `micro_batches` in every update, unless a `regrouping` plans them anew."""
        self._divisor, self._order, self._seed = divisor, order, seed
        self._micro_batches, self._regrouping, self._transform = micro_batches, regrouping, transform
        self._feed = Feed(shards, inputs, given)
        for_planning = {LABELS, *(regrouping.lengths.padding if regrouping else ())}
        self._planning_feed = Feed(shards, [each for each in inputs if each.name in for_planning] or inputs)
        samples = _BYTES_AT_ONCE // max(_sample_bytes(shards, inputs), 1)
        self._at_once = 0 if transform else samples // len(order.indices(1))  # whole updates
        self._micro_batches_at_once = max(samples // len(micro_batches[0].positions), 1)
        positions = [each.positions for each in micro_batches]
        self._is_one_piece = not regrouping and np.array_equal(positions, [np.arange(len(order.indices(1)))])
        self._ready: dict[int, Update] = {}

    def __getitem__(self, update: int) -> Update:
        if update not in self._ready:
            updates = range(update, update + max(self._at_once, 1))
            self._ready = dict(zip(updates, self._read(updates), strict=True))
        return self._ready[update]

    def micro_batch(self, update: Update, number: int) -> Batch:
        """Returns one of this rank's. With a transform it changes nothing here, and so may run in any thread."""
        if self._transform:
            positions = update.micro_batches[number].positions
            return self._transform(lambda places: self._feed.batch(update.samples[places]), update.number, positions)
        if number not in update.read_ahead:
            places = [each.positions for each in update.micro_batches[number : number + self._micro_batches_at_once]]
            batches = _cut(self._feed.batch(update.samples[np.concatenate(places)]), map(len, places))
            update.read_ahead.update(enumerate(batches, number))
        return update.read_ahead.pop(number)

    def _read(self, updates: range) -> list[Update]:
        samples = np.array([self._order.indices(update) for update in updates])
        keys = dropout_keys(self._seed, np.array(updates)[:, np.newaxis], np.arange(samples.shape[1]))
        feed = self._feed if self._at_once else self._planning_feed
        whole = _cut(feed.batch(samples.ravel()), map(len, samples))
        counts = map(self._divisor, whole)
        plans = [self._regrouping.plan(batch) if self._regrouping else self._micro_batches for batch in whole]
        return list(map(Update, updates, samples, counts, keys, plans, map(self._own, whole, plans)))

    def _own(self, whole: Batch, micro_batches: Sequence[MicroBatch]) -> dict[int, Batch]:
        if not self._at_once:  # then only what the plan needs has been read
            return {}
        if self._is_one_piece:
            return {0: whole}
        return dict(enumerate({name: x[each.positions] for name, x in whole.items()} for each in micro_batches))


def require_room_for_batches(shards: Shards, inputs: Sequence[Input], batch_size: int, global_batch_size: int) -> None:
    """Raises OutOfMemory if an update's data alone is more than the machine holds."""
    require_memory(
        global_batch_size * _BYTES_OF_A_POSITION + batch_size * _sample_bytes(shards, inputs),
        f"Reading {global_batch_size:,} samples for an update, {batch_size:,} at a time,",
        "Lower `batch_size` or `global_batch_size`.",
    )


def _sample_bytes(shards: Shards, inputs: Sequence[Input]) -> int:
    features = (shards.features[each.feature] for each in inputs if each.feature)
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in features)


def _cut(batch: Batch, sizes: Iterable[int]) -> list[Batch]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [{name: values[first:end] for name, values in batch.items()} for first, end in edges]
