"""Random access to the samples in a folder of shards, through memory maps."""

import array
import functools
import mmap
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from ortsweep.config.sources import shard_files
from ortsweep.data import pb
from ortsweep.data.pb import Batch, Feature
from ortsweep.errors import UserError

_SCAN_BYTES = 8 << 20
_MOST_OPEN_MAPS = 256  # each holds a file descriptor, and 1,024 is a common limit


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


class _Shard:
    """One file. It is regular if its samples differ only in their values; it is then read as a table of bytes."""

    def __init__(self, path: Path, open_map: Callable[[Path], mmap.mmap]) -> None:
        self.path = path
        self._open_map = open_map
        self._sample_bytes = self._end_of_sample(0)
        try:
            self.features = pb.describe(self._content[: self._sample_bytes])
        except pb.MalformedError as error:
            raise self._damaged(0, str(error)) from None
        self._offsets = None if self._is_regular() else self._index()
        self.samples = len(self._content) // self._sample_bytes if self._offsets is None else len(self._offsets) - 1

    @property
    def _content(self) -> mmap.mmap:
        return self._open_map(self.path)

    def _table(self) -> np.ndarray:
        return np.frombuffer(self._content, np.uint8).reshape(-1, self._sample_bytes)

    def _damaged(self, offset: int, cause: str) -> UserError:
        return UserError(
            f"{self.path}: the sample at byte {offset} is damaged: {cause}. Write or copy the shard again."
        )

    def _end_of_sample(self, start: int) -> int:
        content, body = self._content, start + pb.LENGTH.size
        if body > len(content) or (end := body + pb.LENGTH.unpack_from(content, start)[0]) > len(content):
            raise self._damaged(start, "it runs past the end of the file")
        if end == body:
            raise self._damaged(start, "it has no features")
        return int(end)

    def _is_regular(self) -> bool:
        spans = [feature.span for feature in self.features.values()]
        if None in spans or len(self._content) % self._sample_bytes:
            return False
        is_framing = np.ones(self._sample_bytes, bool)
        for span in spans:
            is_framing[span] = False
        table, framing = self._table(), np.flatnonzero(is_framing)
        step = max(1, _SCAN_BYTES // self._sample_bytes)
        for first in range(0, len(table), step):
            if (table[first : first + step, framing] != table[0, framing]).any():
                return False
            self._content.madvise(mmap.MADV_DONTNEED)  # the scan must not leave the whole file resident
        return True

    def _index(self) -> np.ndarray:
        offsets = array.array("q", [0])
        while offsets[-1] < len(self._content):
            offsets.append(self._end_of_sample(offsets[-1]))
        self._content.madvise(mmap.MADV_DONTNEED)
        return np.frombuffer(offsets, np.int64)

    def read(self, rows: np.ndarray, into: Batch, places: np.ndarray) -> None:
        if self._offsets is None:
            table = self._table()
            for name, values in into.items():
                self._require(name, self.features.get(name), values, 0)
                found = table[rows, self.features[name].span].view(values.dtype).reshape(len(rows), *values.shape[1:])
                if len(rows) == len(values):  # which spares a copy
                    into[name] = found
                else:
                    values[places] = found
            return
        for row, place in zip(rows, places, strict=True):
            start, end = self._offsets[row : row + 2]
            try:
                sample = pb.decode(self._content[start:end])
            except pb.MalformedError as error:
                raise self._damaged(start, str(error)) from None
            for name, values in into.items():
                value = sample.get(name)
                self._require(name, None if value is None else Feature(value.dtype, value.shape), values, start)
                values[place] = value

    def _require(self, name: str, found: Feature | None, batch: np.ndarray, offset: int) -> None:
        if found is None or (found.dtype, found.shape) != (batch.dtype, batch.shape[1:]):
            raise UserError(
                f"{self.path}: '{name}' is {found or 'missing'} in the sample at byte {offset}, but "
                f"{Feature(batch.dtype, batch.shape[1:])} in the first sample. Pad or convert samples to be alike."
            )


class Shards:
    """The samples of a folder's shards, numbered in file order. The first sample defines the features."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        open_map = functools.lru_cache(_MOST_OPEN_MAPS)(_map)
        self._shards = [_Shard(path, open_map) for path in shard_files(folder) if path.stat().st_size]
        if not self._shards:
            raise UserError(f"{folder} holds no samples. Put .pb shards there.")
        self.features = self._shards[0].features
        self._starts = np.cumsum([0, *(shard.samples for shard in self._shards)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: np.ndarray, names: Collection[str]) -> Batch:
        batch = {
            name: np.empty((len(indices), *self.features[name].shape), self.features[name].dtype) for name in names
        }
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        for owner in set(owners.tolist()):
            places = np.flatnonzero(owners == owner)
            self._shards[owner].read(indices[places] - self._starts[owner], batch, places)
        return batch
