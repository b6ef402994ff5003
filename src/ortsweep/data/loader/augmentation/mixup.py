"""Mixup: each sample is blended with the one before it in the global batch, and the first with the last.

One share holds for a whole update. Every label then counts once in all, partly for its own sample and partly for the
next, so the global batch's count of labels stays what it was, with class weights too.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ortsweep.data.loader.feed import LABELS
from ortsweep.data.loader.randomness import Stream, uniform
from ortsweep.data.loader.transform import Read, Transform
from ortsweep.data.shards.pb import Batch

# Classes cannot be blended, so the graph that trains on them takes these too. Both have the shape of the labels.
PARTNER_LABELS, PARTNER_SHARE = "ortsweep/partner_labels", "ortsweep/partner_share"
# Takes a batch's labels, the partners' and their share, and returns the inputs that the objective needs for them.
MixedLabels = Callable[[np.ndarray, np.ndarray, float], Batch]


def partner_inputs(labels: np.ndarray, share: float) -> Batch:
    """Returns the inputs that give these labels that share of the loss."""
    return {PARTNER_LABELS: labels, PARTNER_SHARE: np.full(labels.shape, share, np.float32)}


def unmixed(batch: Batch) -> Batch:
    """Returns the batch with itself as its partner, on which a graph for mixup computes the plain loss."""
    return batch | partner_inputs(batch[LABELS], 0.5) if LABELS in batch else batch


@dataclass(frozen=True)
class Mixup:
    """The `Transform` that blends samples, after each has gone through `first` at its own position."""

    first: Transform
    alpha: float
    mixed_labels: MixedLabels
    global_batch_size: int
    seed: int

    def share(self, update: int) -> float:
        """Returns the partners' share in an update."""
        from scipy.special import betaincinv  # which is slow to import

        return float(betaincinv(self.alpha, self.alpha, uniform(Stream.MIXUP, self.seed, update).item()))

    def __call__(self, read: Read, update: int, positions: np.ndarray) -> Batch:
        needed, rows = np.unique([positions, (positions - 1) % self.global_batch_size], return_inverse=True)
        (own, partners), share = rows.reshape(2, -1), self.share(update)
        inputs = self.first(read, update, needed)
        labels = inputs.pop(LABELS)
        batch = {name: blend(values[own], values[partners], share) for name, values in inputs.items()}
        return batch | self.mixed_labels(labels[own], labels[partners], share)


def blend(own: np.ndarray, partners: np.ndarray, share: float) -> np.ndarray:
    """Returns the mixture, and overwrites both."""
    own *= 1 - share
    partners *= share
    own += partners
    return own
