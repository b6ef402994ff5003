"""The held-out loss of an objective that runs in two passes, which no graph computes."""

from collections.abc import Sequence

import numpy as np

from ortsweep.data.loader.feed import Feed, cut_micro_batches
from ortsweep.data.shards.reader import Shards
from ortsweep.evaluation.functions import Rows
from ortsweep.ir.inputs import Input
from ortsweep.ir.program import LOSS_SUM
from ortsweep.objectives.two_passes import TwoPasses, output_shape


class GatheredLoss:
    """Gives the objective the samples in the data's order, so that no batch size or layout changes the figure."""

    def __init__(self, objective: TwoPasses, inputs: Sequence[Input], shards: Shards) -> None:
        self._objective, self._shape = objective, output_shape(inputs)
        self._feed = Feed(shards, objective.inputs_of_all(inputs))

    def rows_of(self, samples: np.ndarray, outputs: np.ndarray) -> Rows:
        """Returns a batch's outputs, with a row for each sample. The labels are read later."""
        return Rows(samples, outputs.reshape(len(samples), *self._shape), samples)

    def figures(self, parts: Sequence[Rows]) -> dict[str, float]:
        """Returns the summed loss."""
        import torch  # other objectives are evaluated without it

        objective, total = self._objective, 0.0
        samples, outputs, _ = map(np.concatenate, zip(*parts, strict=True))
        outputs = outputs[np.unique(samples, return_index=True)[1]]
        for rows, _ in cut_micro_batches(len(outputs), objective.held_out_at_once * objective.together, None):
            batch = {name: torch.tensor(each) for name, each in self._feed.batch(rows).items()}
            total += objective.of_all(torch.tensor(outputs[rows]), batch).item()
        return {LOSS_SUM: total}
