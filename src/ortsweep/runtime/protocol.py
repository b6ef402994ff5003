"""What training and evaluation need of an executor."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:  # evaluation on a CPU does without torch
    from torch import Tensor

# One micro-batch's inputs, and what its segments hand on.
Values = dict[str, "np.ndarray | Tensor"]


class Executor(Protocol):
    """Runs the segments of a graph. Inputs and outputs that are named in its buffers are those tensors' memory."""

    def run(self, number: int, values: Values) -> None:
        """Takes the segment's other inputs from `values`, drops those that no later one reads, and adds its outputs."""

    def release_memory(self) -> None:
        """Between updates, gives up memory that only it could otherwise use."""


class Inference(Protocol):
    """Runs a graph without gradients, on batches of any size."""

    def resident(self, weights: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        """The weights on the device, for many runs."""

    def run(self, inputs: Mapping[str, Any], scores: str | None) -> dict[str, np.ndarray]:
        """All outputs. Of the one that `scores` names, only the place of the highest along its last axis."""


def last_readers(inputs: Sequence[Iterable[str]], results: Collection[str]) -> dict[str, int]:
    """From each segment's inputs, the segment after which each may be dropped. For `results` there is none."""
    last = {name: number for number, names in enumerate(inputs) for name in names}
    return last | dict.fromkeys(results, len(inputs))


def tensor_in(values: Values, name: str) -> "Tensor":
    """Returns a value that a segment has computed, which is always a torch tensor."""
    value = values[name]
    assert not isinstance(value, np.ndarray), "segments make tensors"
    return value
