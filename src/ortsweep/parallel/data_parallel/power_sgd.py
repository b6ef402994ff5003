"""PowerSGD: a matrix's gradient travels as two thin factors, and what they miss is added to the next one."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ortsweep.optim.flat import Range
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.data_parallel.buckets import Bucket
from ortsweep.parallel.data_parallel.summing import ExactSum

_TIMES_SMALLER = 14  # per matrix, which leaves room for the vectors within a tenth of the bytes
_HIGHEST_RANK = 32  # the arithmetic grows with it


class _Matrix:
    def __init__(self, rows: int, columns: int, seed: int, device: torch.device) -> None:
        rank = min(_HIGHEST_RANK, max(1, rows * columns // (_TIMES_SMALLER * (rows + columns))))
        self.residual = torch.zeros(rows, columns, device=device)
        """Unscaled, because the loss scale changes."""
        self.first_guess = torch.randn(columns, rank, generator=torch.Generator().manual_seed(seed)).to(device)
        self.right = self.first_guess.clone()
        """Each update makes one step of power iteration, from the last update's factor."""


class PowerSgdSum(ExactSum):
    """Sums gradients as low-rank factors (PowerSGD). Vectors, and matrices too small to gain, travel whole."""

    def __init__(
        self, group: Backend, ranges: Sequence[Range], shapes: Mapping[int, Sequence[int]], device: torch.device
    ) -> None:
        super().__init__(group, None)
        self._matrices: dict[int, _Matrix] = {}
        for span in ranges:
            if span.tensor not in shapes or math.prod(shapes[span.tensor]) != span.length:
                raise ValueError(f"PowerSGD needs the shape of each tensor, and has none that fits {span}.")
            rows = next((size for size in shapes[span.tensor] if size > 1), 1)
            columns = span.length // rows
            if 0 < 2 * (rows + columns) <= span.length:
                matrix = self._matrices[span.tensor] = _Matrix(rows, columns, span.tensor, device)
                self.state |= {f"residual/{span.tensor}": matrix.residual, f"factor/{span.tensor}": matrix.right}

    def add_up(self, gradients: Tensor, bucket: Bucket, loss_scale: Tensor) -> None:
        views = {span.tensor: gradients.narrow(0, span.offset - bucket.start, span.length) for span in bucket.ranges}
        vectors = [view for tensor, view in views.items() if tensor not in self._matrices]
        matrices = [(self._matrices[tensor], view) for tensor, view in views.items() if tensor in self._matrices]

        lefts = [
            matrix.residual.addcdiv_(view.view_as(matrix.residual), loss_scale) @ matrix.right
            for matrix, view in matrices
        ]
        self._add_up_together(lefts + vectors)
        bases = [torch.linalg.qr(left).Q for left in lefts]
        for (matrix, _), basis in zip(matrices, bases, strict=True):
            torch.mm(matrix.residual.T, basis, out=matrix.right)
            matrix.residual.addmm_(basis, matrix.right.T, alpha=-1)
        self._add_up_together([matrix.right for matrix, _ in matrices])
        for (matrix, view), basis in zip(matrices, bases, strict=True):
            torch.mm(basis * loss_scale, matrix.right.T, out=view.view_as(matrix.residual))

    def forget(self, overflowed: Tensor) -> None:
        for matrix in self._matrices.values():
            matrix.residual.masked_fill_(overflowed, 0)
            torch.where(overflowed, matrix.first_guess, matrix.right, out=matrix.right)

    def _add_up_together(self, tensors: list[Tensor]) -> None:
        if tensors:
            message = torch.cat([tensor.view(-1) for tensor in tensors])
            self.group.all_reduce(message)
            for tensor, total in zip(tensors, message.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.view(-1).copy_(total)
