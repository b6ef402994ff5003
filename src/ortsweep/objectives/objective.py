"""What the jobs ask of a loss, with the answers that suit one over a number for each output.

The jobs that compile, evaluate and predict do without torch. So an objective imports it only within `reference`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from onnx import GraphProto

from ortsweep.config.losses import LossRules
from ortsweep.data.loader.augmentation.mixup import blend
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.shards.pb import Batch
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.ir.program import LOSS_SUM
from ortsweep.objectives.metrics import Metrics

if TYPE_CHECKING:
    from torch import Tensor

    from ortsweep.data.convert import Conversion
    from ortsweep.data.readers.source import Source
    from ortsweep.tasks.task import Columns, Prediction, Predictions

SCOPE = "ortsweep/loss"  # of the names of the loss's nodes
INITIAL_OUTPUT = "ortsweep/initial_output"


@dataclass(frozen=True)
class Predicted:
    """A model's outputs for some new samples, and what `ortsweep predict` knows of their meaning."""

    outputs: np.ndarray  # [samples, places, values]
    are_activated: bool  # the model itself ends in the objective's `activation`
    description: Mapping[str, Any]  # the training data's dataset.json
    in_units_of_labels: Callable[[np.ndarray], np.ndarray]  # undoes `data.standardize_labels`, on [samples, values]
    class_name: Callable[[int], Any]
    continues_text: bool

    def label_names(self, count: int) -> list[str]:
        """Returns a name for each of that many columns."""
        if len(names := self.description.get("label", ["label"])) == count:
            return list(names)
        return [f"{names[0]}_{number}" for number in range(count)]


@dataclass(frozen=True)
class Objective:
    """A loss's labels, graph, divisor, reference, metrics and predictions.

    A subclass writes `losses` and `reference`, and overrides whatever else differs. Both return sums and not means,
    because the `divisor` is that of the whole global batch.
    """

    name: str
    rules: LossRules
    # These three shape only the loss that trains.
    label_smoothing: float = 0.0
    class_weights: Sequence[float] = ()
    mixup: bool = False
    given_args: Mapping[str, Any] = field(default_factory=dict)  # the key `loss_args`
    given_together: int = 1  # by the data's reader

    activation: ClassVar[str | None] = None  # the ONNX operator that it stands for, which a model may end in
    has_classes: ClassVar[bool] = False  # a label is a class's number, and the output has an axis with a score for each
    most_named_classes: ClassVar[float] = 0  # that the labels may stand for
    ignores_labels: ClassVar[bool] = False  # it leaves out those that are IGNORED_LABEL
    skips_padding: ClassVar[bool] = False  # without classes, it still reads nothing after a text's mask and labels end
    output_is_loss: ClassVar[bool] = False  # the model reads any labels itself, and returns its mean loss
    # Its graph makes OUTPUT, a number for each sample, and reads as INITIAL_OUTPUT what the initial weights make of it.
    compares_with_initial: ClassVar[bool] = False
    problem_type: ClassVar[str] = "regression"  # by which transformers' pipeline makes scores of a classifier's logits
    # The tensors of the shards that it reads besides the labels, and the shape that each has for a sample.
    stored_scores: ClassVar[Mapping[str, Sequence[int]]] = {}

    @property
    def together(self) -> int:
        """So many consecutive samples are a group, which stays in order in one micro-batch."""
        return max(self.rules.together, self.given_together)

    @property
    def args(self) -> dict[str, Any]:
        """The key `loss_args`, with the defaults."""
        return {**self.rules.args, **self.given_args}

    @property
    def plain(self) -> "Objective":
        """The objective that evaluates."""
        return replace(self, label_smoothing=0.0, class_weights=(), mixup=False)

    @property
    def bound_inputs(self) -> dict[str, float]:
        """The values of the inputs that carry its arguments, for a `Feed`."""
        return {input_of(name): self.args[name] for name in self.rules.args}

    def read(self, conversion: "Conversion") -> "Source":
        """Reads the data files, if its rules say `reads_data`."""
        raise NotImplementedError

    def arg(self, n: Nodes, name: str) -> str:
        """Returns the scalar tensor with one of its rules' `args`. `reference` finds it in `batch[input_of(name)]`."""
        return n.Gather(input_of(name), 0)

    def labels(self, feature: str, shape: Sequence[int]) -> Input:
        """Returns the labels for an output of this shape for each sample. A UserError says what it needs instead."""
        return Input(LABELS, feature, "float32", list(shape))

    def further_inputs(self, shape: Sequence[int]) -> list[Input]:
        """Returns the inputs that its graph reads besides the labels, for an output of this shape for each sample."""
        stored = [Input(name, name, "float32", list(each)) for name, each in self.stored_scores.items()]
        # The guard gets no default, which might hide a term.
        return [
            *stored,
            *(Input(input_of(x), "", "float32", [], stand_in=0.75 * y) for x, y in self.rules.args.items()),
        ]

    def attach(self, graph: GraphProto, n: Nodes, output: str, labels: Input | None) -> None:
        """Makes the nodes that lead from the model's `output` to LOSS_SUM."""
        n.ReduceSum(self.losses(n, output, labels), output=LOSS_SUM, keepdims=0)

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        """Returns a tensor whose sum is the loss. The labels are the input LABELS, and their sizes may be None."""
        raise NotImplementedError

    def member(self, n: Nodes, tensor: str, place: int) -> str:
        """Returns, for each sample, the row of `tensor` that belongs to the sample at that `place` of its group.

        So a group's term stands once for each of its samples, and the first axis remains the batch.
        """
        samples, together = n.Gather(n.Shape(tensor), 0), self.together
        rows = n.Add(n.Mul(n.Div(n.Range(0, samples, 1), together), together), place)
        return n.Gather(tensor, n.Min(rows, n.Sub(samples, 1)))  # the compiler tries sizes that are no whole groups

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        """Returns the same sum in PyTorch, for the guard. Any classes are on the output's last axis."""
        raise NotImplementedError

    def count(self, batch: Batch) -> int:
        """Returns how many terms the sum has: the labels that count or, without labels, the samples."""
        if not self.rules.has_labels:
            return len(next(iter(batch.values())))
        return int(np.count_nonzero(batch[LABELS] != IGNORED_LABEL)) if self.ignores_labels else batch[LABELS].size

    def terms(self, n: Nodes) -> str:
        """Returns a tensor whose sum is the `count` of a text model's micro-batch."""
        return n.Shape(LABELS, end=1) if self.together > 1 else n.Not(n.Equal(LABELS, IGNORED_LABEL))

    def divisor(self, batch: Batch) -> float:
        """Returns what training divides a global batch's sum by."""
        return self.count(batch)

    def mixed_labels(self, own: np.ndarray, partners: np.ndarray, share: float) -> Batch:
        """Returns the inputs that give the partners' labels that share of the loss, under mixup."""
        return {LABELS: blend(own.copy(), partners, share)}

    def metrics(self, labels: Input | None, sample: Batch, description: Mapping[str, Any]) -> Metrics:
        """Returns what measures the `figures` of its rules. `sample` is the first of the held-out data."""
        return Metrics()

    def figures_from_loss(self, loss: float) -> dict[str, float]:
        """Returns those of the `figures` that follow from the mean loss."""
        return {}

    def predict(self, prediction: "Prediction") -> "Predictions | None":
        """Returns the rows of `ortsweep predict`, if it reads the new data itself."""
        return None

    def columns(self, predicted: Predicted) -> "Columns":
        """Returns the columns that `ortsweep predict` writes."""
        values = predicted.in_units_of_labels(predicted.outputs.reshape(len(predicted.outputs), -1))
        return dict(zip(predicted.label_names(values.shape[1]), values.T, strict=True))


def input_of(argument: str) -> str:
    """Returns the name of the input that holds an argument of the loss, once for each sample."""
    return f"ortsweep/loss_args/{argument}"


def as_columns(n: Nodes, output: str) -> tuple[str, str]:
    """Returns the output and the labels as [values, 1], so that [batch] never broadcasts against [batch, 1]."""
    labels = n.Reshape(LABELS, [-1, 1])
    return n.Reshape(output, [-1, 1]), labels
