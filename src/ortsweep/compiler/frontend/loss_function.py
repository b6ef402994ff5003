"""Fits a loss that the user wrote to the model and the labels. What runs and traces it is handed in."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx

from ortsweep.compiler.fingerprints import fingerprint
from ortsweep.ir.loss_function import LossForm


@dataclass(frozen=True)
class Example:
    """What the function will be given."""

    form: LossForm  # as far as the model and the data tell it
    outputs: Sequence[int]  # their shape for a sample, with any classes last
    is_merged: bool  # the model returns the first of those axes and the batch as one
    labels: np.ndarray  # of some training samples that differ
    is_text: bool  # each token has a class, and the first of those axes may have any length


class LossCapture(Protocol):
    """The user's function. The compiler itself runs no PyTorch code."""

    def kind_for(self, feature: str, outputs: Sequence[int]) -> str:
        """Returns the built-in loss whose labels are like those in this tensor of the shards, for such outputs."""

    def trace(self, example: Example) -> tuple[LossForm, onnx.ModelProto]:
        """Returns the complete form, and the graph."""


def hash_of_loss(form: LossForm, graph: bytes) -> str:
    """Returns the hash by which checkpoints know their loss. It is of what is computed, and not of the source."""
    computed = fingerprint(onnx.load_from_string(graph).graph, with_stops=True)
    return hashlib.sha256(repr([form.is_per_sample, form.sees_ignored, form.like, computed]).encode()).hexdigest()
