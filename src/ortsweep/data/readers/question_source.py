"""The reader of questions: checks each row, holds out whole questions, and hands on their windows."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortsweep.config.data import PARTS, Data
from ortsweep.config.values import show
from ortsweep.data.readers.question_windows import QUESTION, TEXTS, Window, Windowing, places_in
from ortsweep.data.readers.questions import Question, QuestionFiles
from ortsweep.data.readers.rows import in_groups
from ortsweep.data.readers.source import Files, SampleRange, Source, Workers
from ortsweep.data.shards.pb import Batch
from ortsweep.data.split import held_out
from ortsweep.errors import UserError

logger = logging.getLogger(__name__)

_USUAL_LONGEST = 30  # tokens that a predicted answer may always have

_LACKING = "lack a value, and are left out."
_BLANK = "have an empty answer, and count as unanswerable. To leave them out, set `data.missing: drop`."
_MOVED = "have an answer that is not at its `answer_start`. The nearest place that has it is taken."
_ABSENT = "have no answer that is in their context, and are left out. Spell the answers as the context does."
_CROWDED = "leave their context less than a quarter of {context}, and are left out. Raise that."
_SEVERED = (
    "have no answer that lies whole in a window, so training leaves them out. Raise {context}, or lower `data.stride`."
)


class _Row(NamedTuple):
    """What the first reading finds out about a question."""

    key: bytes  # which is the same if it comes again
    windows: int  # 0 if it is left out
    can_train: bool
    is_unanswerable: bool
    answer_tokens: int
    text_bytes: int  # that TEXTS needs


def read_questions(files: Files, data: Data, workers: Workers, windowing: Windowing) -> Source:
    """Reads every file through, and again for each part that gets some of its questions."""
    reader = QuestionFiles(data)
    surveys = workers.map("questions checked", partial(_surveyed, reader, windowing, workers), files)
    # A question that comes twice goes to one part. No setting of the windows changes which part that is.
    keys = dict.fromkeys(row.key for rows in surveys["train"] for row in rows)
    owners = {key: PARTS[number] for key, number in zip(keys, held_out(len(keys), None, data), strict=True)}
    kept: dict[str, list[tuple[Path, dict[int, _Row]]]] = {part: [] for part in PARTS}
    for source, part in itertools.product(surveys, PARTS):
        for path, rows in zip(files[source], surveys[source], strict=True):
            own = {at: x for at, x in enumerate(rows) if part == (owners[x.key] if source == "train" else source)}
            own = {at: x for at, x in own.items() if x.windows and (x.can_train or part != "train")}
            kept[part] += [(path, own)] if own else []
    in_part = {part: [row for _, rows in each for row in rows.values()] for part, each in kept.items()}

    def chunks(path: Path, rows: dict[int, _Row], part: str, first: int) -> Iterator[Batch]:
        questions = (each for at, each in enumerate(filter(None, reader.questions(path))) if at in rows)
        numbered = ((at, x) for at, windows in enumerate(windowing.windows(questions), first) for x in windows)
        width = max(row.text_bytes for row in in_part[part])
        for group in in_groups(numbered):
            numbers, windows = zip(*group, strict=True)
            batch = windowing.batch(windows)
            yield batch if part == "train" else batch | _for_figures(numbers, windows, data.context, width)

    ranges: dict[str, list[SampleRange]] = {part: [] for part in PARTS}
    for part, each in kept.items():
        firsts = itertools.accumulate((len(rows) for _, rows in each), initial=0)
        for (path, own), first in zip(each, firsts, strict=False):
            samples = sum(row.windows for row in own.values())
            ranges[part].append(SampleRange(samples, partial(chunks, path, own, part, first)))
    *columns, label = reader.columns[files["train"][0]]
    facts: dict[str, Any] = {"columns": columns, "label": [label], "stride": data.stride}
    facts |= {"questions": {part: len(rows) for part, rows in in_part.items()}}
    facts |= {"has_unanswerable": any(row.is_unanswerable for row in in_part["train"])}
    facts |= {"longest_answer": max([_USUAL_LONGEST, *(row.answer_tokens for row in in_part["train"])])}
    return Source(ranges, facts, is_split=True, fillers=windowing.fillers)


def _for_figures(numbers: Sequence[int], windows: Sequence[Window], length: int, width: int) -> Batch:
    texts = np.stack([np.frombuffer(each.texts().ljust(width), np.uint8) for each in windows])
    return places_in(windows, length) | {QUESTION: np.array(numbers), TEXTS: texts}


def _surveyed(reader: QuestionFiles, windowing: Windowing, workers: Workers, path: Path) -> list[_Row]:
    rows, counts, firsts, total = [], Counter[str](), dict[str, str](), 0
    for group in in_groups(reader.questions(path)):
        questions = list(filter(None, group))
        counts[_LACKING] += len(group) - len(questions)
        for question, windows in zip(questions, windowing.windows(questions), strict=True):
            problem = _problem_of(question, windows)
            if problem:
                counts[problem] += 1
                firsts.setdefault(problem, f" The first is {question.place}.")
            rows.append(_row_of(question, [] if problem == _ABSENT else windows))
        total += len(group)
        workers.advance(len(group))
    context = show("data.context", windowing.context)
    reports = [
        f"{path}: {count} of the {total} questions {problem.format(context=context)}{firsts.get(problem, '')}"
        for problem, count in (+counts).most_common()
    ]
    if not any(row.windows and row.can_train for row in rows):
        raise UserError(reports[0] if reports else f"{path} has no rows. Add the samples, or leave the file out.")
    for report in reports:
        logger.warning("%s", report)
    return rows


def _problem_of(question: Question, windows: list[Window]) -> str | None:
    """The gravest one."""
    if question.answers and not any(each.span for each in question.answers):
        return _ABSENT
    if not windows:
        return _CROWDED
    if question.answers and not any(each.answer for each in windows):
        return _SEVERED
    return _BLANK if question.is_blank else _MOVED if any(each.has_moved for each in question.answers) else None


def _row_of(question: Question, windows: list[Window]) -> _Row:
    key = hashlib.blake2b(repr((question.text, question.context)).encode(), digest_size=12).digest()
    tokens = max((each.answer[1] - each.answer[0] + 1 for each in windows if each.answer), default=0)
    text_bytes = max((len(each.texts()) for each in windows), default=0)
    return _Row(key, len(windows), bool(tokens or not question.answers), not question.answers, tokens, text_bytes)
