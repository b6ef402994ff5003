"""Text through a Hugging Face tokenizer: chooses the reader, and makes a padded sample of each labelled row."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.config.data import Data
from ortsweep.data.context import USUAL_LONGEST
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.pretrained_classes import numbered_as_pretrained
from ortsweep.data.readers.conversations.finding import choose_template, has_labels, holds_conversations
from ortsweep.data.readers.conversations.labelled import COLUMN, LabelledConversations, conversation_of
from ortsweep.data.readers.conversations.messages import Columns
from ortsweep.data.readers.conversations.source import checked_template, facts_of, read_conversations
from ortsweep.data.readers.documents import read_documents
from ortsweep.data.readers.flags import bare
from ortsweep.data.readers.source import Files, SampleRange, Source, Workers, length_of, steps
from ortsweep.data.readers.tables.schema import text_key
from ortsweep.data.readers.tables.survey import read_tables
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS, TOKEN_TYPE_IDS, size_of_tokens
from ortsweep.data.shards.pb import Batch
from ortsweep.data.tokenizer import TOKENIZING, load_tokenizer, sizes_of
from ortsweep.errors import UserError
from ortsweep.store.pretrained import Pretrained

logger = logging.getLogger(__name__)


def read_tokenized(files: Files, data: Data, workers: Workers, pretrained: Pretrained, copy: Path, day: date) -> Source:
    """The reader of tables and text files with a tokenizer. It saves the tokenizer in the folder `copy`."""
    tokenizer, first = load_tokenizer(pretrained), files["train"][0]
    if is_chat := holds_conversations(first, data):
        choose_template(tokenizer, first, data, is_labelled := has_labels(first, data))
    elif data.chat_template or data.chat_template_args:
        key = "chat_template" if data.chat_template else "chat_template_args"
        raise UserError(
            f"`data.{key}` has no effect, since {first} is read as texts. Remove it, or name the "
            "conversations' column in `data.messages`."
        )
    tokenizer.save_pretrained(copy)  # before use, which leaves its truncation switched on
    if is_chat and is_labelled:
        source = numbered_as_pretrained(
            _labelled_conversations(files, data, workers, tokenizer, day), pretrained.folder
        )
    elif is_chat:
        source = read_conversations(files, data, workers, tokenizer, day)
    elif data.format == "text" or data.pack is not None:
        source = read_documents(files, data, workers, tokenizer)
    else:
        rows = numbered_as_pretrained(read_tables(files, data, workers), pretrained.folder)
        source = padded_rows(rows, files, data, tokenizer)
    return with_facts_of(tokenizer, source, data)


def _labelled_conversations(files: Files, data: Data, workers: Workers, tokenizer: Any, day: date) -> Source:
    template = checked_template(tokenizer, data, day)

    def encode(chunk: Batch) -> tuple[Batch, dict[str, np.ndarray]]:
        tokens = template.encode(list(map(conversation_of, chunk[text_key(0)])))
        batch = as_batch(tokens, tokenizer, data.context) | {LABELS: chunk[LABELS]}
        return batch, {"context": np.array(list(map(len, tokens)))}

    as_table = functools.partial(LabelledConversations, data=data, keeps_spaces=template.is_plain)
    rows = read_tables(files, data.model_copy(update={"text": [COLUMN]}), workers, seen_as=as_table)
    facts = facts_of(template, Columns.of(data), data, {}, writes=False)
    return replace(encoded_rows(rows, files, data, encode), facts=rows.facts | facts, fillers=fillers_of(tokenizer))


def with_facts_of(tokenizer: Any, source: Source, data: Data) -> Source:
    """Adds what dataset.json says of any text that went through a tokenizer."""
    facts = {"tokenizer": data.tokenizer, **sizes_of(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    facts |= {"context": source.facts.get("context", data.context)}
    facts |= {"separate_documents": True} if data.separate_documents else {}
    return replace(source, facts=source.facts | facts, size=source.size or size_of_tokens(data))


def require_room_for_text(data: Data, tokenizer: Any, sides: int = 1) -> None:
    """Raises UserError if the special tokens around one text, or a pair, would fill a sample."""
    shortest = tokenizer.num_special_tokens_to_add(pair=sides == 2) + sides
    if data.context < shortest:
        raise UserError(f"{data.shown()} leaves no room for text. Set at least {shortest}.")


def padded_rows(rows: Source, files: Files, data: Data, tokenizer: Any) -> Source:
    """Makes a sample of each row's text or pair of texts, with its labels if it has any."""
    require_room_for_text(data, tokenizer, len(rows.facts["columns"]))

    def encode(chunk: Batch) -> tuple[Batch, dict[str, np.ndarray]]:
        batch, lengths = padded(chunk, data.context, tokenizer)
        return batch | {name: x for name, x in chunk.items() if name == LABELS}, {"context": lengths}

    return replace(encoded_rows(rows, files, data, encode), fillers=fillers_of(tokenizer))


def encoded_rows(
    rows: Source,
    files: Files,
    data: Data,
    encode: Callable[[Batch], tuple[Batch, dict[str, np.ndarray]]],
) -> Source:
    """Makes a sample of each row, and warns of the texts that are truncated.

    For each key of `data` that does that, `encode` also returns the lengths of the whole texts.
    """
    reported = set()

    def chunks(sample_range: SampleRange, path: Path) -> Iterator[Batch]:
        truncated, longest, width = Counter[str](), Counter[str](), min(data.context, USUAL_LONGEST)
        for whole, run in ((each, run) for each in sample_range.chunks() for run in steps(length_of(each), width)):
            batch, lengths = encode({name: values[run] for name, values in whole.items()})
            yield batch
            for key, each in lengths.items():
                truncated[key] += int((each > (getattr(data, key) or data.context)).sum())
                longest[key] = max(longest[key], each.max())
        for key in (key for key in truncated if truncated[key] and (path, key) not in reported):
            reported.add((path, key))
            logger.warning(
                "%d of the %d texts in %s were truncated to %s. The longest has %d tokens.",
                *(truncated[key], sample_range.samples, path, data.shown(key), longest[key]),
            )

    sample_ranges = {
        part: [
            SampleRange(sample_range.samples, functools.partial(chunks, sample_range, path))
            for sample_range, path in zip(each, files[part], strict=True)
        ]
        for part, each in rows.sample_ranges.items()
    }
    return replace(rows, sample_ranges=sample_ranges)


def fillers_of(tokenizer: Any) -> dict[str, int]:
    """Returns the value that pads each tensor that a tokenizer may make."""
    return {INPUT_IDS: tokenizer.pad_token_id or 0, ATTENTION_MASK: 0, TOKEN_TYPE_IDS: 0}


def padded(chunk: Batch, context: int, tokenizer: Any, at_least: int = 0) -> tuple[Batch, np.ndarray]:
    """A table's texts as tensors as long as the longest, and the number of tokens that each row had before."""
    sides = [chunk[key].tolist() for key in map(text_key, range(2)) if key in chunk]
    with TOKENIZING:
        encoded = tokenizer(*sides, return_attention_mask=True)
        lengths = np.array([len(tokens) for tokens in encoded[INPUT_IDS]])
        if lengths.max() > context:
            encoded = tokenizer(*sides, return_attention_mask=True, truncation=True, max_length=context)
    fillers = fillers_of(tokenizer)
    return {name: filled(encoded[name], at_least, fillers[name]) for name in fillers if name in encoded}, lengths


def as_batch(sequences: Sequence[np.ndarray], tokenizer: Any, context: int, at_least: int = 0) -> Batch:
    """Cuts flagged tokens to `context`, and pads them to the longest."""
    return as_inputs([bare(each[:context]).tolist() for each in sequences], tokenizer, at_least)


def as_inputs(rows: list[list[int]], tokenizer: Any, at_least: int = 0) -> Batch:
    """Returns texts' tokens and their mask, padded to the longest."""
    mask = filled([[1] * len(each) for each in rows], at_least, 0)
    return {INPUT_IDS: filled(rows, at_least, tokenizer.pad_token_id or 0), ATTENTION_MASK: mask}


def filled(rows: list[list[int]], length: int, filler: int) -> np.ndarray:
    """Returns rows of token ids as one array, each padded on the right to `length`, or to the longest."""
    length = max([length, *map(len, rows)])
    return np.array([row + [filler] * (length - len(row)) for row in rows], np.int64)
