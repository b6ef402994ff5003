"""Arrays in NPY, NPZ and IDX files, read a chunk at a time along their first axis."""

import functools
import io
import math
import struct
import tokenize
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ortsweep.data.readers.opening import first_bytes, open_bytes
from ortsweep.errors import UserError

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class StoredArray:
    """An array in a file. Making one reads only its header."""

    def __init__(self, place: str, opener: Callable[[], AbstractContextManager[IO[bytes]]]) -> None:
        self.place, self._open = place, opener
        with opener() as stream:
            try:
                self.shape, self._is_fortran, self.dtype = self._header(stream)
            except (ValueError, TypeError, SyntaxError, struct.error, tokenize.TokenError):
                raise UserError(f"{place} has no header of an NPY or IDX file. Save it with numpy.save.") from None
            self._start, end = stream.tell(), stream.seek(0, io.SEEK_END)
        if self.dtype.hasobject:
            raise UserError(
                f"{place} holds Python objects, which are not loaded. Save it with `.astype(str)` or as numbers."
            )
        if not self.shape or min(self.shape) < 1 or not self.dtype.itemsize:
            raise UserError(f"{place} has the shape {list(self.shape)}. Give it one entry for each sample.")
        # Before anything is allocated by what the header says.
        if end != (expected := self._start + math.prod(self.shape) * self.dtype.itemsize):
            raise UserError(
                f"{place} ends at byte {end}, but {self.dtype} {list(self.shape)} would end at {expected}. "
                "Save or copy it again."
            )

    def _header(self, stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
        zeros, code, axes = struct.unpack(">HBB", stream.read(4))
        self.is_idx = not zeros and code in _IDX_TYPES
        if self.is_idx:
            return struct.unpack(f">{axes}I", stream.read(4 * axes)), False, np.dtype(_IDX_TYPES[code])
        stream.seek(0)
        return (npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0)(stream)

    def __len__(self) -> int:
        return self.shape[0]

    def chunks(self, runs: Iterable[slice]) -> Iterator[np.ndarray]:
        """Yields the values of each run of samples. The runs must follow each other from the first sample."""
        with self._open() as stream:
            stream.read(self._start)
            # In Fortran's order, a sample is spread over the whole file.
            whole = self._take(stream, self.shape[::-1]).T if self._is_fortran else None
            for run in runs:
                yield self._take(stream, (run.stop - run.start, *self.shape[1:])) if whole is None else whole[run]

    def _take(self, stream: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(stream.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


def arrays_in(path: Path) -> dict[str, StoredArray]:
    """An archive's arrays by name, or a file's only array under the empty name."""
    if first_bytes(path, 2) != b"PK":
        return {"": StoredArray(str(path), functools.partial(open_bytes, path))}
    with open_bytes(path) as stream, zipfile.ZipFile(stream) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
    return {
        name: StoredArray(f"{path}: '{name}'", functools.partial(_open_member, path, member))
        for name, member in members.items()
    }


@contextmanager
def _open_member(path: Path, member: str) -> Iterator[IO[bytes]]:
    with open_bytes(path) as stream, zipfile.ZipFile(stream) as archive:
        try:
            opened = archive.open(member)
        except RuntimeError as error:  # it is encrypted, or compressed in an unknown way
            raise zipfile.BadZipFile(error) from None
        with opened:
            yield opened
