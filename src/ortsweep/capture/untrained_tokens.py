"""Finds the tokens that the data asks a language model to write, and that its pretraining has never seen."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ortsweep.data.labels import values_of
from ortsweep.data.shards.reader import Shards
from ortsweep.data.tokenizer import load_tokenizer
from ortsweep.errors import UserError
from ortsweep.store.pretrained import Pretrained

# Pretraining moves the output rows of all unseen tokens alike, and only decays their input rows. Each limit is a share
# of the distance at which a usual row lies from the mean.
_AS_GOOD_AS_EQUAL, _AS_GOOD_AS_ZERO = 0.1, 0.001
_ROWS_FOR_THE_USUAL = 4096


def untrained_tokens(source: Pretrained, model: Any, known: int, shards: Shards, labels: str) -> list[int]:
    """Returns those among the labels that are new, or special and untrained. The files have `known` tokens."""
    counted = {int(token) for chunk in values_of(shards, labels) for token in np.unique(chunk) if token >= 0}
    special = set[int]()
    with suppress(UserError):  # with tokenized data, the model need have no tokenizer
        special = set(load_tokenizer(source).added_tokens_decoder)
    inputs, outputs = (
        layer.weight.detach()[:known] for layer in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    unseen = _unseen(inputs, outputs, sorted(token for token in counted & special if token < known))
    return sorted({*unseen, *(token for token in counted if token >= known)})


def _unseen(inputs: torch.Tensor, outputs: torch.Tensor, suspects: Collection[int]) -> list[int]:
    """No adapter can tell a token from another that has the same row."""
    zero, equal = _AS_GOOD_AS_ZERO * _usual_distance(inputs), _AS_GOOD_AS_EQUAL * _usual_distance(outputs)

    def has_a_twin(token: int) -> bool:
        return int((torch.cdist(outputs[token, None], outputs) <= equal).sum()) > 1

    return [token for token in suspects if inputs[token].norm() <= zero or has_a_twin(token)]


def _usual_distance(table: torch.Tensor) -> float:
    rows = table[:: max(1, len(table) // _ROWS_FOR_THE_USUAL)]
    return float((rows - rows.mean(0)).norm(dim=1).median())
