"""The kernels in plain torch, for machines that cannot compile them. See `kernels.py` for what each does."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ortsweep.optim.kernels import Piece, Rule, Scalars
from ortsweep.optim.table import TensorTable, moment_columns

# Long tensors are taken in chunks, to keep temporaries small.
_CHUNK = 1 << 20

Chunk = dict[str, Tensor]


class TorchKernels:
    """The optimizer's kernels as torch operations. They work on any device, with more passes over the memory."""

    backend = "torch"

    def gradient_squares(self, table: TensorTable, sums: Tensor) -> None:
        sums.zero_()
        for tensor, chunk in _chunks(table):
            sums[tensor] += _squares(chunk["gradients"].to(table.dtype))

    def begin_step(
        self,
        rule: Rule,
        gradient_squares: Tensor,
        scalars: Scalars,
        applied_updates: Tensor,
        unscaled_norm: Tensor,
    ) -> None:
        assert scalars.scaled_norm is not None
        norm = scalars.scaled_norm.copy_(gradient_squares.sum().sqrt())
        unscaled_norm.copy_(norm if scalars.loss_scale is None else norm / scalars.loss_scale.view(()))
        applied_updates += norm.isfinite()
        if scalars.corrections is not None:
            updates = applied_updates.double()
            scalars.corrections.copy_(1 - torch.cat([decay**updates for decay in rule.corrected_decays]))

    def lamb_direction(
        self, table: TensorTable, rule: Rule, scalars: Scalars, decays: Tensor, sums: Tensor | None = None
    ) -> None:
        step = _Step(table, rule, scalars)
        totals = decays.new_zeros(table.tensor_count, 2)
        for tensor, chunk in _chunks(table):
            piece = step.piece(chunk, tensor, decays)
            first, second = rule.next_moments(piece)
            direction = rule.direction(piece, first, second)
            usable = direction.abs() <= torch.finfo(chunk["directions"].dtype).max
            direction = direction.where(usable, 0)
            step.write(chunk, directions=direction)
            step.write(chunk, usable, first_moments=first, second_moments=second)
            totals[tensor] += torch.stack([_squares(chunk["weights"]), _squares(direction)])
        if sums is not None:
            sums.copy_(totals.where(step.applies, 0))

    def lamb_reduction(self, table: TensorTable, sums: Tensor) -> None:
        sums.zero_()
        for tensor, chunk in _chunks(table):
            sums[tensor] += torch.stack([_squares(chunk["weights"]), _squares(chunk["directions"].to(table.dtype))])

    def lamb_update(
        self, table: TensorTable, rule: Rule, scalars: Scalars, learning_rate: float, sums: Tensor, ratios: Tensor
    ) -> None:
        step = _Step(table, rule, scalars)
        found = (sums[:, 0] / sums[:, 1]).sqrt().clamp(*rule.ratio_bounds).where((sums != 0).all(dim=1), 1)
        ratios.copy_(found.where(step.applies, ratios))
        for tensor, chunk in _chunks(table):
            delta = -step.rate(learning_rate, tensor) * ratios[tensor] * chunk["directions"].to(table.dtype)
            step.move_weights(chunk, delta.where((chunk["weights"] + delta).isfinite(), 0))

    def plain_update(
        self, table: TensorTable, rule: Rule, scalars: Scalars, learning_rate: float, decays: Tensor | None = None
    ) -> None:
        step = _Step(table, rule, scalars)
        for tensor, chunk in _chunks(table, whole=rule.needs_whole_matrices):
            delta, *moments = rule.update(step.piece(chunk, tensor, decays, learning_rate))
            step.write(chunk, None, **dict(zip(step.moments, moments, strict=True)))
            step.move_weights(chunk, delta)

    adam_update = sgd_update = plain_update


class _Step:
    """Scalars are kept as tensors without dimensions, which neither wait for the device nor widen a product."""

    def __init__(self, table: TensorTable, rule: Rule, scalars: Scalars) -> None:
        self.moments, self.dtype = moment_columns(len(rule.moments)), table.dtype
        one = torch.ones((), dtype=torch.float64, device=table.device)
        scale = one if scalars.loss_scale is None else scalars.loss_scale.double().view(())
        norm = 0 * one if scalars.scaled_norm is None else scalars.scaled_norm.view(())
        self.applies = norm.isfinite()
        self.divisor = torch.where(norm > scale * rule.clipping_norm, norm / rule.clipping_norm, scale)
        self.corrections = one.expand(2) if scalars.corrections is None else scalars.corrections
        self._update = one if scalars.applied_updates is None else scalars.applied_updates.double().view(())
        self._rate_scales = scalars.rate_scales

    def rate(self, learning_rate: float, tensor: int) -> Tensor | float:
        return learning_rate if self._rate_scales is None else learning_rate * self._rate_scales[tensor]

    def piece(self, chunk: Chunk, tensor: int, decays: Tensor | None, learning_rate: float = 0.0) -> Piece:
        gradients = chunk["gradients"].to(self.dtype) / self.divisor
        moments = [chunk[column].to(self.dtype) for column in self.moments]
        rate, decay = self.rate(learning_rate, tensor), 0.0 if decays is None else decays[tensor]
        return Piece(chunk["weights"], gradients, moments, rate, decay, self._update, self.corrections)

    def move_weights(self, chunk: Chunk, delta: Tensor) -> None:
        moved = chunk["weights"] + delta
        self.write(chunk, weights=moved, deltas=delta, half_weights=moved)

    def write(self, chunk: Chunk, usable: Tensor | None = None, **values: Tensor) -> None:
        mask = self.applies if usable is None else usable & self.applies
        for column, value in values.items():
            if (target := chunk.get(column)) is not None:
                torch.where(mask, value.to(target.dtype), target, out=target)


def _chunks(table: TensorTable, whole: bool = False) -> Iterator[tuple[int, Chunk]]:
    for row, tensor in enumerate(table.tensor_ids):
        found = {column: tensors[row].detach() for column, tensors in table.columns.items()}
        if whole and found["weights"].numel():
            yield tensor, found
            continue
        for start in range(0, found["weights"].numel(), _CHUNK):
            yield tensor, {column: each.view(-1)[start : start + _CHUNK] for column, each in found.items()}


def _squares(values: Tensor) -> Tensor:
    return values.square().sum()
