"""The held-out figures of an objective that runs in two passes, which no graph computes."""

import math
from collections.abc import Sequence

import numpy as np

from ortsweep.data.shards.reader import Shards
from ortsweep.evaluation.functions import Rows
from ortsweep.ir.inputs import Input
from ortsweep.machine import require_memory
from ortsweep.objectives.two_passes import TwoPasses, output_shape

_BYTES_OF_A_VALUE = 12  # in its batch, among all, and in a copy that the objective may make


class GatheredLoss:
    """Gives the objective the samples in the data's order, so that no batch size or layout changes the figures."""

    def __init__(self, objective: TwoPasses, inputs: Sequence[Input], shards: Shards) -> None:
        self._objective, self._inputs, self._shards, self._shape = objective, inputs, shards, output_shape(inputs)
        require_memory(
            _BYTES_OF_A_VALUE * len(shards) * math.prod(self._shape),
            f"Holding the outputs for the {len(shards):,} samples in {shards.folder}",
            "Hold out less data.",
        )

    def rows_of(self, samples: np.ndarray, outputs: np.ndarray) -> Rows:
        """Returns a batch's outputs, with a row for each sample. The labels are read later."""
        return Rows(samples, outputs.reshape(len(samples), *self._shape), samples)

    def figures(self, parts: Sequence[Rows]) -> dict[str, float]:
        """Returns the summed loss as LOSS_SUM, and any others."""
        outputs = np.empty((len(self._shards), *self._shape), np.float32)
        for part in parts:
            outputs[part.samples] = part.outputs
        return self._objective.of_held_out(outputs, self._shards, self._inputs)
