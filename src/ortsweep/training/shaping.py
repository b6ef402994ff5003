"""Gives a micro-batch the sizes at which it runs, and the inputs that say where its tokens and labels are."""

import math
from collections.abc import Collection
from typing import Literal

import numpy as np
from onnx import ModelProto

from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.shards.pb import Batch
from ortsweep.ir.lengths import cut_if_short
from ortsweep.ir.places import COUNTED_PLACES, COUNTED_TOKENS, TOKEN_PLACES, places_of_labels, places_of_tokens
from ortsweep.ir.program import Program

SIZES = "ortsweep/micro_batch"  # among the values: its samples, length and tokens, which stay on the host

# A graph is recorded for each size, so those are rounded up: to so many steps between two powers of two, of at least so
# much. Tokens are most of the work, and 4% of them are then padding.
_TOKENS, _LENGTH = (8, 64), (2, 16)
_TWELFTHS = (1, 2, 4, 6, 8, 12)  # of the tokens, whose labels count. So each number of tokens has few graphs
_ALIGNED_ROWS = 16
_MOST_RETURNS_TO_ROWS = 4  # as a classifier has for its pooling


def _step(size: int, steps: int, least: int) -> int:
    return max(2 ** max((size - 1).bit_length() - 1, 0) // steps, least)


def _rounded(size: int, ladder: tuple[int, int]) -> int:
    return size + -size % _step(size, *ladder)


class Shaping:
    """Makes the inputs of this graph. Its `sizes` are those that the data has, or a few, or always the same."""

    def __init__(self, program: Program, model: ModelProto, sizes: Literal["exact", "rounded", "fixed"]) -> None:
        self._program, self._sizes = program, sizes
        self._fed: Collection[str] = {each.name for each in model.graph.input}
        self._length_is_free = sizes == "rounded" and TOKEN_PLACES in self._fed and _hardly_uses_rows(model)

    @property
    def takes_any_batch_size(self) -> bool:
        return self._sizes == "exact" and TOKEN_PLACES in self._fed

    def inputs_for(self, batch: Batch, length: int | None) -> Batch:
        """Returns what the graph takes for these samples, once they are cut to that length."""
        lengths, samples = self._program.lengths, len(next(iter(batch.values())))
        if lengths and length and self._sizes == "rounded":
            length = lengths.full if self._length_is_free else min(_rounded(length, _LENGTH), lengths.full)
        batch, length = cut_if_short(lengths, batch, length), length or (lengths.full if lengths else 0)
        if lengths and TOKEN_PLACES in self._fed:
            texts, slots, step = lengths.of_texts(batch), 0, 0
            if self._sizes == "rounded":
                slots, step = _rounded(tokens := int(texts.sum()), _TOKENS), _step(tokens, *_TOKENS)
            batch = batch | places_of_tokens(texts, length, slots, step)
        if COUNTED_PLACES in self._fed:
            counts = batch[LABELS] != IGNORED_LABEL
            among = batch[TOKEN_PLACES] if COUNTED_TOKENS in self._fed else None
            batch = batch | places_of_labels(counts, self._slots_for(counts, among), among)
        return batch | {SIZES: np.array([samples, length, len(batch.get(TOKEN_PLACES, ()))])}

    def _slots_for(self, counts: np.ndarray, tokens: np.ndarray | None) -> int | None:
        if self._sizes == "fixed":
            return len(counts) * (self._program.most_labels or counts[0].size)
        if self._sizes == "exact":
            return None
        whole = counts.size if tokens is None else len(tokens)
        choices = (math.ceil(whole * each / 12 / _ALIGNED_ROWS) * _ALIGNED_ROWS for each in _TWELFTHS)
        return next(each for each in choices if each >= counts.sum())


def _hardly_uses_rows(model: ModelProto) -> bool:
    """Then the rows can keep their full length, which spares a graph for each of the others."""
    nodes = model.graph.node
    sources = {node.output[0] for node in nodes if node.op_type == "Sources" and node.input[0] == TOKEN_PLACES}
    returns = sum(node.op_type == "Spread" and node.input[1] in sources for node in nodes)
    return returns <= _MOST_RETURNS_TO_ROWS and all(node.op_type != "FusedAttention" for node in nodes)
