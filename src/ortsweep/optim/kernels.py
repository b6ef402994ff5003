"""The operations that a step is made of. `native.py` and `fallback.py` each provide them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ortsweep.optim.table import TensorTable

Rule = Any  # each kernel takes the class of its own optimizer, whose module imports this one


@dataclass(frozen=True)
class Scalars:
    """The inputs of a step that stay on the device. Each is optional."""

    loss_scale: Tensor | None = None
    """One float32. Gradients are divided by it."""
    scaled_norm: Tensor | None = None
    """One float64: the norm of all gradients, still scaled. It decides clipping. If not finite, the step is skipped."""
    corrections: Tensor | None = None
    """Two float64: 1 - alpha^t and 1 - beta^t."""
    rate_scales: Tensor | None = None
    """One float64 per tensor id: its factor on the learning rate."""
    applied_updates: Tensor | None = None
    """One int64: t, which counts this step."""


class StepInputs(NamedTuple):
    """What a rule's step works on."""

    table: TensorTable
    scalars: Scalars
    learning_rate: float
    decays: Tensor
    sums: Tensor  # scratch memory of two numbers for each tensor id
    trust_ratios: Tensor
    add_up_over_ranks: Callable[[Tensor], None]  # turns sums over a rank's slices into those over whole tensors


class Piece(NamedTuple):
    """Some elements of one tensor, in the weights' type. The numbers stay on the device, as tensors without axes."""

    weights: Tensor
    gradients: Tensor  # unscaled and clipped
    moments: list[Tensor]
    rate: Tensor | float
    decay: Tensor | float
    update: Tensor  # t, from 1
    corrections: Tensor  # 1 - alpha^t and 1 - beta^t, of the rule's `corrected_decays`

    def with_decay(self, direction: Tensor) -> Tensor:
        """Adds lambda times the weights, unless the step has no decays."""
        return direction + self.decay * self.weights if isinstance(self.decay, Tensor) else direction


class Kernels(Protocol):
    """The steps of an update, each over a whole table of tensors.

    Decays, sums and ratios are float64 tensors with one row per tensor id. Nothing here waits for the device.

    The updates also write the table's `deltas` and `half_weights`, if it has them. A skipped step writes nothing
    to the table.
    """

    backend: str

    def gradient_squares(self, table: TensorTable, sums: Tensor) -> None:
        """Writes each tensor's sum of squared gradients to `sums`."""

    def begin_step(
        self,
        rule: Rule,
        gradient_squares: Tensor,
        scalars: Scalars,
        applied_updates: Tensor,
        unscaled_norm: Tensor,
    ) -> None:
        """Writes `scalars.scaled_norm` and `unscaled_norm`. If finite, counts the update and writes the corrections."""

    def lamb_direction(
        self, table: TensorTable, rule: Rule, scalars: Scalars, decays: Tensor, sums: Tensor | None = None
    ) -> None:
        """Writes directions and moments. With `sums` it also does the reduction; a skipped step leaves zeros there."""

    def lamb_reduction(self, table: TensorTable, sums: Tensor) -> None:
        """Writes each tensor's sums of squared weights and of squared directions to the two columns of `sums`."""

    def lamb_update(
        self, table: TensorTable, rule: Rule, scalars: Scalars, learning_rate: float, sums: Tensor, ratios: Tensor
    ) -> None:
        """Writes the trust ratios that follow from `sums` to `ratios`, and moves the weights along the directions."""

    def plain_update(
        self, table: TensorTable, rule: Rule, scalars: Scalars, learning_rate: float, decays: Tensor | None = None
    ) -> None:
        """Makes one step by the rule's `update`, in plain torch."""

    def adam_update(
        self, table: TensorTable, rule: Rule, scalars: Scalars, learning_rate: float, decays: Tensor
    ) -> None:
        """Makes one Adam step, which changes the moments and the weights."""

    def sgd_update(
        self, table: TensorTable, rule: Rule, scalars: Scalars, learning_rate: float, decays: Tensor | None = None
    ) -> None:
        """Makes one SGD step, which changes the weights. With momentum, the first moments hold the velocities."""
