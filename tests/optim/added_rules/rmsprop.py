"""An optimizer with a key of its own and up to three moments."""

from dataclasses import dataclass

from ortsweep.optim.rule import UpdateRule, new_key


@dataclass(frozen=True, kw_only=True)
class RmsProp(UpdateRule):
    name = "RMSprop"

    beta: float = 0.99
    epsilon: float = 1e-8
    momentum: float = 0.5
    centered: bool = new_key(False, "RMSprop: divide by the gradient's deviation.")

    def __post_init__(self):
        super().__post_init__()
        self.require("beta", self.beta > 0, "above 0")

    @property
    def moments(self):
        return ("squares", "velocities", "means")[: 2 + self.centered]

    def update(self, piece):
        gradients = piece.with_decay(piece.gradients)
        squares = piece.moments[0].lerp(gradients**2, 1 - self.beta)
        means = [each.lerp(gradients, 1 - self.beta) for each in piece.moments[2:]]
        deviation = (squares - sum(each**2 for each in means)).sqrt()
        velocities = self.momentum * piece.moments[1] + gradients / (deviation + self.epsilon)
        return -piece.rate * velocities, squares, velocities, *means


RULE = RmsProp
