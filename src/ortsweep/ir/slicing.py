"""How a tensor is divided into one slice for each tensor-parallel rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Slicing(NamedTuple):
    """Along `axis`, the tensor-parallel ranks take turns to own `run` consecutive indices."""

    axis: int
    run: int

    def by_rank(self, whole: np.ndarray, ranks: int) -> np.ndarray:
        """Returns a view of the tensor with three axes, of which the second is the rank."""
        return whole.reshape(-1, ranks, self.run * math.prod(whole.shape[self.axis + 1 :]))

    def shape(self, whole: Sequence[int], ranks: int) -> list[int]:
        """Returns the shape of each rank's slice of a tensor of shape `whole`."""
        return [size // ranks if axis == self.axis else size for axis, size in enumerate(whole)]

    def slice_of(self, whole: np.ndarray, rank: int, ranks: int) -> np.ndarray:
        """Returns one rank's slice of the tensor, in contiguous memory."""
        return np.ascontiguousarray(self.by_rank(whole, ranks)[:, rank]).reshape(self.shape(whole.shape, ranks))
