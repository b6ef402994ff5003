"""Identity preference optimization: DPO's gains for each token, and a squared loss around a margin of 1 / (2 beta)."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from onnx import TensorProto

from ortsweep.config.losses import LossRules
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.shards.pb import Batch
from ortsweep.ir.edit import Nodes
from ortsweep.objectives.dpo import DirectPreferences
from ortsweep.objectives.objective import input_of

if TYPE_CHECKING:
    from torch import Tensor


class IdentityPreferences(DirectPreferences):
    """The loss takes the margin without `beta`, and the figures with it."""

    beta_of_the_guard = 0.075

    def of_gains(self, n: Nodes, gains: str) -> str:
        counted = n.Cast(n.Not(n.Equal(LABELS, IGNORED_LABEL)), to=TensorProto.FLOAT)
        return self.of_rewards(n, n.Div(gains, n.Max(n.ReduceSum(counted, [1], keepdims=0), np.float32(1))))

    def of_margins(self, n: Nodes, margins: str) -> str:
        error = n.Sub(margins, n.Div(np.float32(0.5), input_of("beta")))
        return n.Mul(error, error)

    def reference_of_gains(self, gains: "Tensor", batch: Mapping[str, "Tensor"]) -> "Tensor":
        return self.reference_of_rewards(gains / (batch[LABELS] != IGNORED_LABEL).sum(1).clamp_min(1), batch)

    def reference_of_margins(self, margins: "Tensor", batch: Mapping[str, "Tensor"]) -> "Tensor":
        return (margins - 0.5 / batch[input_of("beta")][0]) ** 2

    def rewards(self, outputs: np.ndarray, batch: Batch) -> np.ndarray:
        return np.asarray(super().rewards(outputs, batch) / (batch[LABELS] != IGNORED_LABEL).sum(1).clip(min=1))


RULES = LossRules(
    figures={"ranked_right": "max", "reward_margin": "max"},
    tasks=("causal_lm",),
    together=2,
    reads_data=True,
    args={"beta": 0.1},
    scaling_args=("beta",),
    has_dropout=False,
)
OBJECTIVE = IdentityPreferences
