"""What a reader is given and what it returns."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ortsweep import stages
from ortsweep.data.shards.pb import Batch
from ortsweep.logs import progress

CHUNK_VALUES = 1 << 18
FEATURES, IMAGES = "features", "images"
_SECONDS_BETWEEN_LINES = 5

Files = Mapping[str, Sequence[Path]]
Item = TypeVar("Item")
Result = TypeVar("Result")


class SampleRange(NamedTuple):
    """A run of samples that one thread reads, such as a file. It may be read more than once."""

    samples: int
    chunks: Callable[[], Iterable[Batch]]


class SampleSize(NamedTuple):
    """What a sample takes in a shard, where settings can make that far more than it takes in its file."""

    bytes: int
    remedy: str

    @classmethod
    def of_images(cls, shape: Sequence[int]) -> "SampleSize":
        return cls(4 * math.prod(shape), "Choose a smaller `data.image_size`.")


@dataclass
class Source:
    """What a reader returns: how many samples there are and how to read them, but not yet their values."""

    sample_ranges: dict[str, list[SampleRange]]  # for each part that is given
    facts: dict[str, Any] = field(default_factory=dict)  # what a user of the model needs: classes, columns, vocabulary
    strata: np.ndarray | None = None  # the label of each sample of `train`, if it has exactly one
    is_split: bool = False  # by the reader, which does that for text
    # For each tensor that can be standardized, which values are. Along an axis of length 1 they share their scale.
    scalable: dict[str, np.ndarray] = field(default_factory=dict)
    size: SampleSize | None = None
    # With more than 1, each tensor has a second axis of so many texts. They are stored as consecutive samples.
    together: int = 1
    # The tensors whose last axis may be shorter than `data.context`, with the value that fills it up.
    fillers: dict[str, int] = field(default_factory=dict)
    targets: tuple[str, ...] = ()  # those of them that go up to `data.target_context` instead

    def mapped(self, change: Callable[[Batch], Batch]) -> "Source":
        """Returns the source with each chunk of samples changed as it is read."""

        def changed(each: SampleRange) -> SampleRange:
            return SampleRange(each.samples, lambda: map(change, each.chunks()))

        return replace(self, sample_ranges={part: list(map(changed, x)) for part, x in self.sample_ranges.items()})


def length_of(batch: Batch) -> int:
    """Returns the number of samples in a batch."""
    return len(next(iter(batch.values())))


def steps(samples: int, values_in_each: int) -> Iterator[slice]:
    """Cuts a run of samples into chunks."""
    step = max(1, CHUNK_VALUES // max(1, values_in_each))
    return (slice(first, min(first + step, samples)) for first in range(0, samples, step))


class Workers:
    """Threads that go through files and show their progress. Arrow, numpy, Pillow and zlib release Python's lock."""

    def __init__(self, name: str, threads: int, scratch: Path) -> None:
        self.scratch = scratch
        self._name, self._threads = name, threads
        self._lock, self._failed = threading.Lock(), False
        self._activity, self._done, self._total = "", 0, 0
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def map(
        self, activity: str, task: Callable[[Item], Result], items: Mapping[str, Sequence[Item]], total: int = 0
    ) -> dict[str, list[Result]]:
        """Runs `task` on all items in threads, and returns the results in the items' arrangement.

        Of several errors, that of the first item is raised.
        """
        self._activity, self._done, self._total = activity, 0, total
        context = copy_context()  # a new thread would not know `data.encoding`
        with ThreadPoolExecutor(self._threads) as pool:
            try:
                results = {part: pool.map(lambda x: context.copy().run(task, x), each) for part, each in items.items()}
                return {part: list(each) for part, each in results.items()}
            except BaseException:
                self._failed = True
                pool.shutdown(cancel_futures=True)
                raise

    def advance(self, count: int) -> None:
        """Counts progress. A task calls this after each chunk, and ends here if another has failed."""
        if self._failed:
            raise CancelledError
        with self._lock:
            self._done += count
            stages.reached(self._done, self._total)
            if time.monotonic() >= self._next_line:
                self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
                of_total = f" of {self._total:,}" if self._total else ""
                progress.info("%s: %s%s %s", self._name, f"{self._done:,}", of_total, self._activity)
