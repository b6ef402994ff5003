"""Losses that compare the samples of a whole global batch, and yet need the memory of only one micro-batch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from ortsweep.data.loader.feed import LABELS
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor

OUTPUT = "ortsweep/gathered_output"  # what the first pass returns
OUTPUT_GRADIENT = "ortsweep/output_gradient"  # what the second is given


class TwoPasses(Objective):
    """A subclass writes only `of_all`.

    The first pass runs every micro-batch forward. `of_all` is then differentiated by the outputs of all replicas. The
    second pass runs each micro-batch again, with the same dropout, and carries its part of that gradient back to the
    weights. So the graph's own "loss" is the output times the gradient, and that is what the guard judges.
    """

    held_out_at_once: ClassVar[int] = 1024  # groups that `of_all` gets in evaluation, whatever the trial's batch sizes

    def of_all(self, outputs: "Tensor", batch: Mapping[str, "Tensor"]) -> "Tensor":
        """Returns the summed loss of a global batch, in PyTorch. `batch` has its labels and its stored scores."""
        raise NotImplementedError

    def further_inputs(self, shape: Sequence[int]) -> list[Input]:
        return [*super().further_inputs(shape), Input(OUTPUT_GRADIENT, "", "float32", list(shape))]

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        return n.Mul(n.Reshape(n.Identity(output, output=OUTPUT), [-1, 1]), n.Reshape(OUTPUT_GRADIENT, [-1, 1]))

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        return output.ravel() @ batch[OUTPUT_GRADIENT].ravel()

    def inputs_of_all(self, inputs: Sequence[Input]) -> list[Input]:
        """Returns those of a program's inputs that `of_all` gets."""
        return [each for each in inputs if each.name in (LABELS, *self.stored_scores)]


def output_shape(inputs: Sequence[Input]) -> list[int]:
    """Returns the shape of one sample's output, from the inputs of a program that runs in two passes."""
    return next([size or 1 for size in each.shape] for each in inputs if each.name == OUTPUT_GRADIENT)
