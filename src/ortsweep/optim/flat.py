"""The training loop's optimizer: one rule over ranges of flat buffers, updated in place."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ortsweep.optim.kernels import Kernels, Scalars, StepInputs
from ortsweep.optim.native import kernels_for
from ortsweep.optim.rule import UpdateRule, require_non_negative
from ortsweep.optim.table import TensorTable, moment_columns


class Range(NamedTuple):
    """Elements of the flat buffers that hold tensor number `tensor`, or a slice of it."""

    offset: int
    length: int
    tensor: int


class FlatOptimizer:
    """A rule over ranges of flat buffers, which it updates in place.

    The weights, `moments` and `applied_updates` are the whole state. Elements outside the ranges are never touched.

    `decays` has one lambda per tensor id, and `rate_scales` one factor on the learning rate. Each applied update also
    writes `half_weights`. A rule that needs whole matrices also needs `shapes`, which has one for each tensor id.

    Where tensors are split over ranks, all ranks use the same ids, and `all_reduce` adds a float64 tensor up over them
    in place. A step calls it once for the gradient norm and, for LAMB, once between the stages. `counted_elsewhere`
    lists the tensors whose ranges here are copies of another rank's, so that each element counts once.
    """

    def __init__(
        self,
        rule: UpdateRule,
        weights: Tensor,
        gradients: Tensor,
        ranges: Sequence[Range],
        decays: Sequence[float],
        *,
        rate_scales: Sequence[float] | None = None,
        shapes: Sequence[Sequence[int]] | None = None,
        half_weights: Tensor | None = None,
        moment_dtype: torch.dtype | None = None,
        all_reduce: Callable[[Tensor], object] | None = None,
        counted_elsewhere: Collection[int] = (),
        kernels: Kernels | None = None,
    ) -> None:
        _check_per_tensor(decays, rate_scales)
        if not rule.moments and moment_dtype is not None:
            raise ValueError(f"{rule.name.lower()} has no moments with these settings: leave moment_dtype out.")
        if counted_elsewhere and (all_reduce is None or not set(counted_elsewhere) <= set(range(len(decays)))):
            raise ValueError(f"counted_elsewhere needs all_reduce, and tensor ids from 0 to {len(decays) - 1}.")
        self.rule = rule
        self.moments = tuple(torch.zeros_like(weights, dtype=moment_dtype) for _ in rule.moments)
        buffers = {"weights": weights, "gradients": gradients, "directions": gradients}
        buffers.update(zip(moment_columns(len(self.moments)), self.moments, strict=True))
        if half_weights is not None:
            buffers["half_weights"] = half_weights
        if rule.needs_whole_matrices and not (shapes and all(x.length == math.prod(shapes[x.tensor]) for x in ranges)):
            raise ValueError(f"{rule.name} needs shapes, and ranges that each hold a whole tensor.")
        self._table = _make_table(buffers, ranges, len(decays), shapes if rule.needs_whole_matrices else None)

        self._kernels = kernels or kernels_for(weights.device.type)
        self.backend = self._kernels.backend
        self.applied_updates = torch.zeros(1, dtype=torch.int64, device=weights.device)
        self._decays = torch.tensor(list(decays), dtype=torch.float64, device=weights.device)
        scales = [1.0] * len(decays) if rate_scales is None else list(rate_scales)
        self._rate_scales = torch.tensor(scales, dtype=torch.float64, device=weights.device)
        self.grad_norm = self._decays.new_zeros(1)
        """The last step's norm, unscaled and before clipping. If it is not finite, that step was skipped."""
        self.trust_ratios = torch.ones_like(self._decays)
        """Per tensor id, those of LAMB's last applied update."""

        self._scaled_norm = self._decays.new_zeros(1)
        self._corrections = self._decays.new_ones(2) if any(rule.corrected_decays) else None
        self._gradient_squares = torch.zeros_like(self._decays)
        self._sums = self._decays.new_zeros(len(decays), 2)
        self._all_reduce = all_reduce
        counted = [tensor not in counted_elsewhere for tensor in range(len(decays))]
        self._counted = torch.tensor(counted, dtype=torch.float64, device=weights.device)

    def step(self, learning_rate: float, loss_scale: Tensor | None = None) -> None:
        """Unscales, clips and updates, or skips if the norm is not finite. LAMB overwrites the gradients."""
        require_non_negative("learning_rate", learning_rate)
        kernels, table, rule = self._kernels, self._table, self.rule
        scalars = Scalars(loss_scale, self._scaled_norm, self._corrections, self._rate_scales, self.applied_updates)
        kernels.gradient_squares(table, self._gradient_squares)
        self._add_up_over_ranks(self._gradient_squares)
        kernels.begin_step(rule, self._gradient_squares, scalars, self.applied_updates, self.grad_norm)
        sums = self._sums, self.trust_ratios, self._add_up_over_ranks
        rule.step(kernels, StepInputs(table, scalars, learning_rate, self._decays, *sums))

    def _add_up_over_ranks(self, sums: Tensor) -> None:
        if self._all_reduce is not None:
            # Infinity times zero is NaN, so an overflow in a copy that does not count still skips the step everywhere.
            sums.view(len(self._counted), -1).mul_(self._counted.unsqueeze(1))
            self._all_reduce(sums)


def _check_per_tensor(decays: Sequence[float], rate_scales: Sequence[float] | None) -> None:
    if len(decays) == 0:
        raise ValueError("decays is empty: there must be at least one tensor to train.")
    for decay in decays:
        require_non_negative("A decay", decay)
    if rate_scales is not None and len(rate_scales) != len(decays):
        raise ValueError(f"rate_scales must have one factor for each of the {len(decays)} decays.")
    for scale in rate_scales or ():
        require_non_negative("A rate scale", scale)


def _make_table(
    buffers: dict[str, Tensor], ranges: Sequence[Range], tensor_count: int, shapes: Sequence[Sequence[int]] | None
) -> TensorTable:
    size = buffers["weights"].numel()
    for name, buffer in buffers.items():
        if buffer.shape != (size,):
            raise ValueError(f"{name} must be a flat tensor of {size} elements, not of shape {tuple(buffer.shape)}.")
    end = 0
    for span in sorted(ranges):
        if not 0 <= span.offset <= span.offset + span.length <= size:
            raise ValueError(f"{span} is outside the buffers, which have {size} elements.")
        if span.length and span.offset < end:
            raise ValueError(f"{span} overlaps another range.")
        end = max(end, span.offset + span.length)
    views = [tuple(shapes[span.tensor]) if shapes else (span.length,) for span in ranges]
    if not ranges:  # a rank may hold nothing, and must still take part in the sums
        ranges, views = [Range(0, 0, 0)], [(0,)]
    columns = {
        name: [buffer.narrow(0, *span[:2]).view(view) for span, view in zip(ranges, views, strict=True)]
        for name, buffer in buffers.items()
    }
    return TensorTable(tensor_ids=[span.tensor for span in ranges], tensor_count=tensor_count, **columns)
