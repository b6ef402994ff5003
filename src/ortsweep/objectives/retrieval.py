"""Ranks all held-out documents for each held-out anchor, a block of anchors at a time."""

import hashlib
from collections import defaultdict

import numpy as np

from ortsweep.data.loader.feed import Feed, cut_micro_batches

SCORES_AT_ONCE = 1 << 23
_SHORTEST_NORM = 1e-12  # as in torch's `normalize`


def identities_in(feed: Feed) -> np.ndarray:
    """Returns a number for each sample, which is the same for those that the model cannot tell apart."""
    digests = bytearray()
    for samples, _ in cut_micro_batches(len(feed), 256, None):
        for row in zip(*feed.batch(samples).values(), strict=True):
            digests += hashlib.blake2b(b"".join(each.tobytes() for each in row), digest_size=8).digest()
    return np.frombuffer(digests, np.int64)


def retrieve(
    vectors: np.ndarray, identities: np.ndarray, is_text: np.ndarray, scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each anchor's cross-entropy, and its positive's rank from 1. A tie counts against the positive.

    `vectors` has a row for each sample, and the other two one for each group. A document that occurs several times is
    one rival. An anchor's other positives are none, nor is its own text.
    """
    is_document = is_text & (np.arange(is_text.shape[1]) > 0)
    distinct, firsts = np.unique(identities[is_document], return_index=True)
    documents = _of_unit_length(vectors[np.flatnonzero(is_document)[firsts]])
    anchors, own = identities[:, 0].tolist(), distinct.searchsorted(identities[:, 1])
    matches = defaultdict[int, list[int]](list)
    for anchor, positive in set(zip(anchors, own.tolist(), strict=True)):
        matches[anchor].append(positive)
    for document in np.flatnonzero(np.isin(distinct, anchors)).tolist():
        matches[int(distinct[document])].append(document)

    losses, ranks = np.empty((2, len(anchors)))
    for groups, _ in cut_micro_batches(len(anchors), max(SCORES_AT_ONCE // len(documents), 1), None):
        scores = scale * _of_unit_length(vectors[groups * is_text.shape[1]]) @ documents.T
        for row, group in zip(scores, groups, strict=True):
            row -= row[own[group]]
            row[matches[anchors[group]]] = -np.inf
            row[own[group]] = 0
        ranks[groups], highest = (scores >= 0).sum(1), scores.max(1, keepdims=True)
        scores -= highest
        losses[groups] = highest[:, 0] + np.log(np.exp(scores, out=scores).sum(1, dtype=np.float64))
    return losses, ranks


def _of_unit_length(vectors: np.ndarray) -> np.ndarray:
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(min=_SHORTEST_NORM)[:, np.newaxis]
    return vectors
