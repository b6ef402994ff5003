"""Cuts a global batch into micro-batches of texts of similar length, so that little padding is computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ortsweep.data.loader.order import members_of
from ortsweep.data.shards.pb import Batch
from ortsweep.ir.lengths import Lengths


class MicroBatch(NamedTuple):
    """The samples of one run of the model."""

    positions: np.ndarray  # in the global batch, or in the data that is evaluated
    share: float = 1.0  # the factor with which its results count
    length: int | None = None  # to which its texts are cut. None for all of the samples


@dataclass(frozen=True)
class Regrouping:
    """Plans one replica's micro-batches. Those of all replicas have the same shapes, so they stay in step."""

    lengths: Lengths
    sizes: Sequence[int]  # in groups, that a micro-batch may have. They must add up to a replica's share of the batch
    cost_of_a_run: int  # in tokens: what a micro-batch costs whatever its size
    replica: int = 0
    replicas: int = 1
    across_replicas: bool = True  # if not, each replica keeps the samples that it would have had
    together: int = 1  # the samples of a group
    most_tokens: int | None = None  # in a micro-batch of several groups. With it, padding is taken to cost nothing

    def plan(self, global_batch: Batch) -> list[MicroBatch]:
        """Returns the micro-batches that cost least, the longest first."""
        needed = self.lengths.needed_by(global_batch).reshape(-1, self.together).max(1)
        # A column for each replica, with its groups by falling length.
        if self.across_replicas:
            rows = np.argsort(-needed, kind="stable").reshape(-1, self.replicas)
        else:
            shares = np.arange(len(needed)).reshape(self.replicas, -1)
            rows = np.take_along_axis(shares, np.argsort(-needed[shares], kind="stable"), 1).T
        longest, planned, first = needed[rows].max(1), [], 0
        if self.most_tokens:
            tokens = self.lengths.of_texts(global_batch).reshape(-1, self.together).sum(1)
            best_size = self._largest_sizes(tokens[rows].max(1), self.most_tokens)
        else:
            best_size = self._best_sizes(longest)
        while first < len(rows):
            own = rows[first : first + best_size[first], self.replica]
            planned.append(MicroBatch(members_of(own, self.together), length=self.lengths.if_short(longest[first])))
            first += len(own)
        return planned

    def _largest_sizes(self, tokens: np.ndarray, most: int) -> list[int]:
        """For each row, how many from there on have room."""
        ends = np.cumsum(tokens)
        fitting = ends.searchsorted(ends - tokens + most, "right") - np.arange(len(tokens))
        return list(fitting.clip(1, max(self.sizes)).tolist())

    def _best_sizes(self, longest: np.ndarray) -> list[int]:
        """For each row, the size of the micro-batch that should start there."""
        sizes, best = np.array(self.sizes), [0] * len(longest)
        cost_from = np.full(len(longest) + sizes.max(), np.inf)
        cost_from[len(longest)] = 0
        for first in reversed(range(len(longest))):
            costs = self.cost_of_a_run + sizes * self.together * longest[first] + cost_from[first + sizes]
            cost_from[first], best[first] = costs.min(), int(sizes[costs.argmin()])
        return best
