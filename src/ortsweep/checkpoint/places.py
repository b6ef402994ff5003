"""Where a rank's part lies in a whole tensor: how any layout's weights become any other's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortsweep.ir.split import Split


class Place(NamedTuple):
    """The elements from `first` on of tensor-parallel rank `rank`'s share, flattened, of a tensor of this shape."""

    shape: Sequence[int]
    first: int
    length: int
    axis: int = 0
    run: int = 1
    rank: int = 0
    ranks: int = 1

    def _share(self, whole: np.ndarray) -> np.ndarray:
        return whole if self.ranks == 1 else Split(self.axis, self.run).turns(whole, self.ranks)[:, self.rank]

    def shaped(self, values: np.ndarray) -> np.ndarray:
        """In the tensor's shape if they are all of it, and otherwise flat."""
        return values.reshape(self.shape if self.length == math.prod(self.shape) else -1)

    def take(self, whole: np.ndarray) -> np.ndarray:
        return self._share(whole).reshape(-1)[self.first : self.first + self.length]

    def put(self, values: np.ndarray, whole: np.ndarray) -> None:
        share = self._share(whole)
        flat = share.reshape(-1)
        flat[self.first : self.first + self.length] = values.reshape(-1)
        if not np.may_share_memory(flat, whole):
            share[...] = flat.reshape(share.shape)


def assembled(parts: Sequence[tuple[Place, np.ndarray]]) -> np.ndarray:
    place, values = parts[0]
    size = math.prod(place.shape)
    if sum(each.length for each, _ in parts) != size:
        raise ValueError(f"The parts of a tensor of shape {place.shape} do not add up to it.")
    if len(parts) == 1:
        return values.reshape(place.shape)
    whole = np.empty(place.shape, values.dtype)
    for place, values in parts:
        place.put(values, whole)
    return whole
