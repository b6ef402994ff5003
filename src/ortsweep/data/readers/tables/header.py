"""Finds the header among the first rows of a CSV file or a sheet, and tells it from a title or a row of data."""

import itertools
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ortsweep.config.data import Data
from ortsweep.data.readers.names import USUAL_TEXTS, key_of, tidied
from ortsweep.data.readers.tables.cells import is_number, number_in, texts_in
from ortsweep.data.readers.tables.schema import Schema
from ortsweep.data.readers.tables.table import Table
from ortsweep.errors import UserError, list_some

logger = logging.getLogger(__name__)

ROWS_SEARCHED = 100


class Record(NamedTuple):
    """A row that is not blank, and the lines that it takes."""

    first_line: int
    last_line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """Spreadsheets write a separator for each empty column."""
        return max(place for place, cell in enumerate(self.cells, 1) if cell.strip())


class Header(NamedTuple):
    """The record that is most likely the header."""

    merit: tuple[bool, bool, int]  # whether it has an expected name, whether the next rows fit, and its width
    records: list[Record]
    place: int  # among them


def find_header(records: list[Record], expected: Collection[str], narrowest: int = 1) -> Header | None:
    """Returns the first record that has an expected key, or else the first under which the next ones fit."""
    best = None
    for place, record in enumerate(records):
        if (width := record.width) < narrowest:
            continue
        below = records[place + 1 : place + 10]
        fits = 2 * sum(each.width <= width <= len(each.cells) for each in below) >= len(below)
        # Below a line that may be the header, a `y` is more likely a value.
        shortest = 2 if best and best.merit[1] else 1
        is_named = any(len(key) >= shortest and key in expected for key in map(key_of, record.cells))
        if best is None or (is_named, fits) > best.merit[:2]:
            best = Header((is_named, fits, width), records, place)
        if is_named and fits:
            break
    return best


def names_in(found: Header, path: Path, unit: str) -> list[str]:
    """Returns the header's names. Raises UserError if they are numbers, or if there is data above them."""
    above, header = found.records[: found.place], found.records[found.place]
    names = [tidied(cell) for cell in header.cells[: header.width]]

    def is_data(cells: list[str]) -> bool:
        return 2 * sum(map(is_number, cells)) > len(names)

    numbers = [name for name in names if is_number(name)]
    # Whole numbers that rise are names: pandas' 0, 1, 2, or years.
    are_names = all(re.fullmatch(r"\d+", name) for name in numbers) and all(
        int(one) < int(other) for one, other in itertools.pairwise(numbers)
    )
    has_no_names = len(numbers) == len(names) and not are_names
    for record in [each for each in above if is_data(each.cells)] + [header] * has_no_names:
        raise UserError(f"{path}, {unit} {record.first_line} holds data. Start with a header that names the columns.")
    if above:
        logger.warning(
            "%s: the header is on %s %d. What is above it is left out, starting with %r.",
            *(path, unit, header.first_line, " ".join(above[0].cells).strip()[:60]),
        )
    return names


def doubt_header(table: Table, schema: Schema, categories: Mapping[str, Collection[str]], data: Data) -> None:
    """Asks about a header such as `1,2,y`, in which each name could be a value of its column.

    `categories` holds the values of each column of text.
    """

    def is_value(name: str) -> bool:
        if name in categories:
            values = set(map(key_of, categories[name]))
            return key_of(name) in values or (key_of(name) == "y" and "n" in values)
        return any(number_in(name, mark) is not None for mark in ".,")

    if not table.has_header_row or not schema.labels or not all(map(is_value, [*schema.features, *schema.labels])):
        return
    is_text_named = schema.texts and (data.text or data.label or key_of(schema.texts[0]) in USUAL_TEXTS)
    if is_text_named or schema.labels[0] not in categories:
        return
    doubt = f"{table.path}: the first row is taken for the header, but looks like data: {list_some(table.names)}."
    if not (data.label or schema.texts or _are_numbered(table, schema.features)):
        raise UserError(
            f"{doubt} Add a header that names the columns. If that row is one, set `data.label: {schema.labels[0]}`."
        )
    logger.warning("%s If it is, add a header that names the columns.", doubt)


def _are_numbered(table: Table, names: Sequence[str]) -> bool:
    """Whether the names count up as pandas' 0, 1, 2 or years do, and are not simply values that the columns hold."""
    if not all(re.fullmatch(r"\d{1,9}", name) for name in names):
        return False
    first = int(names[0])
    if list(map(int, names)) != list(range(first, first + len(names))) or (0 < first < 1000 and len(names) < 6):
        return False
    columns = next(table.rows(names)).cells
    return not all(name in texts_in(column).to_pylist() for name, column in zip(names, columns, strict=True))
