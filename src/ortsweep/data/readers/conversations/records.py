"""A file's rows with their lists and objects intact, which a table would spread over columns."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from ortsweep.data.readers.names import key_of
from ortsweep.data.readers.opening import TextFile
from ortsweep.data.readers.tables.cells import without_nan
from ortsweep.data.readers.tables.formats import kind_of_table, open_table
from ortsweep.data.readers.tables.json_lines import AROUND_A_LINE
from ortsweep.errors import UserError

_REMEDY = "Give one JSON object on each line, or one array of them."


class Record(NamedTuple):
    """One row."""

    place: str  # its file and line, for messages
    cells: dict[str, Any]  # under the file's own names

    def get(self, *names: str) -> Any:
        """Returns the first of these cells that is not null, however the file spells its name."""
        return lookup(self.cells, *names)


def lookup(cells: dict[str, Any], *names: str) -> Any:
    """Returns the first of these entries that is not null, whatever the letter case and spacing of its key."""
    for name in names:
        if (value := cells.get(name)) is not None:
            return value
    keyed = {key_of(key): value for key, value in cells.items() if value is not None}
    return next((keyed[key] for key in map(key_of, names) if key in keyed), None)


class Records:
    """A file of JSON, or any table. It can be read several times."""

    def __init__(
        self, path: Path, usual_format: str | None, expected: Iterable[str], sheet: str | None, keeps_spaces: bool
    ) -> None:
        """As `open_table`. Spaces around the cells of a CSV file or a workbook are trimmed, unless `keeps_spaces`."""
        self.path, kind = path, kind_of_table(path, usual_format)
        self._file = (
            TextFile(path) if kind == "jsonl" else open_table(path, usual_format, expected, sheet, keeps_spaces)
        )
        self._trims = kind in ("csv", "xlsx") and not keeps_spaces
        self._fills_in_nulls = kind == "parquet"

    def __iter__(self) -> Iterator[Record]:
        if not isinstance(self._file, TextFile):
            for number, cells in self._file.records():
                trimmed = {name: cell.strip() for name, cell in cells.items() if self._trims and isinstance(cell, str)}
                if self._fills_in_nulls:
                    cells = {name: _without_nulls(cell) for name, cell in cells.items()}
                yield Record(f"{self.path}, {self._file.unit} {number}", without_nan(cells | trimmed))
            return
        with self._file.open() as text:
            for place, value in self._json_values(text):
                if not isinstance(value, dict):
                    raise UserError(f"{self.path}, {place} is no JSON object. {_REMEDY}")
                yield Record(f"{self.path}, {place}", without_nan(value))

    def _json_values(self, text: IO[str]) -> Iterator[tuple[str, Any]]:
        lines = ((number, kept) for number, line in enumerate(text, 1) if (kept := line.strip(AROUND_A_LINE)))
        for first, line in itertools.islice(lines, 1):
            if line.startswith("[") or line.endswith(("{", "[", ",")):  # one value, which may go over many lines
                values = self._parsed(f"{line}\n{text.read()}".rstrip(AROUND_A_LINE), first)
                values = values if isinstance(values, list) else [values]
                yield from ((f"entry {number}", value) for number, value in enumerate(values, 1))
            else:
                for number, each in itertools.chain([(first, line)], lines):
                    yield f"line {number}", self._parsed(each, number)

    def _parsed(self, text: str, line: int) -> Any:
        try:
            return json.loads(text, object_pairs_hook=_object_of)
        except json.JSONDecodeError as error:
            cause = f"line {line + error.lineno - 1}: {error.msg} at character {error.colno}"
        except (ValueError, RecursionError) as error:
            cause = f"line {line}{' or later' * text.startswith('[')}: {error}"
        raise UserError(f"{self.path}, {cause}. {_REMEDY}")


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all others, so a call would get every tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is there twice")
    return found
