"""The kernels in plain torch, for machines that cannot compile them. See `kernels.py` for what each does."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ortsweep.optim.kernels import Scalars
from ortsweep.optim.rule import Rule
from ortsweep.optim.table import Table

# Long tensors are taken in pieces, to keep temporaries small.
_PIECE = 1 << 20

Piece = dict[str, Tensor]


class TorchKernels:
    """The optimizer's kernels as torch operations. They work on any device, with more passes over the memory."""

    backend = "torch"

    def gradient_squares(self, table: Table, sums: Tensor) -> None:
        sums.zero_()
        for tensor, piece in _pieces(table):
            sums[tensor] += _squares(piece["gradients"].to(table.dtype))

    def begin_step(
        self, rule: Rule, gradient_squares: Tensor, scalars: Scalars, applied_updates: Tensor, unscaled_norm: Tensor
    ) -> None:
        assert scalars.scaled_norm is not None
        norm = scalars.scaled_norm.copy_(gradient_squares.sum().sqrt())
        unscaled_norm.copy_(norm if scalars.loss_scale is None else norm / scalars.loss_scale.view(()))
        applied_updates += norm.isfinite()
        if scalars.corrections is not None:
            updates = applied_updates.double()
            scalars.corrections.copy_(1 - torch.cat([rule.alpha**updates, rule.beta**updates]))

    def lamb_direction(
        self, table: Table, rule: Rule, scalars: Scalars, decays: Tensor, sums: Tensor | None = None
    ) -> None:
        step = _Step(table, rule, scalars)
        totals = decays.new_zeros(table.tensor_count, 2)
        for tensor, piece in _pieces(table):
            first, second = step.moments(piece)
            direction = step.adam_direction(first, second) + decays[tensor] * piece["weights"]
            usable = direction.abs() <= torch.finfo(piece["directions"].dtype).max
            direction = direction.where(usable, 0)
            step.write(piece, directions=direction)
            step.write(piece, usable, first_moments=first, second_moments=second)
            totals[tensor] += torch.stack([_squares(piece["weights"]), _squares(direction)])
        if sums is not None:
            sums.copy_(totals.where(step.applies, 0))

    def lamb_reduction(self, table: Table, sums: Tensor) -> None:
        sums.zero_()
        for tensor, piece in _pieces(table):
            sums[tensor] += torch.stack([_squares(piece["weights"]), _squares(piece["directions"].to(table.dtype))])

    def lamb_update(
        self, table: Table, rule: Rule, scalars: Scalars, learning_rate: float, sums: Tensor, ratios: Tensor
    ) -> None:
        step = _Step(table, rule, scalars)
        found = (sums[:, 0] / sums[:, 1]).sqrt().clamp(*rule.ratio_bounds).where((sums != 0).all(dim=1), 1)
        ratios.copy_(found.where(step.applies, ratios))
        for tensor, piece in _pieces(table):
            delta = -learning_rate * ratios[tensor] * piece["directions"].to(table.dtype)
            step.move_weights(piece, delta.where((piece["weights"] + delta).isfinite(), 0))

    def adam_update(self, table: Table, rule: Rule, scalars: Scalars, learning_rate: float, decays: Tensor) -> None:
        step = _Step(table, rule, scalars)
        for tensor, piece in _pieces(table):
            first, second = step.moments(piece)
            if rule.weight_decay_mode == 0:
                direction = step.adam_direction(first, second)
            else:
                factor = (1 - learning_rate * decays[tensor]) * step.corrections[1].sqrt() / step.corrections[0]
                direction = factor * first / (second.sqrt() + rule.epsilon)
            step.write(piece, first_moments=first, second_moments=second)
            step.move_weights(piece, -learning_rate * (direction + decays[tensor] * piece["weights"]))

    def sgd_update(self, table: Table, rule: Rule, scalars: Scalars, learning_rate: float) -> None:
        step = _Step(table, rule, scalars)
        for _, piece in _pieces(table):
            step.move_weights(piece, -learning_rate * step.gradients(piece))


class _Step:
    """Scalars are kept as tensors without dimensions, which neither wait for the device nor widen a product."""

    def __init__(self, table: Table, rule: Rule, scalars: Scalars) -> None:
        self.rule, self.dtype = rule, table.dtype
        one = torch.ones((), dtype=torch.float64, device=table.device)
        scale = one if scalars.loss_scale is None else scalars.loss_scale.double().view(())
        norm = 0 * one if scalars.scaled_norm is None else scalars.scaled_norm.view(())
        self.applies = norm.isfinite()
        self.divisor = torch.where(norm > scale * rule.clipping_norm, norm / rule.clipping_norm, scale)
        self.corrections = one.expand(2) if scalars.corrections is None else scalars.corrections

    def gradients(self, piece: Piece) -> Tensor:
        return piece["gradients"].to(self.dtype) / self.divisor

    def moments(self, piece: Piece) -> tuple[Tensor, Tensor]:
        gradients, alpha, beta = self.gradients(piece), self.rule.alpha, self.rule.beta
        first = (alpha * piece["first_moments"].to(self.dtype)).add_(gradients, alpha=1 - alpha)
        second = (beta * piece["second_moments"].to(self.dtype)).addcmul_(gradients, gradients, value=1 - beta)
        return first, second

    def adam_direction(self, first: Tensor, second: Tensor) -> Tensor:
        return (first / self.corrections[0]).div_((second / self.corrections[1]).sqrt_().add_(self.rule.epsilon))

    def move_weights(self, piece: Piece, delta: Tensor) -> None:
        moved = piece["weights"] + delta
        self.write(piece, weights=moved, deltas=delta, half_weights=moved)

    def write(self, piece: Piece, usable: Tensor | None = None, **values: Tensor) -> None:
        mask = self.applies if usable is None else usable & self.applies
        for column, value in values.items():
            if (target := piece.get(column)) is not None:
                torch.where(mask, value.to(target.dtype), target, out=target)


def _pieces(table: Table) -> Iterator[tuple[int, Piece]]:
    for row, tensor in enumerate(table.tensor_ids):
        flat = {column: tensors[row].detach().view(-1) for column, tensors in table.columns.items()}
        for start in range(0, len(flat["weights"]), _PIECE):
            yield tensor, {column: whole[start : start + _PIECE] for column, whole in flat.items()}


def _squares(values: Tensor) -> Tensor:
    return values.square().sum()
