"""Where a rank's fragment lies in a whole tensor: how any layout's weights become any other's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortsweep.ir.slicing import Slicing


class Extent(NamedTuple):
    """Says which elements of a whole tensor a fragment holds.

    Tensor parallelism deals the tensor out along `axis`, in turns of `run`, to `ranks` ranks, as `Slicing` says. Of the
    slice of `rank`, flattened, the fragment has `length` elements from `first` on. Checkpoints name the fields.
    """

    shape: Sequence[int]
    first: int
    length: int
    axis: int = 0
    run: int | Sequence[int] = 1
    rank: int = 0
    ranks: int = 1

    @property
    def slice_shape(self) -> list[int]:
        """The shape of the slice that the fragment is a part of, with any padding."""
        return list(self.shape) if self.ranks == 1 else Slicing(self.axis, self.run).shape(self.shape, self.ranks)

    def slice_of(self, whole: np.ndarray) -> np.ndarray:
        """Returns that slice of a whole tensor."""
        if self.ranks == 1:
            return whole
        return Slicing(self.axis, self.run).slice_of(whole.reshape(self.shape), self.rank, self.ranks)

    def shaped(self, values: np.ndarray) -> np.ndarray:
        """Returns the values in the tensor's shape if they are all of it, and otherwise flat."""
        return values.reshape(self.shape if self.length == math.prod(self.shape) else -1)

    def take(self, whole: np.ndarray) -> np.ndarray:
        """Returns the fragment's elements of a whole tensor, flat."""
        return self.slice_of(whole).reshape(-1)[self.first : self.first + self.length]

    def is_same_in(self, one: np.ndarray, other: np.ndarray) -> bool:
        """Whether the fragment's elements have the same bits in two whole float32 tensors."""
        return np.array_equal(self.take(one).view(np.int32), self.take(other).view(np.int32))

    def put(self, values: np.ndarray, whole: np.ndarray) -> None:
        """Writes the fragment's values into a whole tensor."""
        own = self.slice_of(whole)
        own.reshape(-1)[self.first : self.first + self.length] = values.reshape(-1)
        if own.size and not np.may_share_memory(own, whole):
            Slicing(self.axis, self.run).put(own, whole, self.rank, self.ranks)


def assemble(parts: Sequence[tuple[Extent, np.ndarray]]) -> np.ndarray:
    """Joins the fragments of one tensor. A single fragment is reshaped, and not copied."""
    extent, values = parts[0]
    if sum(each.length for each, _ in parts) != math.prod(extent.slice_shape) * extent.ranks:
        raise ValueError(f"The parts of a tensor of shape {extent.shape} do not add up to it.")
    if len(parts) == 1:
        return values.reshape(extent.shape)
    whole = np.empty(extent.shape, values.dtype)
    for extent, values in parts:
        extent.put(values, whole)
    return whole
