"""Which samples of `data.train` are held out for validation and for the test."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ortsweep.config.data import PARTS, Data, held_share
from ortsweep.data.loader.randomness import Stream, hashed
from ortsweep.data.readers.source import SampleRange, Source, Workers, length_of
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError

_BLOCK = 1 << 21  # samples that are stratified together. Sorting all at once would take 32 bytes for each


class Assignment(NamedTuple):
    """A range of samples, and for each whether it trains, validates or tests."""

    sample_range: SampleRange
    owners: np.ndarray  # each one's place in PARTS
    starts: dict[str, int]  # how many samples the pieces before it give to each part

    def chunks(self, workers: Workers) -> Iterator[tuple[str, Batch]]:
        done = 0
        for chunk in self.sample_range.chunks():
            owners, done = self.owners[done : done + length_of(chunk)], done + length_of(chunk)
            if done > self.sample_range.samples:
                break
            for number, part in enumerate(PARTS):
                if (chosen := owners == number).any():
                    yield part, chunk if chosen.all() else {name: values[chosen] for name, values in chunk.items()}
            workers.advance(len(owners))
        if done != self.sample_range.samples:
            raise UserError("A data file changed while it was converted. Run again once it is complete.")


def assign_samples(source: Source, data: Data) -> list[Assignment]:
    """Decides for every sample of the source whether it trains, validates or tests, and at which position."""
    assignments, starts = [], dict.fromkeys(PARTS, 0)
    for part, sample_ranges in source.sample_ranges.items():
        samples = sum(sample_range.samples for sample_range in sample_ranges)
        if part == "train" and not source.is_split:
            rest = held_out(samples, source.strata, data)
        else:
            rest = np.full(samples, PARTS.index(part), np.uint8)
        for sample_range in sample_ranges:
            owners, rest = np.split(rest, [sample_range.samples])
            assignments.append(Assignment(sample_range, owners, starts))
            starts = {name: starts[name] + int((owners == number).sum()) for number, name in enumerate(PARTS)}
    return assignments


def held_out(samples: int, labels: np.ndarray | None, data: Data) -> np.ndarray:
    """Each sample's place in PARTS. Held-out ones are evenly spaced, in an order by label and otherwise random."""
    owners = np.zeros(samples, np.uint8)
    for start in range(0, samples, _BLOCK):
        end = min(start + _BLOCK, samples)
        order = start + np.argsort(hashed(Stream.SPLIT, data.split_seed, np.arange(start, end)))
        if labels is not None:
            order = order[np.argsort(labels[order], kind="stable")]
        for part in ("test", "validation"):  # so that the test set is the same with and without the other
            share = held_share(data, part)
            if count := min(round(end * share) - round(start * share), len(order)):
                offset = int(hashed(Stream.SPLIT, data.split_seed)[0] % np.uint64(len(order)))
                places = (np.arange(count) * len(order) + offset) // count
                owners[order[places]] = PARTS.index(part)
                order = np.delete(order, places)
    return owners


def stretches(length: int, data: Data) -> dict[str, tuple[int, int]]:
    """The start and end of each part within a training text."""
    test, validation = held_share(data, "test"), held_share(data, "validation")
    cuts = [0, int(length * (1 - test - validation)), int(length * (1 - test)), length]
    return {part: (cuts[i], cuts[i + 1]) for i, part in enumerate(PARTS) if i == 0 or held_share(data, part)}
