"""The divergence of the student's probabilities from a teacher's, blended with the cross-entropy of the labels."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ortsweep.config.losses import USUAL_LOSS, LossRules
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.ir.output_layer import Declare
from ortsweep.ir.teacher import TARGETS
from ortsweep.objectives import objective_named
from ortsweep.objectives.cross_entropy import CrossEntropy
from ortsweep.objectives.objective import SCOPE, Objective, input_of

if TYPE_CHECKING:
    from torch import Tensor

TEMPERATURE, WEIGHT, GAINS = (f"{SCOPE}/{name}" for name in ("temperature", "weight", "gains"))
_IMPOSSIBLE = np.float32(-1e20)  # the logit of a class that the teacher lacks. Infinity would make NaN of its term


class Terms(NamedTuple):
    """The tensors of some rows."""

    gains: str  # each row's loss, negated, as [rows, 1]
    soft_logs: str  # the student's log-probabilities at the temperature
    targets: str  # the teacher's probabilities there
    logs: str  # the student's own


def terms_of(
    n: Nodes, logits: str, teachers: str, labels: str, declared: Declare = str, is_fused: bool = False
) -> Terms:
    """Adds the nodes of the loss. Unless it `is_fused`, only one node reads the logits, and their gradient is its."""
    soft = declared(n.Div(logits, TEMPERATURE))
    soft_logs = declared(n.LogSoftmax(soft, axis=1))
    taught = declared(n.LogSoftmax(declared(n.Div(teachers, TEMPERATURE)), axis=1))
    targets = declared(n.Exp(taught))
    agreement = n.ReduceSum(declared(n.Mul(targets, declared(n.Sub(soft_logs, taught)))), [1])
    logs = declared(n.LogSoftmax(logits if is_fused else n.Mul(soft, TEMPERATURE), axis=1))
    of_teacher = n.Mul(agreement, n.Mul(WEIGHT, n.Mul(TEMPERATURE, TEMPERATURE)))
    of_labels = n.Mul(n.GatherElements(logs, labels, axis=1), n.Sub(np.float32(1), WEIGHT))
    return Terms(n.Add(of_teacher, of_labels), soft_logs, targets, logs)


def aligned(n: Nodes, logits: str, own: int, classes: int, declared: Declare = str) -> str:
    """Gives the teacher's logits, of `own` classes, those of the student. Tables are often padded to other sizes."""
    if own > classes:
        return declared(n.Slice(logits, [0], [classes], [1]))
    return declared(n.Pad(logits, [0, 0, 0, classes - own], _IMPOSSIBLE)) if own < classes else logits


class Distillation(CrossEntropy):
    """A fusion matches its nodes, so a change to them needs one in `compiler/fusions/distillation.py`."""

    @property
    def plain(self) -> Objective:
        return objective_named(USUAL_LOSS)

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        assert labels and labels.choices
        n.rename(self.arg(n, "temperature"), TEMPERATURE)
        n.rename(self.arg(n, "weight"), WEIGHT)
        own = n.Reshape(LABELS, [-1, 1])
        counted = n.Not(n.Equal(own, IGNORED_LABEL))
        n.rename(terms_of(n, n.Reshape(output, [-1, labels.choices]), TARGETS, n.Where(counted, own, 0)).gains, GAINS)
        return n.Neg(n.Where(counted, GAINS, np.float32(0)))

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        from torch.nn import functional

        temperature, weight = (batch[input_of(name)][0] for name in ("temperature", "weight"))
        counted = batch[LABELS].ravel() != IGNORED_LABEL
        own, teachers = (x.reshape(len(counted), -1)[counted] / temperature for x in (output, batch[TARGETS]))
        shared = min(own.shape[1], teachers.shape[1])
        logs = own.log_softmax(1)[:, :shared], teachers[:, :shared].log_softmax(1)
        divergence = functional.kl_div(*logs, reduction="sum", log_target=True)
        return weight * temperature**2 * divergence + (1 - weight) * super().reference(output, batch, is_activated)


RULES = LossRules(
    figures={"accuracy": "max", "perplexity": "min", "macro_f1": "max"},
    on_request=("roc_auc", "top5_accuracy"),
    tasks=(
        "causal_lm",
        "masked_lm",
        "seq2seq_lm",
        "sequence_classification",
        "token_classification",
        "image_classification",
    ),
    args={"temperature": 1.0, "weight": 1.0},
    shares=("weight",),
    compiled_args=("teacher", "teacher_quantization"),
)
OBJECTIVE = Distillation
