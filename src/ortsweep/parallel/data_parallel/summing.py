"""Adds a bucket's gradients up over the replicas: exactly, or in 16 bits with error feedback."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ortsweep.optim.flat import Range
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.data_parallel.buckets import Bucket, ZeroSlices

_PIECE = 2**20  # elements that are converted at a time


class ExactSum:
    """Sums gradients over the replicas as they are. With `slices`, a rank gets only the sums that it owns."""

    def __init__(self, group: Backend, slices: ZeroSlices | None) -> None:
        self.group, self._slices = group, slices
        self.state: dict[str, Tensor] = {}

    def add_up(self, gradients: Tensor, bucket: Bucket, loss_scale: Tensor) -> None:
        """Sums one bucket over the replicas, in place. `gradients` holds just this bucket."""
        self._reduce(gradients, bucket.start)

    def forget(self, overflowed: Tensor) -> None:
        """If the update was skipped, drops what it left to be sent later."""

    def _reduce(self, values: Tensor, start: int) -> None:
        if self._slices:
            self.group.reduce_scatter(values, self._slices.sizes_within(start, start + len(values)))
        else:
            self.group.all_reduce(values)


class Bfloat16Sum(ExactSum):
    """Sums gradients in bfloat16. float16 would overflow under a loss scale, and lose small ones without.

    What rounding drops is added to the next gradient. It is kept unscaled, because the scale changes.
    """

    def __init__(
        self, group: Backend, slices: ZeroSlices | None, ranges: Sequence[Range], device: torch.device
    ) -> None:
        super().__init__(group, slices)
        # The residual is 2^-8 of a gradient, so its own rounding is too small to earn 32 bits.
        elements = max((span.offset + span.length for span in ranges), default=0)
        self._residual = torch.zeros(elements, dtype=torch.bfloat16, device=device)
        self.state = {f"residual/{span.tensor}": self._residual.narrow(0, span.offset, span.length) for span in ranges}

    def add_up(self, gradients: Tensor, bucket: Bucket, loss_scale: Tensor) -> None:
        for first in range(0, len(gradients), _PIECE):
            piece = gradients[first : first + _PIECE]
            residual = self._residual.narrow(0, bucket.start + first, len(piece))
            rounded = piece.addcmul_(residual, loss_scale).bfloat16()
            residual.copy_(piece.sub_(rounded).div_(loss_scale))
            self._reduce(rounded, bucket.start + first)
            piece.copy_(rounded)

    def forget(self, overflowed: Tensor) -> None:
        self._residual.masked_fill_(overflowed, 0)
