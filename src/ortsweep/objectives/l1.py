"""The absolute error. It has the metrics of the squared one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ortsweep.config.losses import LossRules
from ortsweep.data.loader.feed import LABELS
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.objectives.mse import SquaredError
from ortsweep.objectives.objective import as_columns

if TYPE_CHECKING:
    from torch import Tensor


class AbsoluteError(SquaredError):
    """Each output has a label, which is a number."""

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        return n.Abs(n.Sub(*as_columns(n, output)))

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        from torch.nn import functional

        return functional.l1_loss(output.ravel(), batch[LABELS].ravel(), reduction="sum")


RULES = LossRules(
    figures={"rmse": "min", "mae": "min", "r2": "max"},
    tasks=("sequence_classification", "image_classification"),
    takes_mixup=True,
)
OBJECTIVE = AbsoluteError
