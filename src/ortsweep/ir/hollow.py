"""Hollow initializers, which stand for float32 weights in a graph without holding their values.

A hollow initializer has a name and a shape. It may also have a place: the file and offset where its values lie. Or it
may be a reference, which names a tensor of a safetensors file. Only ortsweep's own exports and artifacts do.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from ortsweep.ir.stored_tensors import PACKED, Stored

FEWEST_ELEMENTS = 1024  # a smaller tensor stays in its graph
_FLOAT32 = np.dtype("<f4")
_TENSOR, _TRANSPOSED = "ortsweep.tensor", "ortsweep.transposed"


def hollow(name: str, shape: Sequence[int]) -> TensorProto:
    """Returns a hollow initializer without a place."""
    return TensorProto(name=name, dims=shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)


def is_hollow(tensor: TensorProto) -> bool:
    """Whether the tensor's values are not in the graph."""
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def can_be_hollow(tensor: TensorProto) -> bool:
    """Whether the tensor is of the type and size that are worth keeping out of a graph."""
    is_large = math.prod(tensor.dims) >= FEWEST_ELEMENTS and min(tensor.dims) > 0
    return tensor.data_type == TensorProto.FLOAT and is_large


def bytes_of(tensor: TensorProto) -> int:
    """Returns the size of a float32 tensor's values."""
    return _FLOAT32.itemsize * int(math.prod(tensor.dims))


def set_place(tensor: TensorProto, file: Path | str, offset: int) -> None:
    """Makes the tensor hollow, with its values at that place. It is written as ONNX's external data."""
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", file), ("offset", offset), ("length", bytes_of(tensor))):
        tensor.external_data.add(key=key, value=str(value))


def place_of(tensor: TensorProto) -> tuple[Path, int]:
    """Returns the file and the offset of a hollow tensor's values."""
    entries = {each.key: each.value for each in tensor.external_data}
    return Path(entries["location"]), int(entries.get("offset", 0))


def refer_to(tensor: TensorProto, stored: Stored) -> None:
    """Makes the tensor a reference."""
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", stored.file), (_TENSOR, stored.name), (_TRANSPOSED, int(stored.is_transposed))):
        tensor.external_data.add(key=key, value=str(value))


def reference_of(tensor: TensorProto) -> Stored | None:
    """Returns what the tensor refers to, if it is a reference."""
    entries = {each.key: each.value for each in tensor.external_data}
    if _TENSOR not in entries:
        return None
    return Stored(Path(entries.get("location", "")), entries[_TENSOR], entries.get(_TRANSPOSED) == "1")


def move_references(tensors: Iterable[TensorProto], new_place: Callable[[Path], Path]) -> None:
    """Gives each reference among the tensors another path to its file."""
    for tensor in tensors:
        if stored := reference_of(tensor):
            refer_to(tensor, stored._replace(file=new_place(stored.file)))


def values_as_stored(tensor: TensorProto) -> np.ndarray:
    """Like `values_of`, but those of a reference to 16 bits come mapped, in that type."""
    stored = reference_of(tensor)
    return stored.raw() if stored and stored.kind not in PACKED else values_of(tensor)


def values_of(tensor: TensorProto) -> np.ndarray:
    """Returns any tensor's values, read-only. A hollow one's are mapped, and take memory only once they are read."""
    if not is_hollow(tensor):
        return numpy_helper.to_array(tensor)
    if stored := reference_of(tensor):
        return stored.values()
    file, offset = place_of(tensor)
    return np.asarray(np.memmap(file, _FLOAT32, "r", offset, tuple(tensor.dims)))


def values_of_all(tensors: Iterable[TensorProto]) -> dict[str, np.ndarray]:
    """Like `values_of`, but maps each file once, since a process may have only so many open.

    What has been read stays in memory for as long as any of the arrays lives.
    """
    files: dict[Path, np.ndarray] = {}
    found = {}
    for tensor in tensors:
        if is_hollow(tensor) and not reference_of(tensor):
            file, offset = place_of(tensor)
            if file not in files:
                files[file] = np.memmap(file, np.uint8, "r")
            found[tensor.name] = np.ndarray(tuple(tensor.dims), _FLOAT32, files[file], offset)
        else:
            found[tensor.name] = values_of(tensor)
    return found


def fill(tensor: TensorProto) -> None:
    """Reads a hollow tensor's values into it."""
    if is_hollow(tensor):
        tensor.raw_data = values_of(tensor).tobytes()
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]
