"""Named tensors laid end to end in one flat buffer."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ortsweep.optim.flat import Range

_ALIGNMENT = 16  # elements: a cache line of float32, and whole 16-byte loads of any type


class FlatLayout:
    """Buffers that share a layout, such as weights, gradients and moments, hold each tensor at the same offset."""

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        ids: Mapping[str, int] | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`ids` numbers the tensors in `ranges`. By default they count from 0."""
        self.shapes, self._device = shapes, device
        self.ranges: list[Range] = []
        self.size = 0
        for number, (name, shape) in enumerate(shapes.items()):
            length = math.prod(shape)
            self.ranges.append(Range(self.size, length, ids[name] if ids else number))
            self.size += length + -length % _ALIGNMENT

    def zeros(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(self.size, dtype=dtype, device=self._device)

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {
            name: buffer.narrow(0, span.offset, span.length).view(tuple(shape))
            for (name, shape), span in zip(self.shapes.items(), self.ranges, strict=True)
        }
