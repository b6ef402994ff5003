"""Text through a Hugging Face tokenizer: a padded sample for each row of a table, or documents packed into windows."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.config.data import PARTS, Data
from ortsweep.config.pretrained import Pretrained
from ortsweep.config.values import show
from ortsweep.data.feed import LABELS
from ortsweep.data.hub import import_transformers
from ortsweep.data.pb import Batch
from ortsweep.data.source import Source, divided, held_out, stretches
from ortsweep.data.tables import Table, read_labels
from ortsweep.data.text import read_file, windows_of
from ortsweep.errors import UserError, first_line

logger = logging.getLogger(__name__)

INPUT_IDS, ATTENTION_MASK, TOKEN_TYPE_IDS = "input_ids", "attention_mask", "token_type_ids"
_TEXTS_AT_ONCE = 1024


def load_tokenizer(source: Pretrained) -> Any:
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


def read_tokenized(files: dict[str, list[Path]], data: Data, tokenizer: Any) -> Source:
    if data.format == "text":
        source = _packed_files(files, data, tokenizer)
    else:
        tables = {
            part: [Table(path, data.label, labelled=not data.pack, has_text=True) for path in paths]
            for part, paths in files.items()
        }
        columns = tables["train"][0].text_columns(data.text)
        source = (_packed_rows if data.pack else _padded_rows)(tables, columns, data, tokenizer)
        source.facts["columns"] = columns
    facts = {"tokenizer": data.tokenizer, "vocabulary_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    return Source(source.chunks, source.facts | facts | {"context": data.context})


def _in_groups(items: Iterable[Any]) -> Iterator[list[Any]]:
    remaining = iter(items)
    while group := list(itertools.islice(remaining, _TEXTS_AT_ONCE)):
        yield group


def _texts(tables: list[Table], columns: list[str]) -> Iterator[list[str]]:
    return itertools.chain.from_iterable(table.texts(columns) for table in tables)


def _padded_rows(tables: dict[str, list[Table]], columns: list[str], data: Data, tokenizer: Any) -> Source:
    shortest = tokenizer.num_special_tokens_to_add(pair=len(columns) == 2) + len(columns)
    if data.context < shortest:
        raise UserError(f"{show('data.context', data.context)} leaves no room for text. Set at least {shortest}.")
    labels, classes = read_labels(tables)

    def chunks(part: str) -> Iterator[Batch]:
        done = truncated = longest = 0
        for rows in _in_groups(_texts(tables[part], columns)):
            sides = [list(side) for side in zip(*rows, strict=True)]
            encoded = tokenizer(*sides, return_attention_mask=True)
            lengths = np.array([len(tokens) for tokens in encoded[INPUT_IDS]])
            if lengths.max() > data.context:
                encoded = tokenizer(*sides, return_attention_mask=True, truncation=True, max_length=data.context)
            fillers = {INPUT_IDS: tokenizer.pad_token_id or 0, ATTENTION_MASK: 0, TOKEN_TYPE_IDS: 0}
            batch = {name: _padded(encoded[name], data.context, fillers[name]) for name in fillers if name in encoded}
            yield batch | {LABELS: labels[part][done : done + len(rows)]}
            done += len(rows)
            truncated += int((lengths > data.context).sum())
            longest = max(longest, lengths.max())
        if truncated:
            logger.warning(
                "%d of the %d texts in `data.%s` were truncated to %s. The longest has %d tokens.",
                *(truncated, done, part, show("data.context", data.context), longest),
            )

    every = divided({part: chunks(part) for part in tables}, held_out(len(labels["train"]), labels["train"], data))
    facts = {"label": tables["train"][0].label} | ({"classes": classes} if classes else {})
    return Source(every, facts)


def _padded(rows: list[list[int]], length: int, filler: int) -> np.ndarray:
    return np.array([row + [filler] * (length - len(row)) for row in rows], np.int64)


def _packed_files(files: dict[str, list[Path]], data: Data, tokenizer: Any) -> Source:
    streams = {part: _joined(map(read_file, paths), data, tokenizer) for part, paths in files.items()}
    # The last token that one part predicts is the first input of the next.
    whole = streams["train"]
    streams |= {part: whole[start : end + 1] for part, (start, end) in stretches(len(whole) - 1, data).items()}
    return Source(windows_of(streams, data, "tokens"), {"packed": True})


def _packed_rows(tables: dict[str, list[Table]], columns: list[str], data: Data, tokenizer: Any) -> Source:
    documents = {part: [text for (text,) in _texts(tables[part], columns)] for part in tables}
    every, owners = documents["train"], held_out(len(documents["train"]), None, data)
    documents |= {PARTS[number]: list(itertools.compress(every, owners == number)) for number in np.unique(owners)}
    streams = {part: _joined(texts, data, tokenizer) for part, texts in documents.items()}
    return Source(windows_of(streams, data, "tokens"), {"packed": True})


def _joined(documents: Iterable[str], data: Data, tokenizer: Any) -> np.ndarray:
    """The end-of-text token follows each document. It also comes first, so that the first word is predicted too."""
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end is None:
        raise UserError(
            f"The tokenizer '{data.tokenizer}' has no end-of-text token to put between documents. "
            "Save it with an `eos_token`, or name another in `data.tokenizer`."
        )
    pieces = [np.array([end], np.int32)]
    for group in _in_groups(documents):
        encoded = tokenizer(group, add_special_tokens=False, return_attention_mask=False)[INPUT_IDS]
        pieces.append(np.array([token for tokens in encoded if tokens for token in (*tokens, end)], np.int32))
    return np.concatenate(pieces)
