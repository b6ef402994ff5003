"""Finds the tokens that the data asks a language model to write, and that its pretraining has never seen."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ortsweep.data.labels import values_of
from ortsweep.data.shards.reader import Shards
from ortsweep.ir import hollow
from ortsweep.ir.reading import read_model
from ortsweep.ir.stored_tensors import widened

# Pretraining moves the output rows of all unseen tokens alike, and only decays their input rows. Each limit is a share
# of the distance at which a usual row lies from the mean.
_AS_GOOD_AS_EQUAL, _AS_GOOD_AS_ZERO = 0.1, 0.001
_ROWS_FOR_THE_USUAL = _ROWS_AT_ONCE = 4096


class Vocabulary(NamedTuple):
    """A pretrained language model's tokens."""

    known: int  # how many its files have
    special: list[int]
    inputs: str  # the initializer with a row for each token that it reads
    outputs: str  # and for each that it writes


def untrained_tokens(vocabulary: Vocabulary, model: Path, shards: Shards, labels: str) -> list[int]:
    """Returns those among the labels that are new, or special and untrained in the exported `model`."""
    counted = {int(token) for chunk in values_of(shards, labels) for token in np.unique(chunk) if token >= 0}
    new = {token for token in counted if token >= vocabulary.known}
    if not (suspects := counted.intersection(vocabulary.special) - new):
        return sorted(new)
    weights = {each.name: each for each in read_model(model, is_ours=True).graph.initializer}
    names = vocabulary.inputs, vocabulary.outputs
    tables = {name: hollow.values_as_stored(weights[name])[: vocabulary.known] for name in names}
    inputs, outputs = map(tables.__getitem__, names)
    return sorted({*new, *_unseen(inputs, outputs, suspects)})


def _unseen(inputs: np.ndarray, outputs: np.ndarray, suspects: Collection[int]) -> list[int]:
    """No adapter can tell a token from another that has the same row."""
    usual = _usual_distance(inputs)
    zero = _AS_GOOD_AS_ZERO * usual
    equal = _AS_GOOD_AS_EQUAL * (usual if outputs is inputs else _usual_distance(outputs))
    tokens = np.array([*suspects])
    own, alike = outputs[tokens].astype(np.float64), np.zeros(len(tokens), int)
    for start in range(0, len(outputs), _ROWS_AT_ONCE):
        rows = outputs[start : start + _ROWS_AT_ONCE].astype(np.float64)
        squares = np.einsum("ij,ij->i", rows, rows)[:, None] - 2 * rows @ own.T + np.einsum("ij,ij->i", own, own)
        alike += (squares <= equal**2).sum(0)
    return [*map(int, tokens[(np.linalg.norm(widened(inputs[tokens]), axis=1) <= zero) | (alike > 1)])]


def _usual_distance(table: np.ndarray) -> float:
    rows = widened(table[:: max(1, len(table) // _ROWS_FOR_THE_USUAL)])
    return float(np.quantile(np.linalg.norm(rows - rows.mean(0), axis=1), 0.5, method="lower"))
