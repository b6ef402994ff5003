"""The binary cross-entropy, for outputs that are each a yes or no."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import TensorProto

from ortsweep.config.losses import LossRules
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.shards.pb import Batch
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.objectives.metrics import Metrics, Tags, TwoClasses
from ortsweep.objectives.objective import Objective, Predicted, as_columns

if TYPE_CHECKING:
    from torch import Tensor

    from ortsweep.tasks.task import Columns


class BinaryCrossEntropy(Objective):
    """Each output is a logit, and its label a probability."""

    activation = "Sigmoid"
    most_named_classes = 2
    ignores_labels = True
    problem_type = "multi_label_classification"

    def labels(self, feature: str, shape: Sequence[int]) -> Input:
        return Input(LABELS, feature, "float32", list(shape), is_probability=True)

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        logit, target = as_columns(n, output)
        # max(x, 0) is written (x + |x|) / 2, which has the right gradient at a logit of exactly 0.
        size = n.Abs(logit)
        positive_part = n.Mul(n.Add(logit, size), np.float32(0.5))
        softplus = n.Add(positive_part, n.Log(n.Add(n.Exp(n.Neg(size)), np.float32(1))))
        counted = n.Cast(n.Not(n.Equal(target, np.float32(IGNORED_LABEL))), to=TensorProto.FLOAT)
        return n.Mul(n.Sub(softplus, n.Mul(logit, target)), counted)

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        from torch.nn import functional

        counted = (labels := batch[LABELS].ravel()) != IGNORED_LABEL
        function = functional.binary_cross_entropy if is_activated else functional.binary_cross_entropy_with_logits
        return function(output.ravel()[counted], labels[counted], reduction="sum")

    def mixed_labels(self, own: np.ndarray, partners: np.ndarray, share: float) -> Batch:
        is_unknown = (own == IGNORED_LABEL) | (partners == IGNORED_LABEL)
        return {LABELS: np.where(is_unknown, own, super().mixed_labels(own, partners, share)[LABELS])}

    def metrics(self, labels: Input | None, sample: Batch, description: Mapping[str, Any]) -> Metrics:
        return TwoClasses() if sample[LABELS].size == 1 else Tags(sample[LABELS].size)

    def columns(self, predicted: Predicted) -> "Columns":
        outputs = predicted.outputs.reshape(len(predicted.outputs), -1)
        probabilities = outputs if predicted.are_activated else np.exp(-np.logaddexp(0, -outputs))
        labels = predicted.label_names(probabilities.shape[1])
        names = dict(enumerate(predicted.description.get("classes", [])))
        columns: Columns = {
            label: [names.get(number, number) for number in (each > 0.5).astype(int).tolist()]
            for label, each in zip(labels, probabilities.T, strict=True)
        }
        if len(labels) == 1:
            labels, probabilities = [names.get(0, 0), names.get(1, 1)], np.hstack([1 - probabilities, probabilities])
        return columns | {f"probability_{label}": each for label, each in zip(labels, probabilities.T, strict=True)}


RULES = LossRules(
    figures={"accuracy": "max", "macro_f1": "max"},
    on_request=("roc_auc",),
    tasks=("sequence_classification", "image_classification"),
    takes_mixup=True,
)
OBJECTIVE = BinaryCrossEntropy
