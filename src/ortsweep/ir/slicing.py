"""How a tensor is divided into one slice for each tensor-parallel rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Slicing(NamedTuple):
    """Along `axis`, the tensor-parallel ranks take turns to own `turns` consecutive indices.

    A weight that joins layers of unequal width has several `turns`, one for the round through each layer. If the axis
    ends within a round, as a vocabulary of 50,257 does, the last slices are filled up with zeros.
    """

    axis: int
    turns: int | Sequence[int]

    @property
    def run(self) -> int:
        """How many indices a rank gets before the pattern repeats."""
        return self.turns if isinstance(self.turns, int) else sum(self.turns)

    def shape(self, whole: Sequence[int], ranks: int) -> list[int]:
        """Returns the shape of each rank's slice of a tensor of shape `whole`."""
        rounds = -(-whole[self.axis] // (self.run * ranks))
        return [rounds * self.run if axis == self.axis else size for axis, size in enumerate(whole)]

    def indices(self, size: int, rank: int, ranks: int) -> np.ndarray:
        """Returns the indices that a rank owns along the axis, in rising order. Its padding would follow them."""
        owners = np.concatenate([np.arange(ranks).repeat(turn) for turn in np.ravel(self.turns)])
        return np.flatnonzero(np.resize(owners, size) == rank)

    def _along(self, index: np.ndarray | slice) -> tuple[np.ndarray | slice, ...]:
        return (*[slice(None)] * self.axis, index)

    def _own(self, size: int, rank: int, ranks: int) -> tuple[np.ndarray | slice, ...]:
        """Consecutive indices become a range, which gives a view and no copy."""
        own = self.indices(size, rank, ranks)
        return self._along(slice(own[0], own[-1] + 1) if len(own) and own[-1] - own[0] < len(own) else own)

    def slice_of(self, whole: np.ndarray, rank: int, ranks: int) -> np.ndarray:
        """Returns one rank's slice of the tensor, in contiguous memory. It reads no other element."""
        own = whole[self._own(whole.shape[self.axis], rank, ranks)]
        padding = np.subtract(self.shape(whole.shape, ranks), own.shape)
        return np.ascontiguousarray(np.pad(own, [(0, each) for each in padding]) if padding.any() else own)

    def put(self, own: np.ndarray, whole: np.ndarray, rank: int, ranks: int) -> None:
        """Writes one rank's slice into the whole tensor, without its padding."""
        size = whole.shape[self.axis]
        whole[self._own(size, rank, ranks)] = own[self._along(slice(len(self.indices(size, rank, ranks))))]
