"""PyTorch's cross-entropy, with its label smoothing and its weights for the classes, and with mixup."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import GraphProto, NodeProto

from ortsweep.config.losses import LossRules
from ortsweep.data.loader.augmentation.mixup import PARTNER_LABELS, PARTNER_SHARE, partner_inputs
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError
from ortsweep.ir.edit import Nodes, declare
from ortsweep.ir.facts import Facts
from ortsweep.ir.inputs import Input
from ortsweep.ir.links import Links
from ortsweep.ir.rewrite import Op
from ortsweep.objectives.metrics import Classes, ClassesAndScore, Metrics, perplexity
from ortsweep.objectives.objective import SCOPE, Objective, Predicted
from ortsweep.tasks import task_that_made

if TYPE_CHECKING:
    from torch import Tensor

    from ortsweep.tasks.task import Columns

_MOST_PROBABILITIES = 100  # columns. With more classes, only the chosen one's is written


class CrossEntropy(Objective):
    """Fusions match its nodes, so a change to them needs one in `compiler/fusions/cross_entropy/pattern.py`."""

    activation = "Softmax"
    has_classes = ignores_labels = True
    most_named_classes = math.inf
    problem_type = "single_label_classification"

    def labels(self, feature: str, shape: Sequence[int]) -> Input:
        if not shape or shape[-1] < 2:
            raise UserError("It needs a score for each class; for one logit use `loss: bce_with_logits`.")
        return Input(LABELS, feature, "int64", list(shape[:-1]), choices=shape[-1])

    def attach(self, graph: GraphProto, n: Nodes, output: str, labels: Input | None) -> None:
        if self.mixup and labels:
            shape = [None, *labels.shape]
            graph.input.extend([declare(PARTNER_LABELS, np.int64, shape), declare(PARTNER_SHARE, np.float32, shape)])
        super().attach(graph, n, output, labels)

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        assert labels and labels.choices
        own, classes = n.Reshape(LABELS, [-1, 1]), labels.choices
        logs = n.LogSoftmax(n.Reshape(output, [-1, classes]), axis=-1)
        if not self.mixup:
            return self._of_rows(n, logs, own, classes)
        partners, share = (n.Reshape(name, [-1, 1]) for name in (PARTNER_LABELS, PARTNER_SHARE))
        of_own = n.Mul(self._of_rows(n, logs, own, classes), n.Sub(np.float32(1), share))
        return n.Add(of_own, n.Mul(self._of_rows(n, logs, partners, classes), share))

    def _of_rows(self, n: Nodes, logs: str, labels: str, classes: int) -> str:
        """Returns each row's loss, from its log-probabilities and its label. Labels and losses are [rows, 1]."""
        counted = n.Not(n.Equal(labels, IGNORED_LABEL))
        labels = n.Where(counted, labels, 0)
        gain = n.GatherElements(logs, labels, axis=1)
        weights = np.array(self.class_weights, np.float32)
        # Only alone do the two leave a loss that can be fused, or split over the vocabulary.
        if self.label_smoothing and not weights.size:
            gain = self._smoothed(n, gain, logs, classes)
        elif self.label_smoothing:
            gain = self._smoothed(n, n.Mul(gain, n.Gather(weights, labels)), n.Mul(logs, weights), classes)
        elif weights.size:
            gain = n.Mul(gain, n.Gather(weights, labels))
        return n.Where(counted, n.Neg(gain), np.float32(0))

    def _smoothed(self, n: Nodes, chosen: str, logs: str, classes: int) -> str:
        """The label's share is factored out. The sum then has the gradient of `chosen`, and can be fused as that is."""
        floor = np.float32(self.label_smoothing / classes / (1 - self.label_smoothing))
        return n.Mul(n.Add(chosen, n.Mul(n.ReduceSum(logs, [1]), floor)), np.float32(1 - self.label_smoothing))

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        import torch

        scores = output.reshape(batch[LABELS].numel(), -1)
        return torch.nn.functional.cross_entropy(
            scores.clamp_min(torch.finfo(torch.float32).tiny).log() if is_activated else scores,
            batch[LABELS].ravel(),
            torch.tensor(self.class_weights) if self.class_weights else None,
            ignore_index=IGNORED_LABEL,
            reduction="sum",
            label_smoothing=self.label_smoothing,
        )

    def divisor(self, batch: Batch) -> float:
        if not self.class_weights:
            return self.count(batch)
        return float(self._weights[batch[LABELS][batch[LABELS] != IGNORED_LABEL]].sum())

    @cached_property
    def _weights(self) -> np.ndarray:
        return np.array(self.class_weights)

    def mixed_labels(self, own: np.ndarray, partners: np.ndarray, share: float) -> Batch:
        return {LABELS: own} | partner_inputs(partners, share)

    def metrics(self, labels: Input | None, sample: Batch, description: Mapping[str, Any]) -> Metrics:
        assert labels and labels.choices
        score = task.score(description) if (task := task_that_made(description)) else None
        return ClassesAndScore(labels.choices, score) if score else Classes(labels.choices)

    def figures_from_loss(self, loss: float) -> dict[str, float]:
        return {"perplexity": perplexity(loss)}

    def columns(self, predicted: Predicted) -> "Columns":
        probabilities, name_of = predicted.outputs, predicted.class_name
        if not predicted.are_activated:
            probabilities = np.exp(probabilities - np.logaddexp.reduce(probabilities, axis=-1, keepdims=True))
        _, places, classes = probabilities.shape
        columns: Columns = {}
        for place, label in enumerate(["next"] if predicted.continues_text else predicted.label_names(places)):
            each = probabilities[:, place]
            columns[label] = [name_of(number) for number in each.argmax(1).tolist()]
            if places == 1 and classes <= _MOST_PROBABILITIES and not predicted.continues_text:
                columns |= {f"probability_{name_of(number)}": each[:, number] for number in range(classes)}
            else:
                columns[f"probability_{label}"] = each.max(1)
        return columns


def find_smoothing(links: Links, facts: Facts, choice: NodeProto) -> tuple[str, float]:
    """Takes the node that picks each label's log-probability, and returns what a fused loss replaces, and the floor.

    A fused loss gives that log-probability plus `floor` times the sum of all classes'. Without smoothing, that is 0.
    """
    chosen = choice.output[0]
    for total in links.consumers(choice.input[0], "ReduceSum") if chosen.startswith(f"{SCOPE}/") else ():
        for scaled in links.consumers(total.output[0], "Mul"):
            for both in links.consumers(scaled.output[0], "Add"):
                if both.input[0] == chosen:
                    return both.output[0], Op(scaled, facts).required_constant(1).item()
    return chosen, 0.0


RULES = LossRules(
    figures={"accuracy": "max", "perplexity": "min", "macro_f1": "max"},
    on_request=("roc_auc", "top5_accuracy"),
    tasks=None,
    own_keys=("class_axis", "label_smoothing", "class_weights"),
    takes_mixup=True,
)
OBJECTIVE = CrossEntropy
