"""The first of two consecutive samples is to pick the second among those of the whole global batch."""

from ortsweep.config.losses import LossRules
from ortsweep.objectives.two_passes import TwoPasses


class InBatch(TwoPasses):
    held_out_at_once = 4

    def of_all(self, outputs, batch):
        scores = outputs[::2] @ outputs[1::2].T
        return -2 * scores.log_softmax(1).diagonal().sum()


RULES = LossRules(has_labels=False, together=2)
OBJECTIVE = InBatch
