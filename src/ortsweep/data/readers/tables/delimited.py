"""CSV and TSV as people save them. Arrow parses plain blocks of lines, and Python's csv module all others."""

import contextlib
import csv
import io
import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ortsweep.data.readers.names import key_of, tidied
from ortsweep.data.readers.opening import TextFile
from ortsweep.data.readers.tables.header import ROWS_SEARCHED, Header, Record, find_header, names_in
from ortsweep.data.readers.tables.table import Rows, Table
from ortsweep.errors import UserError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose commas are text
_BLOCK_CHARACTERS = 4 << 20

csv.field_size_limit(1 << 26)  # a cell may hold a whole document, but an open quote must not swallow gigabytes


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).replace("\x1a", "").strip()  # DOS ends a file with Ctrl-Z


def _candidate(lines: list[str], delimiter: str, expected: Collection[str]) -> Header | None:
    reader, records, done = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [], 0
    with contextlib.suppress(csv.Error):  # reading the rows reports it, with its line
        for cells in reader:
            if not _is_blank(cells):
                records.append(Record(done + 1, reader.line_num, cells))
            done = reader.line_num
    return find_header(records, expected, narrowest=1 if delimiter == _NO_DELIMITER else 2)


class Delimited(Table):
    """A CSV or TSV file. Making one finds its delimiter and its header."""

    delimiter: str
    has_header_row = True

    def __init__(self, path: Path, expected: Iterable[str], keeps_spaces: bool = False) -> None:
        """The `expected` names tell the header from a title. Unless it `keeps_spaces`, a cell may lose leading ones."""
        self._file, self._keeps_spaces = TextFile(path), keeps_spaces
        with self._file.open() as text:
            lines = list(itertools.islice(text, ROWS_SEARCHED))
        keys = set(map(key_of, expected))
        candidates = {each: found for each in _DELIMITERS + _NO_DELIMITER if (found := _candidate(lines, each, keys))}
        if not candidates:
            raise UserError(f"{path} is empty. It must start with a header that names the columns.")
        self.delimiter = max(candidates, key=lambda each: candidates[each].merit)
        _, records, place = candidates[self.delimiter]
        header, names = records[place], names_in(candidates[self.delimiter], path, self.unit)
        super().__init__(path, names)
        self._header, self._header_text = header, lines[header.last_line - 1].rstrip("\n") + "\n"
        self._width = header.width
        self._separated = max(header.width, len(records[min(place + 1, len(records) - 1)].cells))
        self._unnamed = [place for place in range(1, self._width) if not names[place]]

    def _read(self, places: list[int]) -> Iterator[Rows]:
        with self._file.open() as text:
            done = sum(1 for _ in itertools.islice(text, self._header.last_line))
            while block := text.read(_BLOCK_CHARACTERS):
                block += text.readline()
                block += "" if block.endswith("\n") else "\n"
                lines = block.count("\n")
                if (cells := self._plain(block, lines, places)) is not None:
                    rows = Rows(np.arange(done + 1, done + lines + 1), cells)
                else:
                    rows, lines = self._careful(itertools.chain(io.StringIO(block), text), lines, done, places)
                done += lines
                if len(rows.numbers):
                    yield rows

    def _plain(self, block: str, lines: int, places: list[int]) -> list[pa.Array] | None:
        """None unless each line is one whole row, and Arrow would read it as `_careful` does."""
        content, mark = block.encode(), f"\\x{ord(self.delimiter):02x}"

        def matches(pattern: str) -> bool:
            return bool(pc.match_substring_regex(pa.scalar(block), pattern).as_py())

        cell = f'(?:"(?:[^"\\n]|"")*"| *(?:[^" {mark}\\n][^{mark}\\n]*)?)'
        if self._header_text in block or "\x1a" in block or ('"' in block and not matches(f"^(?:{cell}[{mark}\\n])*$")):
            return None
        names = [str(place) for place in range(self._separated)]
        wanted = [names[place] for place in [*places, *self._unnamed, *range(self._width, self._separated)]]
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted, check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        if len(table) != lines or any(pc.any(pc.not_equal(each, "")).as_py() for each in table.columns[len(places) :]):
            return None
        has_gap = pc.any(pc.equal(pc.utf8_trim_whitespace(table.column(0)), "")).as_py()
        if has_gap and matches(f'(?:^|\\n)[\\s\\xa0"{mark}]*\\n'):
            return None
        return [column.combine_chunks() for column in table.columns[: len(places)]]

    def _careful(self, text: Iterable[str], lines: int, done: int, places: list[int]) -> tuple[Rows, int]:
        """Reads that many lines and the rest of the last row. Also returns how many it came to."""
        text, again = itertools.tee(text)
        reader = csv.reader(text, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        numbers, rows = [], []
        while reader.line_num < lines:
            line = done + reader.line_num + 1
            try:
                cells = next(reader)
            except csv.Error as error:
                raise UserError(f"{self.path}, line {line}: {error}. Check the quotes there.") from None
            written = list(itertools.islice(again, done + reader.line_num + 1 - line))
            if self._is_row(cells, line):
                numbers.append(line)
                rows.append(self._with_spaces(cells, written) if self._keeps_spaces else cells)
        columns = [pa.array([cells[place] for cells in rows], pa.string()) for place in places]
        return Rows(np.array(numbers), columns), reader.line_num

    def _with_spaces(self, cells: list[str], written: list[str]) -> list[str]:
        """Gives a row's cells their leading spaces back, as Arrow reads them, unless one stands before a quote."""
        with contextlib.suppress(csv.Error):
            spaced = next(csv.reader(written, delimiter=self.delimiter))
            if [each.lstrip(" ") for each in spaced] == [each.lstrip(" ") for each in cells]:
                return spaced
        return cells

    def _is_row(self, cells: list[str], line: int) -> bool:
        if _is_blank(cells):
            return False
        if cells[1:] == self._header.cells[1:] and tidied(cells[0]) == tidied(self._header.cells[0]):
            self.warn_once("header", f"{self.path}, line {line} repeats the header. Such lines are left out.")
            return False
        if len(cells) < self._width or not _is_blank(cells[self._width :]):
            raise UserError(
                f"{self.path}, line {line} has {len(cells)} values, but the header has {self._width}. "
                "Correct or remove the line. A value that holds the separator needs quotes."
            )
        for place in self._unnamed:
            if cells[place].strip():
                raise UserError(f"{self.path}, line {line}: column {place + 1} has a value but no name. Name it.")
        # Corpora often come as tab-separated lines in which quotes are plain text.
        if self.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            self.warn_once(
                "quotes",
                f"{self.path}, line {line} starts a quoted text that holds tabs and line breaks. If those lines are "
                "rows of their own, put each text that starts with a quote in quotes, and double the quotes within.",
            )
        return True
