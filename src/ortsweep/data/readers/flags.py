"""Two flags in the upper bits of a token, which travel with it through a spool until it becomes part of a sample."""

import numpy as np

from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.readers.text import INPUT_IDS, POSITION_IDS
from ortsweep.data.shards.pb import Batch

UNCOUNTED = 1 << 31  # the loss does not ask the model to predict this token
FIRST = 1 << 30  # a document or conversation starts here
_TOKEN = FIRST - 1


def bare(tokens: np.ndarray) -> np.ndarray:
    """Returns the tokens' own numbers."""
    return np.asarray(tokens & _TOKEN)


def without_flags(batch: Batch, with_positions: bool) -> Batch:
    """Turns flagged inputs and labels into plain ones. The positions restart at each document, and in each sample."""
    tokens, labels = batch[INPUT_IDS], batch[LABELS]
    # IGNORED_LABEL is negative, and so has every flag.
    plain = batch | {INPUT_IDS: tokens & _TOKEN, LABELS: np.where(labels & UNCOUNTED, IGNORED_LABEL, labels & _TOKEN)}
    if with_positions:
        places = np.arange(tokens.shape[1])
        plain[POSITION_IDS] = places - np.maximum.accumulate(np.where(tokens & FIRST, places, 0), axis=1)
    return plain
