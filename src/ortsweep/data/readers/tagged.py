"""Sentences as lists of words, with a tag for each: from JSON Lines, Parquet or CoNLL files."""

import logging
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.config.data import Data, format_of
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.readers.conll import sentences_in
from ortsweep.data.readers.conll_columns import USUAL_TAGS, USUAL_WORDS, Wanted
from ortsweep.data.readers.conversations.records import Record, Records
from ortsweep.data.readers.names import in_order, unknown_class
from ortsweep.data.readers.rows import Lacking, cell_of, choose_column
from ortsweep.data.readers.tables.class_labels import stored_class_names
from ortsweep.data.readers.tables.formats import kind_of_table
from ortsweep.data.readers.text import ATTENTION_MASK, INPUT_IDS
from ortsweep.data.readers.tokenized import filled
from ortsweep.data.shards.pb import Batch
from ortsweep.data.tokenizer import TOKENIZING
from ortsweep.errors import UserError

logger = logging.getLogger(__name__)

_UNTAGGED = str(IGNORED_LABEL)

Sentence = tuple[list[str], list[str]]  # its words and their tags


def records_in(path: Path, usual_format: str | None, wanted: Wanted) -> Iterable[Record]:
    """Opens a file by its ending, or else in `usual_format`."""
    named, is_tsv = format_of(path.name), ".tsv" in map(str.lower, path.suffixes)
    is_conll = named in ("conll", "text") or (usual_format == "conll" and (not named or is_tsv))
    return sentences_in(path, wanted) if is_conll else Records(path, usual_format, (), None, keeps_spaces=True)


def list_in(record: Record, column: str) -> list[str]:
    """Returns a cell's words or tags. A text is cut at its spaces."""
    cell = cell_of(record, column) or []
    items: Any = cell.split() if isinstance(cell, str) else cell
    if isinstance(items, list) and None in items:
        raise Lacking(record, column, f"lacks its entry {items.index(None) + 1}")
    if not isinstance(items, list) or not all(isinstance(each, str | int | float) for each in items):
        raise UserError(f"{record.place}: the column '{column}' holds {str(cell)[:60]}. Give one entry for each word.")
    return [unicodedata.normalize("NFC", str(each)) for each in items]


class TaggedFiles:
    """Reads the sentences of a source's files, and notes their tags on the way."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self.columns: dict[Path, tuple[str, str]] = {}  # of each file's words and tags
        self._places: dict[Path, dict[str, str]] = {}  # where each tag of a file first occurs
        self._declared: dict[Path, list[str]] = {}  # the names of its tags, if those are numbers

    def sentences(self, path: Path) -> Iterable[Sentence | None]:
        """Yields None for a row that is dropped."""
        data, places = self._data, self._places.setdefault(path, {})
        for record in records_in(path, data.format, Wanted(data.text, data.label)):
            if path not in self.columns:
                of_words = choose_column(record, data.text, USUAL_WORDS, "data.text")
                self.columns[path] = of_words, choose_column(record, data.label, USUAL_TAGS, "data.label")
                self._declared[path] = data.tag_names or _names_in_parquet(path, self.columns[path][1], data)
            try:
                words, tags = (list_in(record, column) for column in self.columns[path])
                if not words or not tags:
                    raise Lacking(record, self.columns[path][bool(words)], "is empty")
            except Lacking:
                if data.missing != "drop":
                    raise
                yield None
                continue
            if len(words) != len(tags):
                raise UserError(f"{record.place} has {len(words)} words and {len(tags)} tags. Give each word one tag.")
            tags = [_named(tag, self._declared[path], record) for tag in tags]
            places |= {tag: record.place for tag in tags if tag not in places and tag != _UNTAGGED}
            yield words, tags

    def classes(self, training: Sequence[Path]) -> list[str]:
        """Returns the tags, once all files have been read. Raises UserError if a held-out file has others."""
        found = {tag for path in training for tag in self._places[path]}
        classes = self._declared[training[0]] or in_order(found, "tags")
        for places in self._places.values():
            for tag in (tag for tag in places if tag not in classes):
                raise unknown_class(places[tag], tag, classes)
        if all(map(str.isdigit, classes)):
            logger.warning("The tags are numbers, so `entity_f1` cannot tell entities. Name them in `data.tag_names`.")
        return classes


def _named(tag: str, names: Sequence[str], record: Record) -> str:
    if not names or tag in names or tag == _UNTAGGED:
        return tag
    if not tag.isdecimal() or int(tag) >= len(names):
        raise UserError(
            f"{record.place}: the tag {tag!r} is none of the {len(names)} named ones. Correct `data.tag_names`."
        )
    return names[int(tag)]


def _names_in_parquet(path: Path, column: str, data: Data) -> list[str]:
    """Hugging Face datasets stores tags as numbers, and their names among the file's metadata."""
    return stored_class_names(path, column) if kind_of_table(path, data.format) == "parquet" else []


def encode_words(
    sentences: Sequence[list[str]], context: int, tokenizer: Any, at_least: int = 0
) -> tuple[Batch, list[np.ndarray]]:
    """Returns the padded samples, and for each word that fits the place of its first token, or -1 if it has none.

    The words are joined by spaces, so that they get the tokens that they would have in a running text.
    """
    with TOKENIZING:
        encoded = tokenizer(
            [" ".join(words) for words in sentences], truncation=True, max_length=context, return_offsets_mapping=True
        )
    firsts = []
    for words, offsets in zip(sentences, encoded["offset_mapping"], strict=True):
        starts = np.cumsum([0, *(len(word) + 1 for word in words[:-1])])
        places = np.flatnonzero([end > start for start, end in offsets])
        # A token belongs to the word in which it ends, since it may begin with the space before that word.
        owners, first = np.unique(
            starts.searchsorted([offsets[at][1] for at in places], "right") - 1, return_index=True
        )
        own = np.full(len(words) if len(offsets) < context else owners.max(initial=0) + 1, -1)
        own[owners] = places[first]
        firsts.append(own)
    tokens = encoded[INPUT_IDS]
    batch = {INPUT_IDS: filled(tokens, at_least, tokenizer.pad_token_id or 0)}
    return batch | {ATTENTION_MASK: filled([[1] * len(each) for each in tokens], at_least, 0)}, firsts


def encode_tagged(
    sentences: list[Sentence], classes: list[str], context: int, tokenizer: Any
) -> tuple[Batch, list[int]]:
    """Returns samples in which each word's first token has its tag, and the number of words that each has lost."""
    batch, firsts = encode_words([words for words, _ in sentences], context, tokenizer)
    numbers = {name: number for number, name in enumerate(classes)} | {_UNTAGGED: IGNORED_LABEL}
    labels = np.full_like(batch[INPUT_IDS], IGNORED_LABEL)
    for row, (places, (_, tags)) in enumerate(zip(firsts, sentences, strict=True)):
        labels[row, places[places >= 0]] = np.array([numbers[tag] for tag in tags[: len(places)]])[places >= 0]
    return batch | {LABELS: labels}, [len(words) - len(x) for x, (words, _) in zip(firsts, sentences, strict=True)]
