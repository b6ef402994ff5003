"""Of two consecutive samples, the first is to gain more than the second over its stored score."""

from typing import ClassVar

import numpy as np

from ortsweep.config.losses import LossRules
from ortsweep.objectives.metrics import Metrics
from ortsweep.objectives.objective import Objective


class RankedRight(Metrics):
    size = 2

    def add(self, sums, outputs, batch, share):
        first, second = (outputs.ravel() - batch["before"]).reshape(-1, 2).T
        sums += share * np.array([(first > second).sum(), len(first)])

    def figures(self, sums):
        return {"ranked_right": sums[0] / sums[1]}


class Paired(Objective):
    stored_scores: ClassVar = {"before": []}

    def losses(self, n, output, labels):
        gain = n.Sub(n.Reshape(output, [-1]), "before")
        return n.Softplus(n.Sub(self.member(n, gain, 1), self.member(n, gain, 0)))

    def reference(self, output, batch, is_activated):
        from torch.nn import functional

        first, second = (output.ravel() - batch["before"]).view(-1, 2).T
        return -2 * functional.logsigmoid(first - second).sum()

    def metrics(self, labels, sample, description):
        return RankedRight()


RULES = LossRules(has_labels=False, together=2, figures={"ranked_right": "max"})
OBJECTIVE = Paired
