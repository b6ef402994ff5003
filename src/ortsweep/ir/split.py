"""How tensor-parallel ranks share a tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    """Along `axis`, the tensor-parallel ranks take turns to own `run` consecutive indices."""

    axis: int
    run: int

    def turns(self, whole: np.ndarray, ranks: int) -> np.ndarray:
        """A view of the tensor whose second axis is the rank."""
        return whole.reshape(-1, ranks, self.run * math.prod(whole.shape[self.axis + 1 :]))

    def shape(self, whole: Sequence[int], ranks: int) -> list[int]:
        return [size // ranks if axis == self.axis else size for axis, size in enumerate(whole)]

    def share(self, whole: np.ndarray, rank: int, ranks: int) -> np.ndarray:
        return np.ascontiguousarray(self.turns(whole, ranks)[:, rank]).reshape(self.shape(whole.shape, ranks))
