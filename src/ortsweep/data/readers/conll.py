"""CoNLL files: a word and its tags on each line, and an empty line after each sentence."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ortsweep.data.readers.conll_columns import NO_WORD, Layout, Wanted, is_header, is_title, layout_of
from ortsweep.data.readers.conversations.records import Record
from ortsweep.data.readers.opening import TextFile
from ortsweep.data.readers.tables.json_lines import AROUND_A_LINE
from ortsweep.errors import UserError

logger = logging.getLogger(__name__)

# "#" is also a word, so only these are comments for certain, and only before a sentence.
_COMMENT = re.compile(r"#\s*([\w.-]+( \w+)? =|newdoc\b|newpar\b|(begin|end) document\b)", re.IGNORECASE)
_DOCUMENT = re.compile(r"(^|\s)-DOCSTART-", re.IGNORECASE)
_QUOTED = re.compile(r'".*"')
_DELIMITERS = ";|,"  # besides tabs and spaces
_LINES_JUDGED, _LINES_OF_TEXT_JUDGED = 5000, 20


class _Line(NamedTuple):
    number: int
    text: str
    cells: list[str]  # none between sentences


def sentences_in(path: Path, wanted: Wanted) -> Iterator[Record]:
    """Yields each sentence with a list for each column. These are named from "1", by a header, "words" and "tags"."""
    file = TextFile(path)
    if not (blocks := _first_blocks(file)):
        return
    first = blocks[0][0]
    for line in itertools.chain(*blocks):
        _require_width(line, len(first.cells), path)
    above = _headers([line.cells for line in itertools.chain(*blocks)], wanted)
    if above:
        shown = " / ".join(map(" ".join, above))
        logger.warning("%s, line %d starts a header, which holds no words: %s.", path, first.number, shown)
    if not (rows := [kept for block in blocks if (kept := [x.cells for x in block if x.cells not in above])]):
        return
    layout = layout_of(rows, above[-1] if above else [], wanted, path)
    for block in _blocks(_lines(file), len(first.cells)):
        for line in block:
            _require_width(line, len(first.cells), path)
        for lines in _sentences([line for line in block if line.cells not in above], layout):
            columns = [list(each) for each in zip(*(line.cells for line in lines), strict=True)]
            yield Record(f"{path}, line {lines[0].number}", {name: columns[at] for name, at in layout.places.items()})


def is_tagged(path: Path, tags: Collection[str]) -> bool:
    """Whether a text file is CoNLL with these tags, and not running text."""
    lines = itertools.islice(itertools.chain(*_first_blocks(TextFile(path))), _LINES_OF_TEXT_JUDGED)
    rows = [line.cells for line in lines if not line.text.startswith("#")]
    is_even = len(set(map(len, rows))) == 1 and len(rows[0]) > 1
    above = _headers(rows, Wanted()) if is_even else []
    # Uneven lines count too, so that they are refused. But running text may well start with "O".
    rows = [row if is_even else row[1:] for row in rows if row not in above]
    return bool(rows) and not any(map(set(tags).isdisjoint, rows))


def _headers(rows: list[list[str]], wanted: Wanted) -> list[list[str]]:
    """The header, if there is one, after any title that has as many columns."""
    if len(rows) > 1 and is_title(rows[0], rows[1], rows[2:]):
        return rows[:2]
    return rows[: is_header(rows[0], rows[1:], wanted)]


def _require_width(line: _Line, width: int, path: Path) -> None:
    if len(line.cells) != width:
        raise UserError(
            f"{path}, line {line.number} has {len(line.cells)} columns, but the first word has {width}. "
            "Give each word a line with its tags, put an empty line after each sentence, and remove any title."
        )


def _lines(file: TextFile) -> Iterator[_Line]:
    with file.open() as text:
        lines = (line.strip(AROUND_A_LINE) for line in text)
        start = list(itertools.islice(lines, _LINES_JUDGED))
        delimiter = _delimiter_of([line for line in start if line and not line.startswith(("#", "-"))])
        for number, line in enumerate(itertools.chain(start, lines), 1):
            if delimiter:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            else:
                cells = line.split("\t") if "\t" in line else re.split(" +", line)
            cells = _unquoted(list(map(str.strip, cells)))
            yield _Line(number, line, cells if any(cells) and not _DOCUMENT.search(" ".join(cells)) else [])


def _unquoted(cells: list[str]) -> list[str]:
    """A quote is also a word. But R quotes all of a line's cells, and writers of CSV quote that word."""
    if len(cells) > 1 and all(map(_QUOTED.fullmatch, cells)):
        return [cell[1:-1].replace('""', '"') for cell in cells]
    return ['"' if cell == '""""' else cell for cell in cells]


def _delimiter_of(lines: list[str]) -> str | None:
    """The one that is on every line, unless that also holds for tabs or spaces of their own."""
    for each in _DELIMITERS:
        is_spaced = all("\t" in line or re.search(f"[^{each}] +[^{each}]|^[{each}] ", line) for line in lines)
        if not is_spaced and all(each in line for line in lines):
            return each
    return None


def _first_blocks(file: TextFile) -> list[list[_Line]]:
    lines = list(itertools.islice(_lines(file), _LINES_JUDGED))
    widths = Counter(len(line.cells) for line in lines if line.cells and not line.text.startswith("#"))
    return list(_blocks(lines, max(widths, key=widths.__getitem__, default=0)))


def _blocks(lines: Iterable[_Line], width: int) -> Iterator[list[_Line]]:
    for has_words, group in itertools.groupby(lines, lambda line: bool(line.cells)):
        if has_words and (words := _without_comments(list(group), width)):
            yield words


def _without_comments(block: list[_Line], width: int) -> list[_Line]:
    firsts = [line.cells[0] for line in block if not line.text.startswith("#")]
    is_numbered = width > 2 and firsts[:1] in (["0"], ["1"]) and all(each[:1].isdecimal() for each in firsts)

    def is_comment(line: _Line) -> bool:
        is_no_word = is_numbered or 0 < width != len(line.cells)
        return bool(_COMMENT.match(line.text) or (is_no_word and re.match(r"#+\s", line.text)))

    return list(itertools.dropwhile(is_comment, block))


def _sentences(lines: list[_Line], layout: Layout) -> Iterator[list[_Line]]:
    """Where the words are numbered, a sentence also ends if the count starts again."""
    if (at := layout.counter) is not None:
        lines = [line for line in lines if not NO_WORD.fullmatch(line.cells[at])]
    starts = [
        place
        for place, line in enumerate(lines)
        if not place or (at is not None and line.cells[at] == lines[0].cells[at])
    ]
    return (lines[start:end] for start, end in itertools.pairwise([*starts, len(lines)]))
