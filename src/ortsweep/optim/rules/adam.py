"""Adam with decoupled weight decay, in both of ONNX Runtime's modes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ortsweep.optim.rule import AdaptiveRule

if TYPE_CHECKING:
    from torch import Tensor

    from ortsweep.optim.kernels import Kernels, Piece, StepInputs


@dataclass(frozen=True, kw_only=True)
class Adam(AdaptiveRule):
    """Mode 0 decays as PyTorch's AdamW does, and mode 1 after the step."""

    name = "Adam"

    weight_decay_mode: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("weight_decay_mode", self.weight_decay_mode in (0, 1), "0 or 1")

    def update(self, piece: "Piece") -> Sequence["Tensor"]:
        first, second = self.next_moments(piece)
        if self.weight_decay_mode == 0:
            direction = self.direction(piece, first, second)
        else:
            factor = (1 - piece.rate * piece.decay) * piece.corrections[1].sqrt() / piece.corrections[0]
            direction = piece.with_decay(factor * first / (second.sqrt() + self.epsilon))
        return -piece.rate * direction, first, second

    def step(self, kernels: "Kernels", inputs: "StepInputs") -> None:
        kernels.adam_update(inputs.table, self, inputs.scalars, inputs.learning_rate, inputs.decays)


RULE = Adam
