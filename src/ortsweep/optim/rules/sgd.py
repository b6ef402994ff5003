"""SGD, with momentum as in `torch.optim.SGD`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ortsweep.optim.rule import UpdateRule

if TYPE_CHECKING:
    from torch import Tensor

    from ortsweep.optim.kernels import Kernels, Piece, StepInputs


@dataclass(frozen=True, kw_only=True)
class Sgd(UpdateRule):
    """It neither clips nor keeps a state unless it is told to."""

    name = "SGD"
    default_decay = None

    max_norm: float | None = None
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("momentum", 0 <= self.momentum < 1, "at least 0 and below 1")
        self.require("nesterov", self.momentum > 0 or not self.nesterov, "False without momentum")

    @property
    def moments(self) -> tuple[str, ...]:
        return ("velocities",) if self.momentum else ()

    def update(self, piece: "Piece") -> Sequence["Tensor"]:
        direction = piece.with_decay(piece.gradients)
        if not self.momentum:
            return [-piece.rate * direction]
        velocity = self.momentum * piece.moments[0] + direction
        return -piece.rate * (direction + self.momentum * velocity if self.nesterov else velocity), velocity

    def step(self, kernels: "Kernels", inputs: "StepInputs") -> None:
        kernels.sgd_update(inputs.table, self, inputs.scalars, inputs.learning_rate, inputs.decays)


RULE = Sgd
