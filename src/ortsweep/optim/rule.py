"""What an optimizer provides. Each module of `rules/` has one subclass of `UpdateRule`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor

    from ortsweep.optim.kernels import Kernels, Piece, StepInputs


def new_key(default: bool | float | str, meaning: str) -> Any:
    """Declares a hyperparameter that the config's section `optimizer` does not have yet."""
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class UpdateRule:
    """An optimizer. Its fields are the keys of the section `optimizer` that apply to it, with their defaults."""

    name: ClassVar[str]
    """As `training_optimizer_name` spells it. In lower case it is the module's name."""
    default_decay: ClassVar[float | None] = 0.0
    """That of `optimizer.lambda`, or None if only groups of weights can have a decay."""
    needs_whole_matrices: ClassVar[bool] = False
    """Whether `update` must get each tensor whole and in its shape. Layouts that split tensors are then refused."""
    has_trust_ratios: ClassVar[bool] = False

    max_norm: float | None = 1.0

    def __post_init__(self) -> None:
        self.require("max_norm", self.clipping_norm > 0, "above 0, or None for no clipping")

    def require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{key} must be {wanted}, not {getattr(self, key)!r}.")

    @property
    def moments(self) -> tuple[str, ...]:
        """Names the numbers that it keeps for each weight. They start at zero, and checkpoints use these names."""
        return ()

    def update(self, piece: "Piece") -> Sequence["Tensor"]:
        """Returns what to add to the weights, and then each new moment. It changes nothing, and reads no value."""
        raise NotImplementedError

    def step(self, kernels: "Kernels", inputs: "StepInputs") -> None:
        """Updates all tensors, once the gradients' norm is known. A rule with native kernels calls those instead."""
        kernels.plain_update(inputs.table, self, inputs.scalars, inputs.learning_rate, inputs.decays)

    @property
    def clipping_norm(self) -> float:
        return math.inf if self.max_norm is None else self.max_norm

    @property
    def corrected_decays(self) -> tuple[float, float]:
        """The alpha and beta of the bias corrections 1 - alpha^t and 1 - beta^t."""
        return 0.0, 0.0


@dataclass(frozen=True, kw_only=True)
class AdaptiveRule(UpdateRule):
    """A rule with Adam's two moments."""

    alpha: float = 0.9
    beta: float = 0.999
    epsilon: float = 1e-8
    do_bias_correction: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("alpha", 0 <= self.alpha < 1, "at least 0 and below 1")
        self.require("beta", 0 <= self.beta < 1, "at least 0 and below 1")
        self.require("epsilon", 0 <= self.epsilon < math.inf, "finite and at least 0")

    @property
    def moments(self) -> tuple[str, ...]:
        return "first_moments", "second_moments"

    @property
    def corrected_decays(self) -> tuple[float, float]:
        return (self.alpha, self.beta) if self.do_bias_correction else (0.0, 0.0)

    def next_moments(self, piece: "Piece") -> tuple["Tensor", "Tensor"]:
        (first, second), gradients = piece.moments, piece.gradients
        first = (self.alpha * first).add_(gradients, alpha=1 - self.alpha)
        return first, (self.beta * second).addcmul_(gradients, gradients, value=1 - self.beta)

    def direction(self, piece: "Piece", first: "Tensor", second: "Tensor") -> "Tensor":
        """The corrected first moment over the root of the corrected second, plus the weight decay."""
        root = (second / piece.corrections[1]).sqrt_().add_(self.epsilon)
        return piece.with_decay((first / piece.corrections[0]).div_(root))


def require_non_negative(name: str, value: float) -> None:
    """Raises ValueError unless the value is finite and at least 0."""
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value!r}.")
