"""LAMB: Adam's direction, scaled for each tensor by the ratio of the weights' norm to its own."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ortsweep.optim.rule import AdaptiveRule

if TYPE_CHECKING:
    from ortsweep.optim.kernels import Kernels, StepInputs


@dataclass(frozen=True, kw_only=True)
class LambRule(AdaptiveRule):
    """It has no `update`, since a piece of a tensor does not have the norms."""

    name = "Lamb"
    has_trust_ratios = True

    epsilon: float = 1e-6
    ratio_min: float | None = None
    ratio_max: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        lowest, highest = self.ratio_bounds
        self.require("ratio_max", highest > 0, "above 0, or None")
        self.require("ratio_min", 0 <= lowest <= highest, "between 0 and ratio_max, or None")

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        return self.ratio_min or 0.0, math.inf if self.ratio_max is None else self.ratio_max

    def step(self, kernels: "Kernels", inputs: "StepInputs") -> None:
        """The directions overwrite the gradients. A split tensor's norms are completed between the two stages."""
        kernels.lamb_direction(inputs.table, self, inputs.scalars, inputs.decays, inputs.sums)
        inputs.add_up_over_ranks(inputs.sums)
        kernels.lamb_update(inputs.table, self, inputs.scalars, inputs.learning_rate, inputs.sums, inputs.trust_ratios)


RULE = LambRule
