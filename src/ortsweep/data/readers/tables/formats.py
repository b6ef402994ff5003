"""The choice among the formats of tables."""

from collections.abc import Iterable
from pathlib import Path

from ortsweep.config.data import TABLES, format_of
from ortsweep.data.readers.opening import ZIP, first_bytes
from ortsweep.data.readers.tables.delimited import Delimited
from ortsweep.data.readers.tables.json_lines import JsonLines
from ortsweep.data.readers.tables.parquet import Parquet
from ortsweep.data.readers.tables.table import Table
from ortsweep.data.readers.tables.workbook import Workbook


def open_table(
    path: Path, usual_format: str | None, expected: Iterable[str], sheet: str | None = None, keeps_spaces: bool = False
) -> Table:
    """Opens a table by its ending, or else in `usual_format`. A test file need not have the training file's format.

    The `expected` names tell the header from a title, and a workbook's sheet from the others.
    """
    kind = kind_of_table(path, usual_format)
    if kind == "parquet":
        return Parquet(path)
    if kind == "xlsx":
        return Workbook(path, expected, sheet)
    return JsonLines(path) if kind == "jsonl" else Delimited(path, expected, keeps_spaces)


def kind_of_table(path: Path, usual_format: str | None) -> str:
    """Returns the one of TABLES that the file is read as."""
    kind = named if (named := format_of(path.name)) in TABLES else usual_format
    start = first_bytes(path, 5)
    if kind == "parquet" or start == b"PAR1\x15":
        return "parquet"
    if start.startswith(ZIP):  # not by the ending, which some programs also give to CSV
        return "xlsx"
    return "jsonl" if kind == "jsonl" else "csv"
