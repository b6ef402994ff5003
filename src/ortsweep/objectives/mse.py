"""The squared error."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ortsweep.config.losses import LossRules
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.shards.pb import Batch
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.objectives.metrics import Metrics, Regression
from ortsweep.objectives.objective import Objective, as_columns

if TYPE_CHECKING:
    from torch import Tensor


class SquaredError(Objective):
    """Each output has a label, which is a number."""

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        error = n.Sub(*as_columns(n, output))
        return n.Mul(error, error)

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        from torch.nn import functional

        return functional.mse_loss(output.ravel(), batch[LABELS].ravel(), reduction="sum")

    def metrics(self, labels: Input | None, sample: Batch, description: Mapping[str, Any]) -> Metrics:
        assert labels
        scaling = description.get("scaling", {}).get(labels.feature, {})
        return Regression(sample[LABELS], np.ravel(scaling.get("std", 1.0)).tolist())


RULES = LossRules(
    figures={"rmse": "min", "mae": "min", "r2": "max"},
    tasks=("sequence_classification", "image_classification"),
    takes_mixup=True,
)
OBJECTIVE = SquaredError
