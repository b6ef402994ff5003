"""A loss that the user wrote in PyTorch. Its traced graph trains, and only the guard calls the function itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import GraphProto, TensorProto

from ortsweep.config.losses import rules_of
from ortsweep.config.values import show
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError
from ortsweep.ir.edit import Nodes, declare
from ortsweep.ir.inputs import Input
from ortsweep.ir.loss_function import CLASSES, FLAGS, FUNCTION_SCOPE, LOSSES, NUMBERS, OUTPUTS, TARGETS, LossForm
from ortsweep.ir.program import LOSS_SUM, PLAIN_LOSS_SUM
from ortsweep.objectives.bce_with_logits import BinaryCrossEntropy
from ortsweep.objectives.cross_entropy import CrossEntropy
from ortsweep.objectives.metrics import Metrics, WithPerplexity
from ortsweep.objectives.mse import SquaredError
from ortsweep.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor

    from ortsweep.objectives.calling import Call


@dataclass(frozen=True)
class Function(Objective):
    """The subclasses take all but the loss itself from the built-in objective that has the same kind of labels."""

    form: LossForm = field(default_factory=LossForm)
    graph: bytes = b""  # the ONNX model from OUTPUTS and TARGETS to LOSSES. Only the compiler has it
    evaluates: bool = False

    @property
    def plain(self) -> "Function":
        return replace(self, evaluates=True)

    def labels(self, feature: str, shape: Sequence[int]) -> Input:
        return super().labels(feature, shape if self.form.own_labels is None else self.form.own_labels)

    def attach(self, graph: GraphProto, n: Nodes, output: str, labels: Input | None) -> None:
        """The function gets the model's own output, and not the logits that a built-in loss would take from that."""
        n.Identity(graph.output[0].name, output=OUTPUTS)
        n.ReduceSum(self.losses(n, output, labels), output=LOSS_SUM, keepdims=0)

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        assert labels
        given, shape = LABELS, self.form.label_shape
        if self.ignores_labels:
            shown = counted = self._counted(n)
            if self.form.sees_ignored:  # but not in a sample that has no others, where it would divide by zero
                shown = n.Reshape(_in_any_place(n, counted), [-1, *[1] * len(labels.shape)])
            given = n.Where(shown, LABELS, np.zeros((), labels.dtype))
        n.Identity(given if shape is None else n.Reshape(given, [-1, *shape]), output=TARGETS)
        n.made += onnx.load_from_string(self.graph).graph.node
        losses = n.Reshape(LOSSES, [-1, 1])
        return n.Where(self.terms(n), losses, np.float32(0)) if self.ignores_labels else losses

    def _counted(self, n: Nodes) -> str:
        return n.Not(n.Equal(LABELS, IGNORED_LABEL if self.has_classes else np.float32(IGNORED_LABEL)))

    def terms(self, n: Nodes) -> str:
        counted = self._counted(n)
        return n.Reshape(_in_any_place(n, counted) if self.form.is_per_sample else counted, [-1, 1])

    def count(self, batch: Batch) -> int:
        labels = batch[LABELS].reshape(len(batch[LABELS]), -1)
        counted = (labels != IGNORED_LABEL) | (not self.ignores_labels)
        if not (self.form.allows_ignored or counted.all()):
            raise UserError(
                f"{show('loss', self.name)} lets padding count: some labels are {IGNORED_LABEL}, and its result "
                "depends on the outputs in those places or on how many there are. Return one loss for each label, or "
                f"leave them out with `labels != {IGNORED_LABEL}`. Do not shift a language model's labels: they are."
            )
        return int(np.count_nonzero(counted.any(1) if self.form.is_per_sample else counted))

    @cached_property
    def _call(self) -> "Call":
        from ortsweep.objectives.calling import Call

        return Call(self.name, self.given_args)

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        outputs = output.movedim(-1, self.form.class_axis)
        return self._call.total(outputs, batch[LABELS], self.form)


def _in_any_place(n: Nodes, counted: str) -> str:
    """Returns for each sample whether one of its labels counts."""
    rows = n.Reshape(n.Cast(counted, to=TensorProto.FLOAT), [0, -1])
    return n.Greater(n.ReduceSum(rows, [1], keepdims=0), np.float32(0))


@dataclass(frozen=True)
class _OfClasses(Function, CrossEntropy):
    """Its perplexity needs the plain cross-entropy too, so the graph that evaluates has that as a further output."""

    def attach(self, graph: GraphProto, n: Nodes, output: str, labels: Input | None) -> None:
        super().attach(graph, n, output, labels)
        if self.evaluates:
            # Under these names, no pass takes it for the only reader of the logits.
            plain = Nodes(f"{FUNCTION_SCOPE}/plain")
            plain.ReduceSum(CrossEntropy.losses(self, plain, output, labels), output=PLAIN_LOSS_SUM, keepdims=0)
            n.made += plain.made
            graph.output.append(declare(PLAIN_LOSS_SUM, np.float32, []))

    def metrics(self, labels: Input | None, sample: Batch, description: Mapping[str, Any]) -> Metrics:
        return WithPerplexity(super().metrics(labels, sample, description))

    def figures_from_loss(self, loss: float) -> dict[str, float]:
        return {}


@dataclass(frozen=True)
class _OfFlags(Function, BinaryCrossEntropy):
    pass


@dataclass(frozen=True)
class _OfNumbers(Function, SquaredError):
    pass


def objective_of_function(name: str, form: LossForm | None = None, **fields: Any) -> Function:
    """Without a `form`, it knows only what holds for any function."""
    form = form or LossForm()
    kinds: dict[str, type[Function]] = {CLASSES: _OfClasses, FLAGS: _OfFlags, NUMBERS: _OfNumbers}
    return (kinds[form.like] if form.own_labels is None else Function)(name, rules_of(name), form=form, **fields)
