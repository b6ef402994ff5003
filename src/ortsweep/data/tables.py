"""CSV files: a header, columns of numbers or text, and one of labels. Read twice, labels first, a chunk at a time."""

import csv
import itertools
import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ortsweep.config.data import Data
from ortsweep.config.values import show
from ortsweep.data.feed import LABELS
from ortsweep.data.pb import Batch
from ortsweep.data.source import (
    CHUNK_VALUES,
    Source,
    divided,
    encoding_of,
    encoding_of_text,
    find_label,
    held_out,
    number_classes,
)
from ortsweep.errors import UserError, list_some, suggest

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a single column, whose commas are text
_NUMBER_WITH_COMMA = re.compile(r"[-+]?[\d.]*\d,\d[\d.,]*([eE][-+]?\d+)?")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_USUAL_TEXT_NAMES = ("text", "sentence")

csv.field_size_limit(2**31 - 1)  # a cell may hold a whole document


class Table:
    def __init__(self, path: Path, label: str | None, *, labelled: bool = True, has_text: bool = False) -> None:
        self.path = path
        self._encoding = (encoding_of_text if has_text else encoding_of)(path)
        with path.open(encoding=self._encoding) as text:
            first_line = next((line for line in text if line.strip()), "")
        unquoted = re.sub(r'"[^"]*"', "", first_line)
        self._delimiter = max(_NO_DELIMITER + _DELIMITERS, key=unquoted.count)

        line, cells = next(self._lines(), (0, []))
        self._header = [cell.strip() for cell in cells]
        while self._header and not self._header[-1]:  # spreadsheets write a separator for each empty column
            self._header.pop()
        if len(self._header) < 1 + labelled:
            raise UserError(f"{path} must start with a header that names the columns, but starts with {first_line!r}.")
        self.label = find_label(self._header, label, path) if labelled else None
        if labelled and self.label is None:
            raise UserError(f"{path}: which column is the label? Set `data.label` to one of {list_some(self._header)}.")

        first = int(self._header[0] in ("", "Unnamed: 0"))
        if first:
            logger.warning("%s: leaving out the first column, which has no name and is taken for a row index.", path)
        self._places = {name.casefold(): place for place, name in enumerate(self._header) if place >= first}
        if "" in self._places or len(self._places) < len(self._header) - first:
            raise UserError(f"{path}, line {line}: a column has no name, or the name of another. Give each its own.")
        self.columns = [name for name in self._header[first:] if name != self.label]
        if not self.columns:
            raise UserError(f"{path} has no column besides the label. Add the features.")

    def _lines(self) -> Iterator[tuple[int, list[str]]]:
        with self.path.open(encoding=self._encoding, newline="") as text:
            reader = csv.reader(text, delimiter=self._delimiter, skipinitialspace=True, strict=True)
            try:
                yield from ((reader.line_num, cells) for cells in reader if any(cell.strip() for cell in cells))
            except csv.Error as error:
                raise UserError(f"{self.path}, line {reader.line_num}: {error}. Check the quotes there.") from None

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        for line, cells in itertools.islice(self._lines(), 1, None):
            if len(cells) < len(self._header) or any(cell.strip() for cell in cells[len(self._header) :]):
                raise UserError(
                    f"{self.path}, line {line} has {len(cells)} values, but the header has {len(self._header)}. "
                    "Correct or remove the line."
                )
            yield line, cells

    def labels(self) -> Iterator[tuple[int, str]]:
        place = self._header.index(str(self.label))
        return ((line, cells[place].strip()) for line, cells in self._rows())

    def features(self, columns: Sequence[str]) -> Iterator[np.ndarray]:
        if differing := {name.casefold() for name in columns} ^ {name.casefold() for name in self.columns}:
            raise UserError(f"{self.path} and the first training file differ in the columns {sorted(differing)}.")
        places = [self._places[name.casefold()] for name in columns]
        rows = self._rows()
        while chunk := list(itertools.islice(rows, max(1, CHUNK_VALUES // len(places)))):
            try:
                values = np.array([[cells[place] for place in places] for _, cells in chunk], np.float64)
            except ValueError:
                values = np.array([np.nan])
            if not (np.abs(values) <= _LARGEST_FLOAT32).all():
                line, place, cell = next(
                    (line, place, cells[place])
                    for line, cells in chunk
                    for place in places
                    if not _is_number(cells[place])
                )
                raise self.not_a_number(line, self._header[place], cell)
            yield values.astype(np.float32)

    def text_columns(self, names: Sequence[str]) -> list[str]:
        """The columns that `data.text` names, as this file spells them, or else the one that must be meant."""
        spellings = {column.casefold(): column for column in self.columns}
        if not names:
            usual = [spellings[name] for name in _USUAL_TEXT_NAMES if name in spellings]
            # One column that is not so named may be a first document, in a file without a header.
            candidates = usual or (self.columns if self.label else [])
            if len(candidates) != 1:
                raise UserError(
                    f"{self.path}: which column is the text? Set `data.text` to one of {list_some(self.columns)}."
                )
            if others := [column for column in self.columns if column not in candidates]:
                logger.warning(
                    "%s: the text is the column '%s', and these are left out: %s. Set `data.text` to choose.",
                    *(self.path, candidates[0], list_some(others)),
                )
            return candidates
        for name in names:
            if name.strip().casefold() == (self.label or "").casefold():
                raise UserError(f"{show('data.text', name)} is the label of {self.path}. Name another column.")
            if name.strip().casefold() not in spellings:
                raise UserError(f"{show('data.text', name)} is not in {self.path}. {suggest(name, self.columns)}")
        return [spellings[name.strip().casefold()] for name in names]

    def texts(self, columns: Sequence[str]) -> Iterator[list[str]]:
        places = [self._header.index(column) for column in self.text_columns(columns)]
        for line, cells in self._rows():
            texts = [re.sub(r"\r\n?", "\n", unicodedata.normalize("NFC", cells[place])).strip() for place in places]
            if "" in texts:
                raise self.not_a_number(line, self._header[places[texts.index("")]], "")
            # Corpora often come as tab-separated lines in which quotes are plain text.
            if self._delimiter == "\t" and any("\t" in text and "\n" in text for text in texts):
                logger.warning(
                    "%s, line %d ends a quoted text that holds tabs and line breaks. If those lines are rows of "
                    "their own, put each text that starts with a quote in quotes, and double the quotes within.",
                    *(self.path, line),
                )
            yield texts

    def not_a_number(self, line: int, column: str, cell: str) -> UserError:
        if not cell.strip():
            problem = "the value is missing. Fill it in or remove the line"
        elif _NUMBER_WITH_COMMA.fullmatch(cell.strip()):
            problem = f"{cell!r} has a comma. Write numbers with a decimal point and no thousands separator"
        else:
            problem = f"{cell!r} is not a finite number. Correct it, or turn the column into numbers"
        return UserError(f"{self.path}, line {line}, column '{column}': {problem}.")


def _is_number(cell: str) -> bool:
    try:
        return math.fabs(float(cell)) <= _LARGEST_FLOAT32
    except ValueError:
        return False


def read_labels(tables: dict[str, list[Table]]) -> tuple[dict[str, np.ndarray], list[str] | None]:
    """Whole numbers become int64 and other numbers float32. Text is numbered, and its class names are returned."""
    cells: dict[str, list[str]] = {part: [] for part in tables}
    any_number, first_text = False, None
    for part, table in [(name, table) for name in tables for table in tables[name]]:
        for line, cell in table.labels():
            if _is_number(cell):
                any_number = True
            elif not cell or _NUMBER_WITH_COMMA.fullmatch(cell):
                raise table.not_a_number(line, str(table.label), cell)
            elif first_text is None:
                first_text = table.not_a_number(line, str(table.label), cell)
            cells[part].append(cell)
        if not cells[part]:
            raise UserError(f"{table.path} has a header but no rows. Add the samples.")
    if first_text and any_number:
        raise first_text
    if first_text:
        return number_classes({part: np.array(labels) for part, labels in cells.items()})
    numbers = {part: np.array(labels, np.float64) for part, labels in cells.items()}
    whole = all(((values == values.round()) & (np.abs(values) < 2**53)).all() for values in numbers.values())
    return {part: values.astype(np.int64 if whole else np.float32) for part, values in numbers.items()}, None


def read_tables(files: dict[str, list[Path]], data: Data) -> Source:
    tables = {part: [Table(path, data.label) for path in paths] for part, paths in files.items()}
    columns = tables["train"][0].columns
    labels, classes = read_labels(tables)

    def chunks(part: str) -> Iterator[Batch]:
        done = 0
        for table in tables[part]:
            for features in table.features(columns):
                yield {"features": features, LABELS: labels[part][done : done + len(features)]}
                done += len(features)

    every = divided({part: chunks(part) for part in tables}, held_out(len(labels["train"]), labels["train"], data))
    facts = {"columns": columns, "label": tables["train"][0].label} | ({"classes": classes} if classes else {})
    return Source(every, facts)
