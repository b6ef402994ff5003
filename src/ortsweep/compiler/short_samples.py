"""Shortened copies of a few long texts, on which the guard can judge a model in little memory."""

import itertools

import numpy as np

from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS, Feed
from ortsweep.data.readers.text import ATTENTION_MASK
from ortsweep.data.shards.pb import Batch
from ortsweep.memory.footprint import SHORT_LENGTH

_TRIED = 256


def is_worth_shortening(length: int) -> bool:
    """Whether texts of this length take much more than those of SHORT_LENGTH."""
    return length >= 2 * SHORT_LENGTH


def short_samples(feed: Feed, length: int, to: int, count: int) -> Batch | None:
    """Returns samples from all over the data, cut from `length` to `to`. Returns None if none keeps a label."""
    places = np.unique(np.linspace(0, len(feed) - 1, _TRIED).astype(int))
    cut = (shortened(feed.batch(place[None]), length, to) for place in np.random.default_rng(0).permutation(places))
    labelled = (each for each in cut if LABELS not in each or (each[LABELS] != IGNORED_LABEL).any())
    if not (samples := list(itertools.islice(labelled, count))):
        return None
    samples = list(itertools.islice(itertools.cycle(samples), count))
    return {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}


def shortened(sample: Batch, length: int, to: int = SHORT_LENGTH) -> Batch:
    """Cuts a batch of one text to its beginning and its end. One that is short already keeps some padding."""
    is_text = sample[ATTENTION_MASK][0] != 0 if ATTENTION_MASK in sample else np.ones(length, bool)
    text = np.flatnonzero(is_text) if is_text.shape == (length,) else np.arange(length)
    if len(text) > to:
        kept = np.concatenate([text[: to - to // 3], text[-(to // 3) :]])  # a classifier may read the last token
    else:
        kept = np.arange(to) + min(text[0] if len(text) else 0, length - to)
    return {name: x[:, kept] if x.shape[1:2] == (length,) else x for name, x in sample.items()}
