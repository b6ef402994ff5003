"""What the losses on a chosen and a rejected answer share. The two are consecutive samples, the chosen one first."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ortsweep.data.shards.pb import Batch
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.objectives.metrics import Metrics
from ortsweep.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor


class Pairs(Objective):
    """A subclass gives each answer a reward, in the graph and in `rewards`. The loss is logistic in the margin."""

    def of_rewards(self, n: Nodes, rewards: str) -> str:
        """Returns each pair's loss, once for each of its samples. `rewards` is [batch]."""
        return self.of_margins(n, n.Sub(self.member(n, rewards, 0), self.member(n, rewards, 1)))

    def of_margins(self, n: Nodes, margins: str) -> str:
        return n.Softplus(n.Neg(margins))

    def reference_of_rewards(self, rewards: "Tensor", batch: Mapping[str, "Tensor"]) -> "Tensor":
        """Returns the same sum in PyTorch."""
        return 2 * self.reference_of_margins(rewards[0::2] - rewards[1::2], batch).sum()

    def reference_of_margins(self, margins: "Tensor", batch: Mapping[str, "Tensor"]) -> "Tensor":
        from torch.nn import functional

        return -functional.logsigmoid(margins)

    def rewards(self, outputs: np.ndarray, batch: Batch) -> np.ndarray:
        """Returns each sample's reward, from what the evaluation graph has returned."""
        return outputs.ravel()

    def count(self, batch: Batch) -> int:
        return len(next(iter(batch.values())))

    def metrics(self, labels: Input | None, sample: Batch, description: Mapping[str, Any]) -> Metrics:
        return _Ranking(self)


class _Ranking(Metrics):
    """It sums the pairs that are ranked right, their margins, and all pairs. A tie is not right."""

    size = 3

    def __init__(self, objective: Pairs) -> None:
        self._rewards = objective.rewards

    def add(self, sums: np.ndarray, outputs: np.ndarray, batch: Batch, share: float) -> None:
        chosen, rejected = self._rewards(outputs.astype(np.float64), batch).reshape(-1, 2).T
        sums += share * np.array([(chosen > rejected).sum(), (chosen - rejected).sum(), len(chosen)])

    def figures(self, sums: np.ndarray) -> dict[str, float]:
        return {"ranked_right": float(sums[0] / sums[2]), "reward_margin": float(sums[1] / sums[2])}
