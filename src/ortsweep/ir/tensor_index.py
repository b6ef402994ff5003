"""The index at the start of a safetensors file. The Snakefile reads it too, so this imports nothing heavy."""

import json
from pathlib import Path
from typing import NamedTuple

from ortsweep.errors import UserError
from ortsweep.files import read_once

_LARGEST_INDEX = 100_000_000  # bytes, as the format has it


class Entry(NamedTuple):
    """Where one tensor lies in the file."""

    dtype: str  # such as BF16
    shape: tuple[int, ...]
    start: int
    stop: int


def index_of(file: Path) -> dict[str, Entry]:
    """Returns the file's tensors by name. Raises UserError if it is missing, damaged or cut short."""
    try:
        return read_once(_read, file)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}. Restore it, or run the sweep again.") from None


def _read(file: Path) -> dict[str, Entry]:
    damaged = UserError(f"{file} is cut short, or no safetensors file. Download or save it again.")
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        text = stream.read(min(length, _LARGEST_INDEX))
    try:
        listed = {name: each for name, each in json.loads(text).items() if name != "__metadata__"}
        index = {
            name: Entry(each["dtype"], tuple(each["shape"]), *(8 + length + end for end in each["data_offsets"]))
            for name, each in listed.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        raise damaged from None
    size = file.stat().st_size
    if not all(8 + length <= each.start <= each.stop <= size for each in index.values()):
        raise damaged
    return index


def header_for(tensors: dict[str, tuple[str, tuple[int, ...], int]]) -> bytes:
    """Returns the start of a file in which tensors of these types, shapes and lengths in bytes follow in order."""
    listed, end = {}, 0
    for name, (dtype, shape, length) in tensors.items():
        listed[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + length]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **listed}).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text
