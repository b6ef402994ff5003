"""Makes a group of samples from each pair: its anchor, its positive, and a fixed number of places for negatives."""

import functools
import logging
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.config.data import Data
from ortsweep.data.readers.pair_columns import Pair, PairFile
from ortsweep.data.readers.rows import in_groups
from ortsweep.data.readers.source import Files, SampleRange, Source, Workers
from ortsweep.data.readers.text import INPUT_IDS
from ortsweep.data.readers.tokenized import as_inputs, fillers_of
from ortsweep.data.sentence_files import DOCUMENT, QUERY
from ortsweep.data.shards.pb import Batch
from ortsweep.data.tokenizer import TOKENIZING
from ortsweep.errors import UserError

logger = logging.getLogger(__name__)

IS_TEXT = "is_text"  # false for a sample that only fills the place of a negative which its row lacks
_TOKENS_OF_A_FILLER = 4
_TEXTS_AT_ONCE = 1024

# What is counted in each file. The text follows the count.
_TRUNCATED = "of its texts were truncated to {context}"
_EQUAL_NEGATIVE = "of its negatives are left out, since they have the same tokens as their positive or their anchor"
_EQUAL_POSITIVE = "of its positives have the same tokens as their anchor. Only dropout sets those two apart"
_SURPLUS = "of its negatives are left out, since a row keeps only as many as a training row has at most"

Prepare = Callable[[str, str], str]  # takes a text and its role, and returns what the tokenizer gets


def read_pairs(files: Files, data: Data, workers: Workers, tokenizer: Any, prepare: Prepare) -> Source:
    """The reader of tables of pairs. Each row gets as many places for negatives as any training row needs."""

    def surveyed(path: Path) -> tuple[PairFile, int, int]:
        file, kept, dropped, most = PairFile(path, data, path == files["train"][0]), 0, 0, 0
        for group in in_groups(file.pairs()):
            counts = [len(pair.negatives) for pair in group if pair]
            kept, dropped, most = kept + len(counts), dropped + len(group) - len(counts), max([most, *counts])
            workers.advance(len(group))
        if not kept:
            raise UserError(f"{path} has no row with both an anchor and a positive. Fill in '{file.columns[-1]}'.")
        if dropped:
            logger.warning("%s: dropping %d of %d rows, which lack a value.", path, dropped, kept + dropped)
        return file, kept, most

    found = workers.map("rows checked", surveyed, files)
    together = 2 + max(most for _, _, most in found["train"])

    def chunks(file: PairFile, path: Path, part: str) -> Iterator[Batch]:
        encoder = _Encoder(tokenizer, prepare, data, together)
        yield from map(encoder.encode, in_groups(filter(None, file.pairs()), max(_TEXTS_AT_ONCE // together, 1)))
        encoder.report(path, part == "train")

    ranges = {
        part: [
            SampleRange(kept, functools.partial(chunks, file, path, part))
            for (file, kept, _), path in zip(each, files[part], strict=True)
        ]
        for part, each in found.items()
    }
    fillers = fillers_of(tokenizer)
    return Source(ranges, {"columns": found["train"][0][0].columns[:2]}, together=together, fillers=fillers)


def tokens_within(texts: list[str], most: int, tokenizer: Any) -> tuple[list[list[int]], list[int]]:
    """Returns each text's tokens, of which there is at least one, and the places of the texts that were truncated."""
    with TOKENIZING:
        tokens = tokenizer(texts, truncation=True, max_length=most + 1)[INPUT_IDS]
        if long := [place for place, each in enumerate(tokens) if len(each) > most]:
            again = tokenizer([texts[place] for place in long], truncation=True, max_length=most)[INPUT_IDS]
            for place, each in zip(long, again, strict=True):
                tokens[place] = each
    return [each or [tokenizer.pad_token_id or 0] for each in tokens], long


class _Encoder:
    """Tokenizes the pairs of one file, and counts what is wrong with them."""

    def __init__(self, tokenizer: Any, prepare: Prepare, data: Data, together: int) -> None:
        self._tokenizer, self._prepare, self._data, self._together = tokenizer, prepare, data, together
        self._counts, self._first_places = Counter[str](), dict[str, str]()
        self._hashes = array("q")  # of each pair's anchor and positive

    def encode(self, pairs: list[Pair]) -> Batch:
        """Returns tensors with a row for each pair, and a column for each of its places."""
        rows = [[pair.anchor, pair.positive, *pair.negatives][: self._together] for pair in pairs]
        texts = [self._prepare(text, DOCUMENT if at else QUERY) for row in rows for at, text in enumerate(row)]
        tokens, truncated = tokens_within(texts, self._data.context, self._tokenizer)
        ends = np.cumsum([len(row) for row in rows])
        for row in ends.searchsorted(truncated, "right"):
            self._note(_TRUNCATED, pairs[row], 1)
        samples, counts = [], []
        for pair, row, end in zip(pairs, rows, ends, strict=True):
            anchor, positive, *negatives = tokens[end - len(row) : end]
            kept = [anchor, positive, *(each for each in negatives if each not in (anchor, positive))]
            self._note(_EQUAL_NEGATIVE, pair, len(row) - len(kept))
            self._note(_EQUAL_POSITIVE, pair, anchor == positive)
            self._note(_SURPLUS, pair, 2 + len(pair.negatives) - len(row))
            self._hashes.extend(hash(tuple(each)) for each in (anchor, positive))
            samples += kept + [anchor[:_TOKENS_OF_A_FILLER]] * (self._together - len(kept))
            counts.append([len(kept)])
        batch = {
            name: x.reshape(len(pairs), self._together, -1) for name, x in as_inputs(samples, self._tokenizer).items()
        }
        return batch | {IS_TEXT: np.arange(self._together) < np.array(counts)}

    def report(self, path: Path, trains: bool) -> None:
        for problem, count in self._counts.items():
            text = problem.format(context=self._data.shown())
            logger.warning("%s: %d %s. The first is in %s.", path, count, text, self._first_places[problem])
        hashes = np.frombuffer(self._hashes, np.int64).reshape(-1, 2)
        anchors, positives = (np.unique(column, return_index=True)[1] for column in hashes.T)
        new = np.intersect1d(anchors, positives)
        if trains and len(new) < len(hashes):
            logger.warning(
                "%s: %d of its %d pairs repeat an earlier anchor or positive. Two of those in one batch compete, so "
                "the training loss stays above 0. The held-out figures allow for them.",
                *(path, len(hashes) - len(new), len(hashes)),
            )

    def _note(self, problem: str, pair: Pair, count: int) -> None:
        if count:
            self._counts[problem] += count
            self._first_places.setdefault(problem, pair.place.rpartition(", ")[2])
