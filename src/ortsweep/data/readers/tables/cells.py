"""Cells as numbers or categories: decimal marks, thousands separators, and the ways to say that a value is missing."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ortsweep.data.readers.names import INVISIBLE, tidied
from ortsweep.data.readers.tables.table import Table
from ortsweep.errors import UserError

MARKS = {"point": ".", "comma": ","}
TRUTHS = {"true": 1.0, "false": 0.0}
_OTHER = {".": ",", ",": "."}
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "null", "NULL", "None", "?", "-", "\\N")
_MISSING_IN_ANY_CASE = {word.lower() for word in _MISSING}
_SIGN, _EXPONENT = "[-+\u2212]?", r"([eE][-+]?\d+)?"
_NUMBER = {
    mark: re.compile(
        rf"{_SIGN}((\d+|[1-9]\d{{0,2}}([{other} '\u2019]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}", re.ASCII
    )
    for mark, other in _OTHER.items()
}


def is_missing(text: str) -> bool:
    """Whether a cell's text is one of the ways to say that there is no value."""
    return text.lower() in _MISSING_IN_ANY_CASE


def without_nan(value: Any, depth: int = 3) -> Any:
    """Returns a row with None for NaN, which pandas writes for a gap: in its cells, their lists and their messages.

    What lies deeper, such as a tool's result, is the user's own data.
    """
    if isinstance(value, dict) and depth:
        return {key: without_nan(each, depth - 1) for key, each in value.items()}
    if isinstance(value, list) and depth:
        return [without_nan(each, depth - 1) for each in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _spaced(cell: str) -> str:
    """Not `tidied`, which would turn 10² into 102."""
    return " ".join(INVISIBLE.sub("", cell).split())


def number_in(cell: str, mark: str) -> float | None:
    """Returns the number in a cell with this decimal mark: NaN if it is missing, and None if it is text."""
    if is_missing(text := _spaced(cell)):
        return math.nan
    if not _NUMBER[mark].fullmatch(text):
        return TRUTHS.get(text.lower())
    return float(re.sub(f"[{_OTHER[mark]} '\u2019]", "", text).replace(mark, ".").replace("\u2212", "-"))


def is_number(cell: str) -> bool:
    """Whether the cell is a number, with either decimal mark."""
    return any(pattern.fullmatch(_spaced(cell)) for pattern in _NUMBER.values())


def _holds(cells: pa.Array, character: str) -> bool:
    return (content := cells.buffers()[2]) is not None and character.encode() in content.to_pybytes()


def numbers_in(cells: pa.Array, mark: str) -> np.ndarray:
    """Returns the cells as float64, in which a missing value is NaN and text is infinite."""
    if not pa.types.is_string(cells.type):
        return np.asarray(cells.to_numpy(zero_copy_only=False), np.float64)
    if mark == "." or not _holds(cells, "."):
        plain = cells if mark == "." else pc.replace_substring(cells, ",", ".")
        for is_tidied in (False, True):
            if is_tidied:
                plain = pc.utf8_trim_whitespace(plain)
                plain = pc.if_else(pc.is_in(plain, pa.array(_MISSING)), None, plain)
            try:
                return np.asarray(plain.cast(pa.float64()).to_numpy(zero_copy_only=False))
            except pa.ArrowInvalid:
                continue
    encoded = cells.fill_null("").dictionary_encode()
    distinct = (number_in(cell, mark) for cell in encoded.dictionary.to_pylist())
    return np.array([math.inf if number is None else number for number in distinct])[encoded.indices.to_numpy()]


def texts_in(cells: pa.Array) -> pa.Array:
    """Returns the cells as text. Nulls and NaN become empty."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    return cells.cast(pa.string()).fill_null("")


def categories_in(cells: pa.Array) -> tuple[np.ndarray, list[str]]:
    """Returns each cell's index among the distinct values, and those values.

    3.0 counts as 3, since pandas writes it so in a column that has a gap.
    """
    encoded = texts_in(cells).dictionary_encode()
    names = [re.sub(r"^(-?\d+)[.,]0$", r"\1", tidied(cell)) for cell in encoded.dictionary.to_pylist()]
    return encoded.indices.to_numpy(), names


def _one_group(cells: pa.Array, mark: str) -> np.ndarray:
    """Which cells are like 1,234, where the mark may stand before decimals or between thousands."""
    return _matching(cells, rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}")


def guessed_thousands(cells: pa.Array, mark: str) -> np.ndarray:
    """The rows in which only the file's other numbers tell a thousands separator from a decimal mark."""
    may_have_any = pa.types.is_string(cells.type) and _holds(cells, _OTHER[mark])
    return np.flatnonzero(_one_group(cells.fill_null(""), _OTHER[mark]) if may_have_any else [])


def decimal_mark(table: Table, columns: Sequence[str], in_doubt: str | None) -> str:
    """Returns the table's decimal mark, judged by the first numbers that leave no doubt."""
    doubtful: dict[str, str] = {}
    for rows in table.rows(columns) if table.delimiter and columns else ():
        votes = dict.fromkeys(_OTHER, 0)
        for name, cells in zip(columns, rows.cells, strict=True):
            for mark in (mark for mark in _OTHER if _holds(cells, mark)):
                one_group = _one_group(cells, mark)
                decimals = _matching(cells, rf"[^{mark}a-zA-Z]*[{mark}]\d+{_EXPONENT}")
                votes[mark] += int((decimals & ~one_group).sum())
                votes[_OTHER[mark]] += int(_matching(cells, rf"[1-9]\d{{0,2}}([{mark}]\d{{3}}){{2,}}").sum())
                for row in np.flatnonzero(one_group)[:1]:
                    doubtful.setdefault(mark, f"{table.place(rows.numbers[row], name)}: {cells[row].as_py()!r}")
        if any(votes.values()):
            return max(votes, key=votes.__getitem__)
    if in_doubt and doubtful:
        return in_doubt
    usual = "," if table.delimiter == ";" else "."
    if _OTHER[usual] in doubtful:
        raise UserError(
            f"{doubtful[_OTHER[usual]]} may have decimals or a thousands separator. "
            "Set `data.decimal` to point or comma, or write it with a fourth decimal or with no separator."
        )
    if usual == "," and usual in doubtful:
        table.warn_once("mark", f"{doubtful[usual]} is read with a decimal comma. If not, set `data.decimal: point`.")
    return usual if doubtful else "."


def _matching(cells: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, rf"^\s*{_SIGN}{pattern}\s*$").to_numpy(zero_copy_only=False))
