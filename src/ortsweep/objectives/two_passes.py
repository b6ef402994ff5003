"""Losses that compare the samples of a whole global batch, and yet need the memory of only one micro-batch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ortsweep.data.loader.feed import LABELS, Feed, cut_micro_batches
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.edit import Nodes
from ortsweep.ir.inputs import Input
from ortsweep.ir.program import LOSS_SUM
from ortsweep.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor

OUTPUT = "ortsweep/gathered_output"  # what the first pass returns
OUTPUT_GRADIENT = "ortsweep/output_gradient"  # what the second is given


class TwoPasses(Objective):
    """A subclass writes only `of_all`.

    The first pass runs every micro-batch forward. `of_all` is then differentiated by the outputs of all replicas. The
    second pass carries each micro-batch's part of that gradient back to the weights. One has kept its activations, and
    the others run again, with the same dropout. So the graph's own "loss" is the output times the gradient, and that is
    what the guard judges.
    """

    held_out_at_once: ClassVar[int] = 1024  # groups that `of_all` gets in evaluation, whatever the trial's batch sizes
    optional_flags: ClassVar[Sequence[str]] = ()  # further tensors for `of_all`, which the shards need not have

    def of_all(self, outputs: "Tensor", batch: Mapping[str, "Tensor"]) -> "Tensor":
        """Returns the summed loss of a global batch, in PyTorch. `batch` has its labels and its stored scores."""
        raise NotImplementedError

    def further_inputs(self, shape: Sequence[int]) -> list[Input]:
        return [*super().further_inputs(shape), Input(OUTPUT_GRADIENT, "", "float32", list(shape))]

    def losses(self, n: Nodes, output: str, labels: Input | None) -> str:
        return n.Mul(n.Reshape(n.Identity(output, output=OUTPUT), [-1, 1]), n.Reshape(OUTPUT_GRADIENT, [-1, 1]))

    def reference(self, output: "Tensor", batch: Mapping[str, "Tensor"], is_activated: bool) -> "Tensor":
        return output.ravel() @ batch[OUTPUT_GRADIENT].ravel()

    def feed_of_all(self, shards: Shards, inputs: Sequence[Input]) -> Feed:
        """Returns what reads the batches of `of_all`, given a program's inputs."""
        flags = [Input(name, name, "bool", []) for name in self.optional_flags if name in shards.features]
        return Feed(shards, [*flags, *(each for each in inputs if each.name in (LABELS, *self.stored_scores))])

    def of_held_out(self, outputs: np.ndarray, shards: Shards, inputs: Sequence[Input]) -> dict[str, float]:
        """Returns the summed loss as LOSS_SUM, and any figures that need all outputs at once."""
        import torch

        feed, total = self.feed_of_all(shards, inputs), 0.0
        for rows, _ in cut_micro_batches(len(outputs), self.held_out_at_once * self.together, None):
            batch = {name: torch.tensor(each) for name, each in feed.batch(rows).items()}
            total += self.of_all(torch.tensor(outputs[rows]), batch).item()
        return {LOSS_SUM: total}


def output_shape(inputs: Sequence[Input]) -> list[int]:
    """Returns the shape of one sample's output, from the inputs of a program that runs in two passes."""
    return next([size or 1 for size in each.shape] for each in inputs if each.name == OUTPUT_GRADIENT)
