"""The example of docs/contributing.md."""

import numpy as np

from ortsweep.config.losses import LossRules
from ortsweep.objectives.objective import Objective, as_columns


class Huber(Objective):
    def losses(self, n, output, labels):
        error = n.Abs(n.Sub(*as_columns(n, output)))
        within = n.Min(error, np.float32(1))
        return n.Mul(within, n.Sub(error, n.Mul(within, np.float32(0.5))))

    def reference(self, output, batch, is_activated):
        from torch.nn import functional

        return functional.huber_loss(output.ravel(), batch["labels"].ravel(), reduction="sum")


RULES = LossRules(tasks=("sequence_classification",))
OBJECTIVE = Huber
