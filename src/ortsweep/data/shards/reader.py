"""Random access to the samples in a folder of shards, through memory maps."""

import array
import functools
import mmap
from collections.abc import Callable, Collection, Hashable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from ortsweep.data.shards import pb
from ortsweep.data.shards.pb import Batch, Feature
from ortsweep.errors import UserError
from ortsweep.store.sources import shard_files

_SCAN_BYTES = 1 << 20
_MOST_OPEN_MAPS = 256  # each holds a file descriptor, and 1,024 is a common limit
_MOST_OUTLINES = 4096

Result = TypeVar("Result")


class _Mapped:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as stream:
            self.map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        self.content = memoryview(self.map)  # its slices are not copies, however long a damaged length says they are
        self.tensors: dict[str, np.ndarray] = {}  # views of a regular shard, with a row for each sample


class _Shard:
    """One file. It is regular if its samples differ only in their values; it is then read as a table of bytes."""

    def __init__(self, path: Path, open_map: Callable[[Path], _Mapped]) -> None:
        self.path = path
        self._open_map = open_map
        self._sample_bytes = self._end_of_sample(0)
        self.features = self._parsed(pb.describe, 0, self._sample_bytes)
        # The first offset at which each combination of names, types and shapes occurs.
        self.kinds = {_kind(self.features): 0}
        self._offsets = None if self._is_regular() else self._index()
        size = len(open_map(path).content)
        self.samples = size // self._sample_bytes if self._offsets is None else len(self._offsets) - 1

    def _parsed(self, parse: Callable[[pb.Bytes], Result], start: int, end: int) -> Result:
        try:
            return parse(self._open_map(self.path).content[start:end])
        except pb.MalformedError as error:
            raise self._damaged(start, str(error)) from None

    def _damaged(self, offset: int, cause: str) -> UserError:
        return UserError(
            f"{self.path}: the sample at byte {offset} is damaged: {cause}. Write or copy the shard again."
        )

    def _end_of_sample(self, start: int) -> int:
        content, body = self._open_map(self.path).content, start + pb.LENGTH.size
        if body > len(content) or (end := body + pb.LENGTH.unpack_from(content, start)[0]) > len(content):
            raise self._damaged(start, "it runs past the end of the file")
        if end == body:
            raise self._damaged(start, "it has no features")
        return int(end)

    def _is_regular(self) -> bool:
        spans = [feature.span for feature in self.features.values() if feature.span]
        if len(spans) < len(self.features):
            return False
        starts, ends = [0, *(span.stop for span in spans)], [*(span.start for span in spans), self._sample_bytes]
        framing = np.concatenate([np.arange(start, end) for start, end in zip(starts, ends, strict=True)])
        mapped = self._open_map(self.path)
        samples, rest = divmod(len(mapped.content), self._sample_bytes)
        table = np.ndarray((samples, self._sample_bytes), np.uint8, mapped.content)
        step = max(1, _SCAN_BYTES // self._sample_bytes)
        for first in range(0, samples, step):
            differs = (table[first : first + step, framing] != table[0, framing]).any(1)
            mapped.map.madvise(mmap.MADV_DONTNEED)  # the scan must not leave the whole file resident
            if differs.any():
                self._check((first + int(differs.argmax())) * self._sample_bytes)
                return False
        if rest:
            self._check(samples * self._sample_bytes)
        return not rest

    def _check(self, start: int) -> None:
        """Damage after a long regular run is reported without parsing that run."""
        self._parsed(pb.describe, start, self._end_of_sample(start))

    def _index(self) -> np.ndarray:
        """Also checks each sample, so that a damaged one does not end a trial after hours."""
        mapped, offsets = self._open_map(self.path), array.array("q", [0])
        sound: set[Hashable] = set()
        while (start := offsets[-1]) < len(mapped.content):
            offsets.append(end := self._end_of_sample(start))
            if (outline := self._parsed(pb.outline, start, end)) not in sound:
                kind = _kind(self._parsed(pb.describe, start, end))
                if len(sound) < _MOST_OUTLINES:
                    sound.add(outline)
                    self.kinds.setdefault(kind, start)
            if start // _SCAN_BYTES != end // _SCAN_BYTES:
                mapped.map.madvise(mmap.MADV_DONTNEED)
        return np.frombuffer(offsets, np.int64)

    def read(self, rows: np.ndarray, wanted: Mapping[str, Feature]) -> Batch:
        if self._offsets is None:
            mapped = self._open_map(self.path)
            for name in wanted.keys() - mapped.tensors.keys():
                mapped.tensors[name] = self._view(mapped, self.features[name])
            return {name: mapped.tensors[name][rows] for name in wanted}
        batch = _empty(len(rows), wanted)
        for place, row in enumerate(rows):
            start, end = self._offsets[row : row + 2]
            sample = self._parsed(pb.decode, start, end)
            self.require({name: Feature(each.dtype, each.shape) for name, each in sample.items()}, wanted, start)
            for name, values in batch.items():
                values[place] = sample[name]
        return batch

    def _view(self, mapped: _Mapped, feature: Feature) -> np.ndarray:
        table = np.ndarray((self.samples, self._sample_bytes), np.uint8, mapped.content)
        return table[:, feature.span].view(feature.dtype).reshape(self.samples, *feature.shape)

    def require(self, found: Mapping[str, Feature], wanted: Mapping[str, Feature], offset: int) -> None:
        for name, feature in wanted.items():
            if name not in found or (found[name].dtype, found[name].shape) != (feature.dtype, feature.shape):
                raise UserError(
                    f"{self.path}: '{name}' is {found.get(name, 'missing')} in the sample at byte {offset}, but "
                    f"{feature} in the first sample. Pad or convert samples to be alike."
                )


def _kind(features: Mapping[str, Feature]) -> frozenset[tuple[str, Feature]]:
    return frozenset((name, Feature(feature.dtype, feature.shape)) for name, feature in features.items())


def _empty(samples: int, features: Mapping[str, Feature]) -> Batch:
    return {name: np.empty((samples, *feature.shape), feature.dtype) for name, feature in features.items()}


class Shards:
    """The samples of a folder's shards, numbered in file order. The first sample defines the features."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        open_map = functools.lru_cache(_MOST_OPEN_MAPS)(_Mapped)
        self._shards = [_Shard(path, open_map) for path in shard_files(folder) if path.stat().st_size]
        if not self._shards:
            raise UserError(f"{folder} holds no samples. Put .pb shards there.")
        self.features = self._shards[0].features
        self._starts = np.cumsum([0, *(shard.samples for shard in self._shards)])
        self._alike: dict[tuple[str, ...], dict[str, Feature]] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _checked(self, names: tuple[str, ...]) -> dict[str, Feature]:
        """Only the features that are read must be alike throughout, and the first batch finds out if they are."""
        if names not in self._alike:
            wanted = {name: self.features[name] for name in names}
            for shard in self._shards:
                for kind, offset in shard.kinds.items():
                    shard.require(dict(kind), wanted, offset)
            self._alike[names] = wanted
        return self._alike[names]

    def read(self, indices: np.ndarray, names: Collection[str]) -> Batch:
        wanted = self._checked(tuple(names))
        if len(self._shards) == 1:
            return self._shards[0].read(indices, wanted)
        batch, owners = _empty(len(indices), wanted), self._starts.searchsorted(indices, side="right") - 1
        rows = indices - self._starts[owners]
        for owner in set(owners.tolist()):
            (places,) = (owners == owner).nonzero()
            for name, values in self._shards[owner].read(rows[places], wanted).items():
                batch[name][places] = values
        return batch
