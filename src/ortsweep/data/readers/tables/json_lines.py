"""JSON Lines. A list becomes the columns `name.0`, `name.1`..., and an object `name.key`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ortsweep.data.readers.opening import TextFile
from ortsweep.data.readers.tables.table import Rows, Table
from ortsweep.errors import UserError

AROUND_A_LINE = "\ufeff\x1a \t\n"  # what editors, and files that were joined, leave there
_MOST_CHARACTERS = 4 << 20  # in a chunk


class JsonLines(Table):
    """A file with one JSON object on each line, as a table with a column for each key."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, TextFile(path)
        # Any line may bring a new key.
        self._keys = list({key: None for _, _, record in self._records() for key in record})
        if not self._keys:
            raise UserError(f"{path} is empty. Give one JSON object on each line.")
        super().__init__(path, self._keys)

    def _records(self) -> Iterator[tuple[int, int, dict[str, str | None]]]:
        """Each line's number, length and cells. Numbers stay text, so that they are read as a CSV file's are."""
        decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=_constant, object_pairs_hook=tuple)
        with self._file.open() as text:
            for number, line in enumerate(text, 1):
                if not (line := line.strip(AROUND_A_LINE)):
                    continue
                try:
                    if not line.startswith("{"):
                        raise ValueError("it does not start with {")
                    cells = _flattened(decoder.decode(line), "", {})
                except (ValueError, RecursionError) as error:
                    cause = (
                        f"{error.msg} at character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                    )
                    raise UserError(
                        f"{self.path}, line {number}: {cause}. Give one JSON object on each line."
                    ) from None
                yield number, len(line), cells

    def _read(self, places: list[int]) -> Iterator[Rows]:
        keys, characters = [self._keys[place] for place in places], 0
        chunk: dict[int, dict[str, str | None]] = {}
        for number, length, record in self._records():
            chunk[number] = record
            if (characters := characters + length) >= _MOST_CHARACTERS:
                yield _columns(chunk, keys)
                chunk, characters = {}, 0
        if chunk:
            yield _columns(chunk, keys)


def _constant(name: str) -> str | None:
    return None if name == "NaN" else name


def _flattened(pairs: Iterable[tuple[Any, Any]], prefix: str, cells: dict[str, str | None]) -> dict[str, str | None]:
    for key, value in pairs:
        name = f"{prefix}{key}"
        if isinstance(value, tuple | list):
            _flattened(value if isinstance(value, tuple) else enumerate(value), f"{name}.", cells)
        elif name in cells:
            raise ValueError(f"the key {name!r} is there twice")
        elif isinstance(value, str):
            value.isascii() or value.encode()  # refuses half of a surrogate pair here, where the line is known
            cells[name] = value
        else:
            cells[name] = None if value is None else json.dumps(value)
    return cells


def _columns(chunk: dict[int, dict[str, str | None]], keys: list[str]) -> Rows:
    cells = [pa.array([record.get(key) for record in chunk.values()], pa.string()) for key in keys]
    return Rows(np.array(list(chunk)), cells)
