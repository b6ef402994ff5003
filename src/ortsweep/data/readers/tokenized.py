"""Text through a Hugging Face tokenizer: a padded sample for each row of a table, or documents packed into windows."""

import functools
import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.config.data import PARTS, Data
from ortsweep.config.values import show
from ortsweep.data.hub import import_transformers
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.source import Files, SampleRange, Source, Workers, length_of, steps
from ortsweep.data.readers.tables.schema import text_key
from ortsweep.data.readers.tables.survey import read_tables
from ortsweep.data.readers.text import (
    ATTENTION_MASK,
    INPUT_IDS,
    TOKEN_TYPE_IDS,
    Spool,
    Stretch,
    blocks_of,
    size_of_tokens,
    windows_of,
)
from ortsweep.data.shards.pb import Batch
from ortsweep.data.split import Assignment, assign_samples, stretches
from ortsweep.errors import UserError, first_line
from ortsweep.store.pretrained import Pretrained

logger = logging.getLogger(__name__)

_TOKENIZING = threading.Lock()  # a tokenizer keeps each call's settings, and has threads of its own


def load_tokenizer(source: Pretrained) -> Any:
    """Loads a Hugging Face tokenizer from local files. Raises UserError if it is incomplete or needs its own code."""
    transformers = import_transformers(source)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.folder, local_files_only=True, trust_remote_code=False, padding_side="right"
        )
    except Exception as error:
        logger.info("The tokenizer's traceback:", exc_info=True)
        raise UserError(
            f"{source} could not be loaded ({first_line(error)}). "
            "Set `data.tokenizer` to one that is whole and needs no code of its own."
        ) from None
    # Without a vocabulary file, transformers makes a tokenizer to which every word is unknown.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise source.incomplete()
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def read_tokenized(files: Files, data: Data, workers: Workers, tokenizer: Any) -> Source:
    """The reader of tables and text files with a tokenizer."""
    if data.format == "text":
        source = _packed_files(files, data, workers, tokenizer)
    elif data.pack:
        source = _packed_rows(read_tables(files, data, workers), data, workers, tokenizer)
    else:
        source = _padded_rows(read_tables(files, data, workers), files, data, tokenizer)
    facts = {"tokenizer": data.tokenizer, "vocabulary_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    return replace(source, facts=source.facts | facts | {"context": data.context}, size=size_of_tokens(data))


def _padded_rows(rows: Source, files: Files, data: Data, tokenizer: Any) -> Source:
    sides = len(rows.facts["columns"])
    shortest = tokenizer.num_special_tokens_to_add(pair=sides == 2) + sides
    if data.context < shortest:
        raise UserError(f"{show('data.context', data.context)} leaves no room for text. Set at least {shortest}.")
    reported = set()

    def chunks(sample_range: SampleRange, path: Path) -> Iterator[Batch]:
        truncated = longest = 0
        for whole, run in (
            (each, run) for each in sample_range.chunks() for run in steps(length_of(each), data.context)
        ):
            chunk = {name: values[run] for name, values in whole.items()}
            batch, lengths = padded(chunk, data.context, tokenizer)
            yield batch | {LABELS: chunk[LABELS]}
            truncated, longest = truncated + int((lengths > data.context).sum()), max(longest, lengths.max())
        if truncated and path not in reported:
            reported.add(path)
            logger.warning(
                "%d of the %d texts in %s were truncated to %s. The longest has %d tokens.",
                *(truncated, sample_range.samples, path, show("data.context", data.context), longest),
            )

    sample_ranges = {
        part: [
            SampleRange(sample_range.samples, functools.partial(chunks, sample_range, path))
            for sample_range, path in zip(each, files[part], strict=True)
        ]
        for part, each in rows.sample_ranges.items()
    }
    return replace(rows, sample_ranges=sample_ranges)


def padded(chunk: Batch, context: int, tokenizer: Any) -> tuple[Batch, np.ndarray]:
    """A table's texts as tensors, and the number of tokens that each row had before."""
    sides = [chunk[key].tolist() for key in map(text_key, range(2)) if key in chunk]
    with _TOKENIZING:
        encoded = tokenizer(*sides, return_attention_mask=True)
        lengths = np.array([len(tokens) for tokens in encoded[INPUT_IDS]])
        if lengths.max() > context:
            encoded = tokenizer(*sides, return_attention_mask=True, truncation=True, max_length=context)
    fillers = {INPUT_IDS: tokenizer.pad_token_id or 0, ATTENTION_MASK: 0, TOKEN_TYPE_IDS: 0}
    return {name: filled(encoded[name], context, fillers[name]) for name in fillers if name in encoded}, lengths


def filled(rows: list[list[int]], length: int, filler: int) -> np.ndarray:
    """Returns rows of token ids as one array, each padded on the right to `length`."""
    return np.array([row + [filler] * (length - len(row)) for row in rows], np.int64)


def tokens_of(texts: Sequence[str], tokenizer: Any) -> list[list[int]]:
    """Returns the token ids of each text, without special tokens. Several threads may call it."""
    with _TOKENIZING:
        return list(tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False)[INPUT_IDS])


def end_token(tokenizer: Any) -> int:
    """Returns the token that follows each document. It also comes before the first, so that its start is predicted."""
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end is None:
        raise UserError(
            f"The tokenizer '{tokenizer.name_or_path}' has no end-of-text token to put between documents. "
            "Save it with an `eos_token`, or name another in `data.tokenizer`."
        )
    return int(end)


def _packed_files(files: Files, data: Data, workers: Workers, tokenizer: Any) -> Source:
    end = end_token(tokenizer)

    def spooled(path: Path) -> Spool:
        spool = Spool(workers.scratch)
        for block in blocks_of(path):
            spool.append(tokens_of([block], tokenizer)[0])
            workers.advance(len(block))
        return spool.append([end]) if spool.length else spool

    start = Spool(workers.scratch).append([end])
    spools = workers.map("characters tokenized", spooled, files)
    texts = {part: Stretch.whole([start, *each]) for part, each in spools.items()}
    # The last token that one part predicts is the first input of the next.
    whole = texts["train"]
    texts |= {part: Stretch(whole.spools, a, b + 1) for part, (a, b) in stretches(len(whole) - 1, data).items()}
    return Source(windows_of(texts, data, "tokens"), {"packed": True}, is_split=True)


def _packed_rows(rows: Source, data: Data, workers: Workers, tokenizer: Any) -> Source:
    """Whole documents are held out."""
    end = end_token(tokenizer)

    def spooled(assignment: Assignment) -> dict[str, Spool]:
        spools = {part: Spool(workers.scratch) for part in PARTS}
        for part, chunk in assignment.chunks(workers):
            documents = filter(None, tokens_of(chunk[text_key(0)].tolist(), tokenizer))
            spools[part].append([token for tokens in documents for token in (*tokens, end)])
        return spools

    assignments = assign_samples(rows, data)
    start = Spool(workers.scratch).append([end])
    spools = workers.map(
        "documents tokenized", spooled, {"": assignments}, sum(each.sample_range.samples for each in assignments)
    )[""]
    texts = {part: Stretch.whole([start, *(each[part] for each in spools)]) for part in PARTS}
    return Source(windows_of(texts, data, "tokens"), rows.facts | {"packed": True}, is_split=True)
