"""Weights that stay in safetensors files, in 32, 16 or 4 bits. A file is mapped for as long as a part is in use."""

import json
import math
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ortsweep.errors import UserError
from ortsweep.files import atomically
from ortsweep.ir import four_bits
from ortsweep.ir.four_bits import Packed
from ortsweep.ir.tensor_index import Entry, header_for, index_of
from ortsweep.machine import in_threads

FOUR_BITS = "4 bits"
FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_DTYPES = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F16": np.float16, "U8": np.uint8}
# bitsandbytes stores these beside the codes, under the weight's name and that ending.
_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_SCALES, _TABLE, _NESTED_SCALES, _NESTED_TABLE = ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"
PARTS_OF_FOUR_BITS = (*_STATES, _SCALES, _TABLE, _NESTED_SCALES, _NESTED_TABLE)
_AT_ONCE = 2**21  # elements

_mapped = weakref.WeakValueDictionary[tuple[int, ...], np.memmap]()


class Stored(NamedTuple):
    """A tensor of a file, or the transpose of a matrix in 4 bits."""

    file: Path
    name: str
    is_transposed: bool = False

    @property
    def kind(self) -> str | None:
        """One of FLOAT_TYPES' values, or FOUR_BITS. None for a tensor of any other type."""
        return FOUR_BITS if self._state() else FLOAT_TYPES.get(index_of(self.file)[self.name].dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = state["shape"] if (state := self._state()) else index_of(self.file)[self.name].shape
        return tuple(shape[:: -1 if self.is_transposed else 1])

    def parts(self) -> list[tuple[Path, str]]:
        """Returns the file and the name of each tensor from which its values follow."""
        return [place for ending in ("", *PARTS_OF_FOUR_BITS) if (place := self._place(ending))]

    def raw(self, ending: str = "") -> np.ndarray:
        """Returns the mapped tensor in its own type, read-only."""
        if not (place := self._place(ending)):
            raise UserError(f"{self.file} lacks the tensor '{self.name}{ending}'. Download or save it again.")
        return _view(place[0], index_of(place[0])[place[1]])

    def values(self) -> np.ndarray:
        """Returns the tensor in float32. It is the mapped file if that has this type."""
        if self.kind == FOUR_BITS:
            values = self.packed().values()
            return np.ascontiguousarray(values.T) if self.is_transposed else values
        return widened(self.raw())

    def packed(self) -> Packed:
        """Returns a matrix in 4 bits as it is stored, whatever `is_transposed` says."""
        state, scales = self._state(), self.raw(_SCALES)
        assert state, "it is in 4 bits"
        if "nested_offset" in state:  # the scales are quantized in turn
            outer = self.raw(_NESTED_SCALES).repeat(state["nested_blocksize"])[: len(scales)]
            scales = self.raw(_NESTED_TABLE)[scales] * outer + np.float32(state["nested_offset"])
        codes, half = self.raw().reshape(-1).view(np.uint8), state["blocksize"] // 2
        codes = np.pad(codes, (0, missing)) if (missing := len(scales) * half - len(codes)) else codes
        return Packed(codes.reshape(-1, half), scales.reshape(-1, 1), self.raw(_TABLE), tuple(state["shape"]))

    def _state(self) -> dict[str, Any] | None:
        if index_of(self.file)[self.name].shape[1:] != (1,):
            return None
        return next((json.loads(self.raw(each).tobytes()) for each in _STATES if self._place(each)), None)

    def _place(self, ending: str) -> tuple[Path, str] | None:
        """A model's files may be cut between the parts of one weight."""
        name, index = self.name + ending, index_of(self.file)
        if name in index:
            return self.file, name
        is_in_parts = index[self.name].shape[1:] == (1,) and "-of-" in self.file.name
        others = sorted(self.file.parent.glob(f"*-of-{self.file.name.rpartition('-of-')[2]}")) if is_in_parts else ()
        return next(((file, name) for file in others if name in index_of(file)), None)


def _view(file: Path, entry: Entry) -> np.ndarray:
    state, dtype = file.stat(), np.dtype(_DTYPES[entry.dtype])
    if entry.stop - entry.start != dtype.itemsize * math.prod(entry.shape):
        raise UserError(f"{file} is damaged. Download or save it again.")
    if (whole := _mapped.get(key := (state.st_dev, state.st_ino, state.st_size))) is None:
        whole = _mapped[key] = np.memmap(file, np.uint8, "r")
    return np.ndarray(entry.shape, dtype, whole, entry.start)


def widened(narrow: np.ndarray) -> np.ndarray:
    """Returns the values in float32, and the array itself if it has that type."""
    if narrow.dtype == np.float32:
        return narrow
    wide, flat = np.empty(narrow.shape, np.float32), narrow.reshape(-1)

    def widen(first: int) -> None:
        wide.reshape(-1)[first : first + _AT_ONCE] = flat[first : first + _AT_ONCE]

    in_threads(widen, range(0, flat.size, _AT_ONCE))
    return wide


def write_quantized(path: Path, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], np.ndarray]) -> None:
    """Writes matrices of these shapes in NF4, one at a time, with the names that bitsandbytes gives their parts."""
    wide, states = dict[str, tuple[str, tuple[int, ...], int]](), {}
    for name, shape in shapes.items():
        blocks = -(-math.prod(shape) // four_bits.BLOCK)
        state = {"quant_type": "nf4", "blocksize": four_bits.BLOCK, "dtype": "float32", "shape": shape}
        states[name + _STATES[0]] = json.dumps(state).encode()
        wide[name] = "U8", (length := blocks * four_bits.BLOCK // 2, 1), length
        wide[name + _SCALES], wide[name + _TABLE] = ("F32", (blocks,), 4 * blocks), ("F32", (16,), 64)
    with atomically(path) as partial, partial.open("wb") as file:
        file.write(header_for(wide | {name: ("U8", (len(text),), len(text)) for name, text in states.items()}))
        for name in shapes:
            codes, scales, table, _ = four_bits.quantized(read(name))
            file.writelines([codes.data, scales.data, table.data])
        file.writelines(states.values())
