"""Parquet and JSON Lines, and the choice among the formats. A list becomes the columns `name.0`, `name.1`..."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ortsweep.config.data import TABLES, format_of
from ortsweep.data.readers.opening import TextFile, first_bytes, open_bytes
from ortsweep.data.readers.source import CHUNK_VALUES
from ortsweep.data.readers.tables.delimited import Delimited
from ortsweep.data.readers.tables.table import Rows, Table
from ortsweep.errors import UserError, first_line

_MOST_ROWS, _MOST_CHARACTERS = 16384, 4 << 20  # in a chunk
_LISTS = {each.id for each in (pa.list_(pa.null()), pa.large_list(pa.null()), pa.list_(pa.null(), 1))}


def open_table(path: Path, usual_format: str | None, expected: Iterable[str]) -> Table:
    """Opens a table by its ending, or else in `usual_format`. A test file need not have the training file's format."""
    kind = named if (named := format_of(path.name)) in TABLES else usual_format
    if kind == "parquet" or first_bytes(path, 5) == b"PAR1\x15":
        return Parquet(path)
    return JsonLines(path) if kind == "jsonl" else Delimited(path, expected)


class Parquet(Table):
    """A Parquet file, as a table with a column for each element of a list."""

    unit = "row"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._widths: dict[str, int] = {}  # of the lists
        with self._open() as file:
            fields = list(file.schema_arrow)
            if lists := [field.name for field in fields if field.type.id in _LISTS]:
                for batch in file.iter_batches(256, columns=lists):
                    self._widths = {name: pc.max(pc.list_value_length(batch[name])).as_py() or 1 for name in lists}
                    break
        self._columns = [
            (field.name, index)
            for field in fields
            for index in (range(self._widths[field.name]) if field.name in self._widths else [-1])
        ]
        super().__init__(path, [name if index < 0 else f"{name}.{index}" for name, index in self._columns])

    @contextmanager
    def _open(self) -> Iterator[pyarrow.parquet.ParquetFile]:
        with open_bytes(self.path) as stream:
            try:
                # Without a buffer, Arrow holds a whole row group.
                yield pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
            except (pa.ArrowException, UnicodeError) as error:
                raise UserError(
                    f"{self.path} cannot be read as Parquet ({first_line(error)}). Save it again."
                ) from None

    def _read(self, places: list[int]) -> Iterator[Rows]:
        columns, done = [self._columns[place] for place in places], 0
        names = list(dict.fromkeys(name for name, _ in columns))
        with self._open() as file:
            stored = sum(file.metadata.row_group(number).total_byte_size for number in range(file.num_row_groups))
            by_bytes = _MOST_CHARACTERS * file.metadata.num_rows // max(stored, 1)
            size = max(min(8 * CHUNK_VALUES // len(places), by_bytes, _MOST_ROWS), 1)
            for batch in file.iter_batches(size, columns=names, use_threads=False):
                numbers, done = np.arange(done + 1, done + len(batch) + 1), done + len(batch)
                values = {name: self._values(batch[name], name, numbers) for name in names}
                yield Rows(
                    numbers,
                    [
                        values[name] if index < 0 else values[name][index :: self._widths[name]]
                        for name, index in columns
                    ],
                )

    def _values(self, column: pa.Array, name: str, numbers: np.ndarray) -> pa.Array:
        if name in self._widths:
            lengths = pc.list_value_length(column).fill_null(0).to_numpy()
            for row in np.flatnonzero(lengths != self._widths[name])[:1]:
                raise UserError(
                    f"{self.place(numbers[row], name)} has {lengths[row]} values, but other rows have "
                    f"{self._widths[name]}. Pad the lists, or leave them out with `data.drop_columns`."
                )
            column = column.flatten()
        if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
            return column
        try:
            return column.cast(pa.string())
        except pa.ArrowException:
            raise UserError(
                f"{self.path}: the column '{name}' holds {column.type}, which is neither numbers nor text. "
                "Convert it, or leave it out with `data.drop_columns`."
            ) from None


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
        decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=tuple)
        with self._file.open() as text:
            for number, line in enumerate(text, 1):
                if not (line := line.strip("\ufeff\x1a \t\n")):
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
