"""Weights that stay in safetensors files, in 32, 16, 8 or 4 bits. A file is mapped while a part is in use."""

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
from ortsweep.ir import eight_bits, four_bits
from ortsweep.ir.packed import Packed, codes_in_a_byte
from ortsweep.ir.tensor_index import Entry, header_for, index_of
from ortsweep.machine import in_threads

FOUR_BITS, EIGHT_BITS = "4 bits", "8 bits"
PACKED = (FOUR_BITS, EIGHT_BITS)
FLOAT_TYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
_DTYPES = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F16": np.float16, "U8": np.uint8}
# bitsandbytes stores these beside the codes, under the weight's name and that ending. We store FP8 likewise.
_STATES = {"nf4": ".quant_state.bitsandbytes__nf4", "fp4": ".quant_state.bitsandbytes__fp4", "fp8": ".quant_state.fp8"}
_SCALES, _TABLE, _NESTED_SCALES, _NESTED_TABLE = ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"
PARTS_OF_PACKED = (*_STATES.values(), _SCALES, _TABLE, _NESTED_SCALES, _NESTED_TABLE)
_AT_ONCE = 2**21  # elements

_mapped = weakref.WeakValueDictionary[tuple[int, ...], np.memmap]()


class Stored(NamedTuple):
    """A tensor of a file, or the transpose of a packed matrix."""

    file: Path
    name: str
    is_transposed: bool = False

    @property
    def kind(self) -> str | None:
        """One of FLOAT_TYPES' values, or of PACKED. None for a tensor of any other type."""
        if state := self._state():
            return EIGHT_BITS if state["quant_type"] == "fp8" else FOUR_BITS
        return FLOAT_TYPES.get(index_of(self.file)[self.name].dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = state["shape"] if (state := self._state()) else index_of(self.file)[self.name].shape
        return tuple(shape[:: -1 if self.is_transposed else 1])

    def parts(self) -> list[tuple[Path, str]]:
        """Returns the file and the name of each tensor from which its values follow."""
        return [place for ending in ("", *PARTS_OF_PACKED) if (place := self._place(ending))]

    def raw(self, ending: str = "") -> np.ndarray:
        """Returns the mapped tensor in its own type, read-only."""
        if not (place := self._place(ending)):
            raise UserError(f"{self.file} lacks the tensor '{self.name}{ending}'. Download or save it again.")
        return _view(place[0], index_of(place[0])[place[1]])

    def values(self) -> np.ndarray:
        """Returns the tensor in float32. It is the mapped file if that has this type."""
        if self.kind in PACKED:
            values = self.packed().values()
            return np.ascontiguousarray(values.T) if self.is_transposed else values
        return widened(self.raw())

    def packed(self) -> Packed:
        """Returns a matrix in 4 or 8 bits as it is stored, whatever `is_transposed` says."""
        state, scales = self._state(), self.raw(_SCALES)
        assert state, "it is packed"
        if "nested_offset" in state:  # the scales are quantized in turn
            outer = self.raw(_NESTED_SCALES).repeat(state["nested_blocksize"])[: len(scales)]
            scales = self.raw(_NESTED_TABLE)[scales] * outer + np.float32(state["nested_offset"])
        codes, table = self.raw().reshape(-1).view(np.uint8), self.raw(_TABLE)
        length = len(scales) * state["blocksize"] // codes_in_a_byte(table)
        codes = np.pad(codes, (0, length - len(codes))) if len(codes) < length else codes[:length]
        return Packed(codes.reshape(len(scales), -1), scales.reshape(-1, 1), table, tuple(state["shape"]))

    def _state(self) -> dict[str, Any] | None:
        if index_of(self.file)[self.name].shape[1:] != (1,):
            return None
        return next((json.loads(self.raw(each).tobytes()) for each in _STATES.values() if self._place(each)), None)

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


def write_quantized(
    path: Path, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], np.ndarray], quantization: str
) -> None:
    """Writes matrices of these shapes in "nf4" or "fp8", one at a time, with bitsandbytes' names for their parts."""
    is_fp8, wide, states = quantization == "fp8", dict[str, tuple[str, tuple[int, ...], int]](), {}
    quantized, table = (eight_bits.quantized, eight_bits.E4M3) if is_fp8 else (four_bits.quantized, four_bits.NF4)
    for name, shape in shapes.items():
        blocks = -(-math.prod(shape) // (block := shape[1] if is_fp8 else four_bits.BLOCK))
        state = {"quant_type": quantization, "blocksize": block, "dtype": "float32", "shape": shape}
        states[name + _STATES[quantization]] = json.dumps(state).encode()
        length = blocks * block // codes_in_a_byte(table)
        length += -length % 4  # which aligns the scales
        wide[name], wide[name + _SCALES] = ("U8", (length, 1), length), ("F32", (blocks,), 4 * blocks)
        wide[name + _TABLE] = "F32", table.shape, table.nbytes
    with atomically(path) as partial, partial.open("wb") as file:
        file.write(header_for(wide | {name: ("U8", (len(text),), len(text)) for name, text in states.items()}))
        for name in shapes:
            codes, scales, *_ = quantized(read(name))
            file.writelines([codes.data, bytes(-codes.size % 4), scales.data, table.data])
        file.writelines(states.values())
