"""Questions with their contexts and answers, from tables or from SQuAD's nested JSON."""

import ast
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ortsweep.config.data import Data
from ortsweep.config.values import show
from ortsweep.data.readers.conversations.records import Record, Records, lookup
from ortsweep.data.readers.names import key_of
from ortsweep.data.readers.rows import Lacking, cell_of, choose_column
from ortsweep.errors import UserError

USUAL_QUESTIONS = ("question", "query")
USUAL_CONTEXTS = ("context", "passage", "paragraph", "document", "text")
_USUAL_ANSWERS = ("answers", "answer", "answers.text", "answer.text", "answer_text", "label")
_STARTS = ("answer_start", "answer_starts", "start")
_LEVELS = ("data", "paragraphs", "qas")  # of SQuAD's own files
_BEFORE_A_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)(\s+(?=['"\d-]))?""")


class Answer(NamedTuple):
    """A true answer."""

    text: str
    given_start: int | None  # in characters
    span: tuple[int, int] | None  # where the context really has it

    @property
    def has_moved(self) -> bool:
        return self.span is not None and self.given_start not in (None, self.span[0])


class Question(NamedTuple):
    """One row. Without answers, its context does not answer it."""

    place: str
    text: str
    context: str
    answers: Sequence[Answer] = ()
    is_blank: bool = False  # its answer's cell is, which may also be an oversight


def question_records(path: Path, usual_format: str | None, named: Sequence[str], sheet: str | None) -> Iterator[Record]:
    """Yields a record for each question. `named` are columns that the file may have besides the usual ones."""
    expected = [*named, *USUAL_QUESTIONS, *USUAL_CONTEXTS, *_USUAL_ANSWERS]
    for record in Records(path, usual_format, expected, sheet, keeps_spaces=True):
        yield from _unnested(record)


def _unnested(record: Record) -> Iterator[Record]:
    for level in _LEVELS if record.get(*USUAL_QUESTIONS) is None else ():
        if isinstance(inner := record.cells.get(level), list) and all(isinstance(each, dict) for each in inner):
            shared = {name: cell for name, cell in record.cells.items() if name != level}
            for number, cells in enumerate(inner, 1):
                yield from _unnested(Record(f"{record.place}, {level} {number}", shared | cells))
            return
    yield record


def asked_in(record: Record, columns: Sequence[str]) -> Question:
    """Returns the question and the context that these two columns hold."""
    question, context = (_text(cell_of(record, column), record, column) for column in columns)
    for column, text in zip(columns, (question, context), strict=True):
        if not text.strip():
            raise Lacking(record, column, "is empty")
    return Question(record.place, question.strip(), context)


def _text(cell: Any, record: Record, column: str) -> str:
    if not isinstance(cell, str | int | float | None) or re.search("[\ud800-\udfff]", str(cell)):
        raise UserError(f"{record.place}: the column '{column}' holds {cell!a:.60}. Give a text.")
    return "" if cell is None else str(cell)


class QuestionFiles:
    """Reads the rows of a source's files, and notes their columns on the way."""

    def __init__(self, data: Data) -> None:
        if len(data.text) == 1:
            raise UserError(f"{show('data.text', data.text)} must name two columns: the question's and the context's.")
        self._data = data
        self.columns: dict[Path, tuple[str, str, str]] = {}  # of each file's questions, contexts and answers

    def questions(self, path: Path) -> Iterable[Question | None]:
        """Yields None for a row that is dropped, since it lacks a value."""
        data = self._data
        for record in question_records(path, data.format, [*data.text, *data.label], data.sheet):
            if path not in self.columns:
                self.columns[path] = (
                    choose_column(record, data.text[:1], USUAL_QUESTIONS, "data.text"),
                    choose_column(record, data.text[1:], USUAL_CONTEXTS, "data.text"),
                    choose_column(record, data.label, _USUAL_ANSWERS, "data.label"),
                )
            try:
                question = _answered(asked_in(record, self.columns[path][:2]), record, self.columns[path][2])
            except Lacking:
                if data.missing != "drop":
                    raise
                yield None
            else:
                yield None if question.is_blank and data.missing == "drop" else question


def _answered(question: Question, record: Record, column: str) -> Question:
    if str(record.get("is_impossible")).strip().lower() in ("true", "1", "1.0", "yes"):
        return question
    if (cell := cell_of(record, column)) is None and key_of(column) not in map(key_of, record.cells):
        raise Lacking(record, column, "is missing")
    starts = [f"{column.rpartition('.')[0] or column}.{name}" for name in _STARTS]
    given_starts = next((x for name in (*starts, *_STARTS) if (x := cell_of(record, name)) is not None), None)
    # An answer may itself look like a list, as [1] does.
    cell = _parsed(cell) if isinstance(cell, str) and cell.strip() not in question.context.replace("[]", "") else cell
    answers = []
    for given, start in _pairs(cell, _parsed(given_starts), record, column):
        if text := (spaced := _text(given, record, column)).strip():
            start = _position(start, record)
            start = None if start is None else start + spaced.index(text)
            answers.append(Answer(text, start, _span_of(text, start, question.context)))
    return question._replace(answers=answers, is_blank=not answers and not isinstance(cell, list | dict))


def _parsed(cell: Any) -> Any:
    """A CSV file holds a list or an object as JSON, or as Python and NumPy print it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            # NumPy prints a list without commas, and Python would join its texts.
            listed = _BEFORE_A_GAP.sub(lambda x: x[1] + "," * bool(x[2]), cell.strip())
            return ast.literal_eval(_WithoutArrays().visit(ast.parse(listed, mode="eval")))
    return cell


class _WithoutArrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        return node.args[0] if node.args else node


def _pairs(cell: Any, starts: Any, record: Record, column: str) -> Iterator[tuple[Any, Any]]:
    """Each answer's text and start."""
    if isinstance(cell, dict):
        if cell and {"text", "answer"}.isdisjoint(map(key_of, cell)):
            raise UserError(f"{record.place}: the column '{column}' holds {cell!s:.60}. Give each answer a 'text'.")
        yield from _pairs(lookup(cell, "text", "answer"), lookup(cell, *_STARTS), record, column)
        return
    texts = cell if isinstance(cell, list) else [cell]
    starts = starts if isinstance(starts, list) else [starts]
    for text, start in zip(texts, [*starts, *[None] * len(texts)], strict=False):
        yield from _pairs(text, None, record, column) if isinstance(text, dict) else [(text, start)]


def _position(start: Any, record: Record) -> int | None:
    if start is None or not str(start).strip():
        return None
    with suppress(ValueError):
        if (number := float(str(start).removesuffix(",0"))).is_integer():
            return int(number) if number >= 0 else None
    raise UserError(f"{record.place}: the answer starts at {start!r:.60}. Give the number of characters before it.")


def _span_of(text: str, start: int | None, context: str) -> tuple[int, int] | None:
    """The occurrence nearest to `start`, or else the first. Whole words go first, and then the same spelling."""
    if start is not None and context.startswith(text, start):
        return start, start + len(text)
    forms = dict.fromkeys([text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))])
    loosely = "(?i:" + "|".join(r"\s+".join(map(re.escape, each.split())) for each in forms) + ")"
    for pattern in (rf"(?<!\w){re.escape(text)}(?!\w)", rf"(?<!\w){loosely}(?!\w)", loosely):
        if spans := [each.span() for each in re.finditer(pattern, context)]:
            return min(spans, key=lambda span: abs(span[0] - (start or 0)))
    return None
