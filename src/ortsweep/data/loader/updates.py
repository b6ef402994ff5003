"""What one rank reads for each update. Small batches are read many at once, which spreads numpy's fixed costs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortsweep.data.loader.feed import LABELS, Feed, Input, counted_labels
from ortsweep.data.loader.order import SampleOrder
from ortsweep.data.loader.randomness import dropout_keys
from ortsweep.data.shards.pb import Batch
from ortsweep.data.shards.reader import Shards
from ortsweep.machine import require_memory

_BYTES_AT_ONCE = 1 << 20
_BYTES_OF_A_POSITION = 40  # each rank holds every sample's index, place and dropout key for the whole global batch


class Update(NamedTuple):
    """The data of one weight update, as one rank needs it."""

    samples: np.ndarray  # of the global batch
    counted_labels: int  # among them
    dropout_keys: np.ndarray  # for each of them
    micro_batches: dict[int, Batch]  # those that have been read ahead


class Updates:
    """The data of each weight update of a trial, looked up by the update's number."""

    def __init__(
        self,
        shards: Shards,
        inputs: Sequence[Input],
        loss: str,
        order: SampleOrder,
        seed: int,
        positions: Sequence[np.ndarray],
    ) -> None:
        """`positions` holds the places in the global batch of each of this rank's micro-batches."""
        self._loss, self._order, self._seed, self._positions = loss, order, seed, np.array(positions)
        self._feed = Feed(shards, inputs)
        self._label_feed = Feed(shards, [each for each in inputs if each.name == LABELS] or inputs)
        samples = _BYTES_AT_ONCE // max(_sample_bytes(shards, inputs), 1)
        self._at_once = samples // len(order.indices(1))  # whole updates
        self._micro_batches_at_once = max(samples // len(positions[0]), 1)
        self._is_one_piece = np.array_equal(positions, [np.arange(len(order.indices(1)))])
        self._ready: dict[int, Update] = {}

    def __getitem__(self, update: int) -> Update:
        if update not in self._ready:
            updates = range(update, update + max(self._at_once, 1))
            self._ready = dict(zip(updates, self._read(updates), strict=True))
        return self._ready[update]

    def micro_batch(self, update: Update, number: int) -> Batch:
        if number not in update.micro_batches:
            places = self._positions[number : number + self._micro_batches_at_once]
            batches = _cut(self._feed.batch(update.samples[places.ravel()]), len(places))
            update.micro_batches.update(enumerate(batches, number))
        return update.micro_batches.pop(number)

    def _read(self, updates: range) -> list[Update]:
        samples = np.array([self._order.indices(update) for update in updates])
        keys = dropout_keys(self._seed, np.array(updates)[:, np.newaxis], np.arange(samples.shape[1]))
        whole = _cut((self._feed if self._at_once else self._label_feed).batch(samples.ravel()), len(updates))
        counts = [counted_labels(self._loss, batch) for batch in whole]
        return list(map(Update, samples, counts, keys, map(self._own, whole)))

    def _own(self, whole: Batch) -> dict[int, Batch]:
        if not self._at_once:  # then only the labels have been read
            return {}
        if self._is_one_piece:
            return {0: whole}
        return dict(enumerate({name: values[places] for name, values in whole.items()} for places in self._positions))


def require_room_for_batches(shards: Shards, inputs: Sequence[Input], batch_size: int, global_batch_size: int) -> None:
    """Raises OutOfMemory if an update's data alone is more than the machine holds."""
    require_memory(
        global_batch_size * _BYTES_OF_A_POSITION + batch_size * _sample_bytes(shards, inputs),
        f"Reading {global_batch_size:,} samples for an update, {batch_size:,} at a time,",
        "Lower `batch_size` or `global_batch_size`.",
    )


def _sample_bytes(shards: Shards, inputs: Sequence[Input]) -> int:
    features = (shards.features[each.feature] for each in inputs)
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in features)


def _cut(batch: Batch, parts: int) -> list[Batch]:
    tables = [values.reshape(parts, -1, *values.shape[1:]) for values in batch.values()]
    return [dict(zip(batch, each, strict=True)) for each in zip(*tables, strict=True)]
