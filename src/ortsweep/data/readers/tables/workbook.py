"""One sheet of an Excel workbook. Parsing is slow, so it is done once and the cells stay in memory."""

import datetime
import itertools
import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ortsweep.config.values import show
from ortsweep.data.readers.names import key_of
from ortsweep.data.readers.opening import open_bytes
from ortsweep.data.readers.source import CHUNK_VALUES
from ortsweep.data.readers.tables.header import ROWS_SEARCHED, Header, Record, find_header, names_in
from ortsweep.data.readers.tables.table import Rows, Table
from ortsweep.errors import UserError, first_line, list_some, suggest
from ortsweep.machine import require_memory

logger = logging.getLogger(__name__)


class Workbook(Table):
    """A sheet of an .xlsx file. Its cells become text, so that they are read as a CSV file's are."""

    unit = "row"
    has_header_row = True

    def __init__(self, path: Path, expected: Iterable[str], sheet: str | None) -> None:
        """Without the name of a `sheet`, it takes the only one with data, or else with the most `expected` names."""
        self._gaps: set[tuple[int, int]] = set()  # the row and place of each cell that is stored without a value
        with _opened(path, formulas=False) as book:
            self._title, found = _choose_sheet(book, path, set(map(key_of, expected)), sheet)
            names, header = names_in(found, path, self.unit), found.records[found.place]
            super().__init__(path, names)
            below = (each for each in _records(book[self._title], self._gaps) if each.first_line > header.first_line)
            rows = (each for each in below if self._is_row(each, header, names))
            self._chunks = []
            while some := list(itertools.islice(rows, CHUNK_VALUES // len(names))):
                self._chunks.append(Rows(np.array([each.first_line for each in some]), _arrays(some, len(names))))
        self._names_by_place, self._uncomputed = names, self._formulas_without_values(header.first_line)

    def _is_row(self, record: Record, header: Record, names: list[str]) -> bool:
        if record.cells == header.cells[: header.width]:
            self.warn_once(
                "header", f"{self.path}, row {record.first_line} repeats the header. Such rows are left out."
            )
            return False
        for place, cell in enumerate(record.cells[1:], 1):
            if cell and (place >= len(names) or not names[place]):
                raise UserError(
                    f"{self.path}, row {record.first_line}: column {place + 1} has a value but no name. Name it."
                )
        return True

    def _formulas_without_values(self, header_row: int) -> dict[int, int]:
        """The first such row of each column. A program that writes formulas does not compute them."""
        found: dict[int, int] = {}
        if self._gaps:
            with _opened(self.path, formulas=True) as book:
                for number, place, cell in (
                    (n, *each) for n, row in _rows(book[self._title]) for each in enumerate(row)
                ):
                    if cell.data_type == "f" and number > header_row and (number, place) in self._gaps:
                        found.setdefault(place, number)
        self._gaps.clear()
        return found

    def _read(self, places: list[int]) -> Iterator[Rows]:
        for place in (place for place in places if place in self._uncomputed):
            raise UserError(
                f"{self.place(self._uncomputed[place], self._names_by_place[place])} is a formula that has never been "
                "computed. Open the workbook in a spreadsheet program, and save it."
            )
        return (Rows(chunk.numbers, [chunk.cells[place] for place in places]) for chunk in self._chunks)


@contextmanager
def _opened(path: Path, formulas: bool) -> Iterator[Any]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which are not read
    with open_bytes(path) as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                unpacked = sum(each.file_size for each in archive.infolist())
            require_memory(unpacked, f"Unpacking {path}", "Save it as CSV.")
            with closing(
                openpyxl.load_workbook(stream, read_only=True, data_only=not formulas, keep_links=False)
            ) as book:
                yield book
        except UserError:
            raise
        except Exception as error:  # openpyxl passes on whatever a damaged part causes
            raise UserError(
                f"{path} cannot be read as an Excel workbook ({first_line(error)}). "
                "Save it again as .xlsx or CSV. If it is a zip archive, unpack it."
            ) from None


def _choose_sheet(book: Any, path: Path, expected: Collection[str], wanted: str | None) -> tuple[str, Header]:
    if wanted is None:
        sheets = [each for each in book.worksheets if each.sheet_state == "visible"]
    elif not (sheets := [each for each in book.worksheets if key_of(each.title) == key_of(wanted)]):
        raise UserError(f"{show('data.sheet', wanted)} is not in {path}. {suggest(wanted, book.sheetnames)}")
    headers = {sheet.title: found for sheet in sheets if (found := _header_of(sheet, expected))}
    if not headers:
        raise UserError(f"{path} is empty. Its sheet must start with a header that names the columns.")
    matches = {
        title: sum(key_of(cell) in expected for cell in each.records[each.place].cells)
        for title, each in headers.items()
    }
    title, *rivals = (title for title, count in matches.items() if count == max(matches.values()))
    if rivals:
        raise UserError(
            f"{path}: which sheet holds the data? Set `data.sheet`, or give `ortsweep predict` the option --sheet. "
            f"Choose from: {list_some([title, *rivals])}."
        )
    if others := [each for each in headers if each != title]:
        logger.warning("%s: the data is the sheet '%s', and these are left out: %s.", path, title, list_some(others))
    return title, headers[title]


def _header_of(sheet: Any, expected: Collection[str]) -> Header | None:
    records = list(itertools.islice(_records(sheet, set()), ROWS_SEARCHED))
    width = max((len(each.cells) for each in records), default=0)
    return find_header([each._replace(cells=_padded(each, width)) for each in records], expected)


def _rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the sheet
    return enumerate(sheet.iter_rows(), 1)


def _records(sheet: Any, gaps: set[tuple[int, int]]) -> Iterator[Record]:
    """The rows that are not blank, each up to its last value. It adds to `gaps`."""
    for number, row in _rows(sheet):
        # A formula that gave an empty text has the type of text, and a cell that is not stored has no row.
        gaps.update(
            (number, place)
            for place, cell in enumerate(row)
            if cell.value is None and cell.data_type == "n" and hasattr(cell, "row")
        )
        record = Record(number, number, [_text(cell) for cell in row])
        if any(record.cells):
            yield record._replace(cells=record.cells[: record.width])


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and value >= 0 and re.fullmatch("00+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))  # so a spreadsheet keeps the zeros of a code such as 02134
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).strip()


def _padded(record: Record, width: int) -> list[str]:
    return record.cells + [""] * (width - len(record.cells))


def _arrays(records: list[Record], width: int) -> list[pa.Array]:
    """#N/A becomes empty only here, so that a row of those is not skipped as a blank one."""
    columns = zip(*(_padded(each, width) for each in records), strict=True)
    return [pa.array(["" if cell == "#N/A" else cell for cell in each], pa.string()) for each in columns]
