"""Named tensors laid end to end in one flat buffer."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ortsweep.optim.flat import Range
from ortsweep.parallel.data_parallel.buckets import ZeroSlices

ALIGNMENT = 16  # elements: a cache line of float32, and whole 16-byte loads of any type


class FlatLayout:
    """Buffers that share a layout, such as weights, gradients and moments, hold each tensor at the same offset."""

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        ids: Mapping[str, int] | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`ids` numbers the tensors in `ranges`. By default they count from 0."""
        self.shapes, self.device = shapes, device
        self.ranges: list[Range] = []
        self.size = 0
        for number, (name, shape) in enumerate(shapes.items()):
            length = math.prod(shape)
            self.ranges.append(Range(self.size, length, ids[name] if ids else number))
            self.size += length + -length % ALIGNMENT
        self.spans = dict(zip(shapes, self.ranges, strict=True))


class FlatBuffer:
    """A buffer with that layout, of which each of `owners` ranks holds one slice. This rank is number `owner`."""

    def __init__(self, layout: FlatLayout, dtype: torch.dtype, owner: int = 0, owners: int = 1) -> None:
        self.layout, self.is_sliced = layout, owners > 1
        self.slices = ZeroSlices(layout.size, owners)
        self.place = self.slices.of(owner)
        self.own = torch.zeros(self.place.stop - self.place.start, dtype=dtype, device=layout.device)
        name_of = {span.tensor: name for name, span in layout.spans.items()}
        self.parts = {
            name_of[part.tensor]: (part.first, self.own.narrow(0, part.offset, part.length))
            for part in self.slices.parts(owner, layout.ranges)
        }
        """For each tensor of which this rank has elements: the number of the first, and all of them, flat."""

    def view(self, name: str) -> Tensor:
        """Returns a tensor in its shape. The buffer must not be sliced."""
        offset, length, _ = self.layout.spans[name]
        return self.own.narrow(0, offset, length).view(tuple(self.layout.shapes[name]))
