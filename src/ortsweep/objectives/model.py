"""The loss that a model computes itself, as the mean over its batch. It counts once for each sample."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from onnx import GraphProto, TensorProto

from ortsweep.config.losses import LossRules
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.ir.program import LOSS_SUM
from ortsweep.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor


class OwnLoss(Objective):
    """The output is the loss."""

    output_is_loss = True

    def attach(self, graph: GraphProto, n: Nodes, output: str, labels: Input | None) -> None:
        samples = n.Cast(n.Gather(n.Shape(graph.input[0].name), 0), to=TensorProto.FLOAT)
        n.Mul(n.Reshape(output, np.array([], np.int64)), samples, output=LOSS_SUM)

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        return output.reshape(()) * len(next(iter(batch.values())))


RULES = LossRules(has_labels=False)
OBJECTIVE = OwnLoss
