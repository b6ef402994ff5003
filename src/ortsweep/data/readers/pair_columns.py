"""Finds the anchors, positives and negatives in the rows of a table, by their columns' names."""

import ast
import functools
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ortsweep.config.data import Data
from ortsweep.config.values import show
from ortsweep.data.readers.conversations.records import Record, Records, lookup
from ortsweep.data.readers.names import is_identifier, key_of, select
from ortsweep.data.readers.rows import Lacking, cell_of
from ortsweep.errors import UserError, list_some

logger = logging.getLogger(__name__)

ANCHORS = ("anchor", "query", "question", "sentence1", "sentence_1", "text1", "text_1", "question1", "sent0")
POSITIVES = (
    *("positive", "positives", "pos", "positive_passages", "document", "doc", "passage", "answer", "context"),
    *("sentence2", "sentence_2", "text2", "text_2", "question2", "sent1"),
)
_LISTS = ("texts", "set", "sentences")  # an anchor, its positive and any negatives in one cell
_NEGATIVE = re.compile(r"(hard[_-]?)?neg(ative)?s?(_passages)?[_-]?\d*")
_JUDGEMENTS = ("label", "labels", "score", "similarity", "is_duplicate")
_QUOTED = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'""")
# As pandas and datasets put one into a CSV file. The second leaves out the commas.
_WRITTEN_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED.pattern})[\s,]*+)*+\]")
_ROWS_SEARCHED = 256


class Pair(NamedTuple):
    """An anchor and one of its positives."""

    place: str  # its file and line, for messages
    anchor: str
    positive: str
    negatives: list[str]


class PairFile:
    """One file, which can be read several times. Only the first training file must have all of `data.text`."""

    def __init__(self, path: Path, data: Data, is_first: bool) -> None:
        self._data, self._path = data, path
        self._records = Records(path, data.format, data.text or (*ANCHORS, *POSITIVES), data.sheet, keeps_spaces=False)
        if not (first := list(itertools.islice(self._records, _ROWS_SEARCHED))):
            raise UserError(f"{path} has no rows. Add the pairs, or leave the file out.")
        names = list(dict.fromkeys(name for record in first for name in names_in(record)))
        self.columns = self._named(names, is_first) if data.text else self._usual(names, first[0])
        """Those of the anchor and the positive, or the one that has both. Then those of negatives, if named."""

    def pairs(self) -> Iterator[Pair | None]:
        """Yields None for a row that is dropped."""
        for record in self._records:
            try:
                yield from self._pairs_in(record)
            except Lacking:
                if self._data.missing != "drop":
                    raise
                yield None

    def _pairs_in(self, record: Record) -> Iterator[Pair]:
        anchors, *others = (texts_in(record, column) for column in self.columns)
        if not others:
            if len(anchors) < 2:
                raise Lacking(record, self.columns[0], "has fewer than two texts")
            anchors, others = anchors[:1], [anchors[1:2], anchors[2:]]
        if not anchors or not others[0]:
            raise Lacking(record, self.columns[bool(anchors)], "is empty")
        if len(anchors) > 1:
            raise UserError(f"{record.place}: the column '{self.columns[0]}' has several anchors. Give each a row.")
        if not self._data.text:  # in JSON, a row may have more columns than those before it
            others += [texts_in(record, name) for name in names_in(record) if _is_negative(name)]
        negatives = [text for texts in others[1:] for text in texts]
        return (Pair(record.place, anchors[0], positive, negatives) for positive in others[0])

    def _named(self, names: list[str], needs_all: bool) -> list[str]:
        given = self._data.text
        entries = [each for each in given if (found := _entry_of(each)) and key_of(found[0]) in map(key_of, names)]
        chosen = select(names + entries, given if needs_all else given[:2], "data.text", self._path)
        for pattern in given[2:]:
            with suppress(UserError):
                chosen += select(names + entries, [pattern], "data.text", self._path)
        if len(chosen) == 1 and not any(len(texts_in(each, chosen[0])) > 1 for each in self._records):
            raise UserError(f"{self._path}: {show('data.text', given)} names one text. Name the positives' column too.")
        return list(dict.fromkeys(chosen))

    def _usual(self, names: list[str], first: Record) -> list[str]:
        anchors, positives = named_as(ANCHORS, names), named_as(POSITIVES, names)
        judgements = named_as(_JUDGEMENTS, names)
        rest = [name for name in names if not (is_identifier(name) or _is_negative(name) or name in judgements)]
        chosen = [*anchors[:1], *positives[:1]]
        is_clear = len(anchors) == len(positives) == 1
        if len(chosen) < 2:
            if lists := [name for name in named_as(_LISTS, names) if len(texts_in(first, name)) > 1]:
                chosen, is_clear = lists[:1], True
            elif len(rest) == 2 and all(map(_may_be_a_name, rest)):
                chosen = sorted(rest, key=lambda name: (name not in anchors, name in positives))
            else:
                raise UserError(
                    f"{self._path} has no columns such as anchor and positive, or query and document. Name them in "
                    f"`data.text`, followed by those of any negatives. It has {list_some(each[:40] for each in names)}."
                )
        if not is_clear:
            logger.warning(
                "%s: '%s' is taken for the anchors, and '%s' for the positives. `data.text` names them.",
                *(self._path, *chosen),
            )
        if judgements:
            logger.warning(
                "%s: the column '%s' is not read, and every row is taken for a pair that matches. Remove the rows that "
                "do not. Naming the texts' columns in `data.text` ends this warning.",
                *(self._path, judgements[0]),
            )
        return chosen


def names_in(record: Record) -> Iterator[str]:
    """Yields the columns of a row. An object that is no text stands for its fields, as `a.b`."""
    for name, cell in record.cells.items():
        is_nested = isinstance(cell, dict) and lookup(cell, "text") is None
        yield from (f"{name}.{field}" for field in cell) if is_nested else [name]


def named_as(usual: Sequence[str], names: Sequence[str]) -> list[str]:
    """Returns the columns that have one of the usual names, in the order of those."""
    return [name for each in usual for name in names if key_of(name).rpartition(".")[2] == each]


def texts_in(record: Record, column: str) -> list[str]:
    """Returns the texts of a cell, less the empty ones. `a.0` is the first entry of the list `a`."""
    if (cell := cell_of(record, column)) is None and (entry := _entry_of(column)):
        return texts_in(record, entry[0])[entry[1] : entry[1] + 1]

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, str) and _WRITTEN_LIST.fullmatch(value):
            with suppress(SyntaxError, ValueError):
                value = list(map(ast.literal_eval, _QUOTED.findall(value)))
        if isinstance(value, list):
            yield from (text for each in value for text in texts(each))
        elif isinstance(value, dict) and (text := lookup(value, "text")) is not None:
            yield from texts(text)
        elif isinstance(value, dict | bytes):
            raise UserError(f"{record.place}: the column '{column}' holds {str(cell)[:60]}. Give a text, or a list.")
        elif value is not None and str(value).strip():
            yield str(value)

    return list(texts(cell))


def _entry_of(column: str) -> tuple[str, int] | None:
    outer, _, number = column.rpartition(".")
    return (outer, int(number)) if outer and number.isdecimal() else None


@functools.lru_cache(1024)
def _is_negative(name: str) -> bool:
    return any(map(_NEGATIVE.fullmatch, key_of(name).split(".")))


def _may_be_a_name(name: str) -> bool:
    """If not, the file has no header, and this is a text of its first row."""
    return len(name.split()) <= 3 and not name.endswith(tuple(".?!"))
