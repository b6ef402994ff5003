"""Documents for a language model, through a tokenizer: packed into windows, or one in each sample."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortsweep.config.data import PARTS, Data
from ortsweep.data.context import length_to_fill
from ortsweep.data.readers.flags import FIRST, UNCOUNTED, without_flags
from ortsweep.data.readers.sequences import Encoding, whole_sequences
from ortsweep.data.readers.source import Files, Source, Workers
from ortsweep.data.readers.tables.schema import text_key
from ortsweep.data.readers.tables.survey import read_tables
from ortsweep.data.readers.text import Spool, Stretch, blocks_of, windows_of
from ortsweep.data.shards.pb import Batch
from ortsweep.data.split import Assignment, assign_samples, stretches
from ortsweep.data.tokenizer import end_token, start_tokens, tokens_of


class Joints(NamedTuple):
    """The flagged tokens that join documents into one text."""

    opening: list[int]  # before the first
    before: list[int]  # each
    after: list[int]

    @classmethod
    def of(cls, start: list[int], end: int, separates: bool) -> "Joints":
        if start == [end]:  # one token ends a document and starts the next
            return cls([end | FIRST], [], [end | FIRST])
        first, *others = (token | UNCOUNTED * separates for token in start)
        return cls([], [first | FIRST, *others], [end])


def read_documents(files: Files, data: Data, workers: Workers, tokenizer: Any) -> Source:
    """Each text file, or each row of a table, is a document. It gets the tokenizer's start and end tokens."""
    start, end = start_tokens(tokenizer), end_token(tokenizer)
    if data.pack is not False:
        texts, facts = joined_texts(files, data, workers, tokenizer, Joints.of(start, end, data.separate_documents))
        finish = functools.partial(without_flags, with_positions=data.separate_documents)
        fitted = data.model_copy(update={"context": facts.get("context", data.context)})
        windows = windows_of(texts, fitted, "tokens", finish=finish)
        return Source(windows, facts | {"start_token_ids": start, "packed": True}, is_split=True)
    rows = rows_of_documents(files, data, workers)
    rows.facts["start_token_ids"] = start

    def documents(chunk: Batch) -> list[np.ndarray]:
        before = [token | UNCOUNTED for token in start]
        return [np.array([*before, *each, end]) for each in tokens_of(chunk[text_key(0)].tolist(), tokenizer)]

    return whole_sequences(rows, data, workers, Encoding("texts", documents, tokenizer.pad_token_id or 0, packs=False))


def rows_of_documents(files: Files, data: Data, workers: Workers) -> Source:
    """Reads the texts of tables that have no labels."""
    return read_tables(files, data.model_copy(update={"pack": True}), workers)


def joined_texts(
    files: Files, data: Data, workers: Workers, tokenizer: Any, joints: Joints
) -> tuple[dict[str, Stretch], dict[str, Any]]:
    """Returns the tokens of each part's documents as one text, and the facts of a table and of an automatic context."""
    if data.format == "text":
        texts, facts = _text_of_files(files, data, workers, tokenizer, joints), {}
        longest = max(each.length for each in texts["train"].spools)
    else:
        rows = rows_of_documents(files, data, workers)
        (texts, longest), facts = _text_of_rows(rows, data, workers, tokenizer, joints), rows.facts
    return texts, facts | ({"context": length_to_fill(len(texts["train"]), data, longest)} if data.is_limit() else {})


def _text_of_files(files: Files, data: Data, workers: Workers, tokenizer: Any, joints: Joints) -> dict[str, Stretch]:
    """The end of the training text is held out."""

    def spooled(path: Path) -> Spool:
        spool = Spool(workers.scratch)
        for block in blocks_of(path):
            if tokens := tokens_of([block], tokenizer)[0]:
                spool.append(tokens if spool.length else [*joints.before, *tokens])
            workers.advance(len(block))
        return spool.append(joints.after) if spool.length else spool

    opening = Spool(workers.scratch).append(joints.opening)
    spools = workers.map("characters tokenized", spooled, files)
    texts = {part: Stretch.whole([opening, *each]) for part, each in spools.items()}
    # The last token that one part predicts is the first input of the next.
    whole = texts["train"]
    return texts | {
        part: Stretch(whole.spools, a, b + 1) for part, (a, b) in stretches(max(len(whole) - 1, 0), data).items()
    }


def _text_of_rows(
    rows: Source, data: Data, workers: Workers, tokenizer: Any, joints: Joints
) -> tuple[dict[str, Stretch], int]:
    """Whole documents are held out. The longest one's number of tokens is returned too."""
    longest = [0]  # of each chunk

    def spooled(assignment: Assignment) -> dict[str, Spool]:
        spools = {part: Spool(workers.scratch) for part in PARTS}
        for part, chunk in assignment.chunks(workers):
            documents = list(filter(None, tokens_of(chunk[text_key(0)].tolist(), tokenizer)))
            longest.append(max(map(len, documents), default=0))
            spools[part].append([token for each in documents for token in (*joints.before, *each, *joints.after)])
        return spools

    assignments = assign_samples(rows, data)
    opening = Spool(workers.scratch).append(joints.opening)
    spools = workers.map(
        "documents tokenized", spooled, {"": assignments}, sum(each.sample_range.samples for each in assignments)
    )[""]
    texts = {part: Stretch.whole([opening, *(each[part] for each in spools)]) for part in PARTS}
    return texts, max(longest) + sum(map(len, joints))
