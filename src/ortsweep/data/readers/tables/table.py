"""What tables have in common, whatever their format."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ortsweep.data.readers.names import key_of
from ortsweep.errors import UserError, suggest

logger = logging.getLogger(__name__)

# What a spreadsheet has in place of a value. Unlike NA or None, these are no words that a text could be.
_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"}
_ROW_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")  # what pandas makes of one


class Rows(NamedTuple):
    """A run of a table's rows, column by column."""

    numbers: np.ndarray  # of the lines on which they start, or of the rows
    cells: list[pa.Array]  # for each column that was asked for: text, or else numbers or images


class Table(ABC):
    """A file with named columns. A subclass for each format reads the rows."""

    unit = "line"
    delimiter: str | None = None
    has_header_row = False  # which may be a row of data that was taken for one
    index: Sequence[str] = ()  # the columns that pandas saved as its index
    images: Sequence[str] = ()  # the columns whose cells are the bytes of image files
    opaque: Sequence[str] = ()  # the columns whose cells may be neither numbers nor text

    def __init__(self, path: Path, header: Sequence[str]) -> None:
        self.path = path
        self.names: list[str] = []
        self._places: dict[str, int] = {}
        self._warned: set[str] = set()
        for place, name in enumerate(header):
            if _ROW_INDEX.fullmatch(name) or (not name and not place):
                logger.warning(
                    "%s: leaving out column %d, which has no name and is taken for a row index.", path, place + 1
                )
            elif key_of(name) in self._places:
                remedy = "Give each its own" + ", in a header above the data" * self.has_header_row
                raise UserError(f"{path}: the column '{name}' has the name of another. {remedy}.")
            elif name:
                self._places[key_of(name)] = place
                self.names.append(name)

    def rows(self, names: Sequence[str]) -> Iterator[Rows]:
        """Yields the cells of the named columns, a chunk of rows at a time."""
        for name in names:
            if not self.has(name):
                raise UserError(f"{self.path} lacks the training data's column '{name}'. {suggest(name, self.names)}")
        return self._read([self._places[key_of(name)] for name in names])

    def records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields each row's number, and its cells by name."""
        for rows in self.rows(self.names):
            for number, *cells in zip(rows.numbers.tolist(), *(each.to_pylist() for each in rows.cells), strict=True):
                yield number, dict(zip(self.names, map(self.text_of, cells), strict=True))

    def text_of(self, cell: str) -> str:
        """Returns a cell of text, which is empty if it is an error in a workbook or in a CSV file."""
        return "" if self.has_header_row and cell.strip() in _ERRORS else cell

    def has(self, name: str) -> bool:
        return key_of(name) in self._places

    @abstractmethod
    def _read(self, places: list[int]) -> Iterator[Rows]: ...

    def place(self, number: int, column: str) -> str:
        return f"{self.path}, {self.unit} {number}, column '{column}'"

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)
