"""The cross-entropy in two passes, which must train as it does in one."""

from ortsweep.config.losses import LossRules
from ortsweep.objectives.cross_entropy import CrossEntropy
from ortsweep.objectives.two_passes import TwoPasses


class Twice(TwoPasses, CrossEntropy):
    held_out_at_once = 8

    def of_all(self, outputs, batch):
        return CrossEntropy.reference(self, outputs, batch, is_activated=False)


RULES = LossRules(figures={"accuracy": "max", "perplexity": "min", "macro_f1": "max"})
OBJECTIVE = Twice
