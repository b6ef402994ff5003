"""Shortened copies of a few long texts, on which the guard can judge a model in little memory."""

import itertools

import numpy as np

from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS, Feed
from ortsweep.data.readers.text import ATTENTION_MASK
from ortsweep.data.shards.pb import Batch
from ortsweep.ir.program import Program

LENGTH = 48
_OF_THE_END = 16  # tokens, since a classifier may read the last, and a conversation's labels lie there
_SAMPLES, _TRIED = 8, 256


def short_samples(feed: Feed, program: Program, length: int) -> Batch | None:
    """Returns samples from all over the data, cut from `length` to LENGTH. Returns None if none keeps a label."""
    places = np.unique(np.linspace(0, len(feed) - 1, _TRIED).astype(int))
    cut = (shortened(feed.batch(place[None]), length) for place in np.random.default_rng(0).permutation(places))
    labelled = (each for each in cut if LABELS not in each or (each[LABELS] != IGNORED_LABEL).any())
    if not (samples := list(itertools.islice(labelled, _SAMPLES))):
        return None
    return {each.name: np.concatenate([sample[each.name] for sample in samples]) for each in program.inputs}


def shortened(sample: Batch, length: int) -> Batch:
    """Cuts a batch of one text to its beginning and its end. One that is short already keeps some padding."""
    is_text = sample[ATTENTION_MASK][0] != 0 if ATTENTION_MASK in sample else np.ones(length, bool)
    text = np.flatnonzero(is_text) if is_text.shape == (length,) else np.arange(length)
    if len(text) > LENGTH:
        kept = np.concatenate([text[: LENGTH - _OF_THE_END], text[-_OF_THE_END:]])
    else:
        kept = np.arange(LENGTH) + min(text[0] if len(text) else 0, length - LENGTH)
    return {name: x[:, kept] if x.shape[1:2] == (length,) else x for name, x in sample.items()}
