"""How a flat buffer is cut: into buckets that travel, and into the slices that ZeRO's ranks own."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ortsweep.optim.flat import Range
from ortsweep.parallel.backends.base import equal_sizes

_ALIGNMENT = 16  # elements: a slice starts on a cache line, as a tensor does


class Bucket(NamedTuple):
    """Neighbouring tensors, with any padding between them."""

    ranges: tuple[Range, ...]

    @property
    def start(self) -> int:
        return self.ranges[0].offset

    @property
    def stop(self) -> int:
        return self.ranges[-1].offset + self.ranges[-1].length

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def tensors(self) -> list[int]:
        return [span.tensor for span in self.ranges]


def merge(buckets: Sequence[Bucket]) -> Bucket:
    """Returns one bucket with all the ranges of the given ones."""
    return Bucket(tuple(span for bucket in buckets for span in bucket.ranges))


def make_buckets(ranges: Sequence[Range], minimum_elements: int, alone: Collection[int] = ()) -> list[Bucket]:
    """Groups neighbouring tensors into buckets that are sent as one message.

    A bucket closes at `minimum_elements`, and a short last one joins its neighbour. Those `alone` share none.
    """
    for before, after in itertools.pairwise(ranges):
        if after.offset < before.offset + before.length:
            raise ValueError(f"Ranges must be in order and apart, but {after} follows {before}.")
    buckets = []
    for _, neighbours in itertools.groupby(ranges, lambda span: span.tensor if span.tensor in alone else None):
        runs: list[list[Range]] = []
        elements = 0
        for span in neighbours:
            if not runs or elements >= minimum_elements:
                runs.append([])
                elements = 0
            runs[-1].append(span)
            elements += span.length
        if elements < minimum_elements and len(runs) > 1:
            runs[-2:] = [runs[-2] + runs[-1]]
        buckets += [Bucket(tuple(run)) for run in runs]
    return buckets


class OwnedRange(NamedTuple):
    """Elements [first, first + length) of a flattened tensor, which lie at `offset` in their owner's slice."""

    tensor: int
    first: int
    length: int
    offset: int


class ZeroSlices:
    """Divides a flat buffer among the replicas, equally to within a cache line. A slice may cut through a tensor."""

    def __init__(self, elements: int, owners: int) -> None:
        ends = itertools.accumulate(equal_sizes(-(-elements // _ALIGNMENT), owners), initial=0)
        self._bounds = list(itertools.pairwise(min(end * _ALIGNMENT, elements) for end in ends))

    def of(self, owner: int) -> slice:
        return slice(*self._bounds[owner])

    def sizes_within(self, start: int, stop: int) -> list[int]:
        return [max(0, min(stop, high) - max(start, low)) for low, high in self._bounds]

    def parts(self, owner: int, ranges: Sequence[Range]) -> list[OwnedRange]:
        low, high = self._bounds[owner]
        clipped = [(span, max(span.offset, low), min(span.offset + span.length, high)) for span in ranges]
        return [
            OwnedRange(span.tensor, start - span.offset, stop - start, start - low)
            for span, start, stop in clipped
            if start < stop
        ]
