"""Decides whether a function's labels are classes, yes-or-no labels or numbers, and how many outputs it needs.

Whole numbers may be classes or amounts. Then the function decides: it picks by a class, and computes with an amount.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ortsweep.data.labels import count_classes, values_of
from ortsweep.data.loader.feed import IGNORED_LABEL
from ortsweep.data.readers.text import INPUT_IDS
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.ir.loss_function import CLASSES, FLAGS, NUMBERS
from ortsweep.objectives.calling import Call, Failure

_SAMPLES = 5
_MOST_OUTPUTS_OF_A_LABEL = 100


class Labels:
    """The training labels, which are the tensor `feature` of the shards."""

    def __init__(self, shards: Shards, feature: str, description: Mapping[str, Any], drops_missing: bool) -> None:
        self._shards, self._feature, self._names = shards, feature, len(description.get("classes", []))
        self.shape = list(shards.features[feature].shape)
        self.size = math.prod(self.shape)
        found = set[float]()
        for chunk in values_of(shards, feature):
            found.update(np.unique(chunk).tolist())
            self._are_whole = all(value % 1 == 0 for value in found)
            if not self._are_whole:
                break
        self._are_flags = found <= {0, 1, IGNORED_LABEL, *[-1] * (drops_missing and 0 in found)}
        tokens = shards.features.get(INPUT_IDS)
        self.are_of_tokens = bool(self._are_whole and self.size > 1 and tokens and list(tokens.shape) == self.shape)

    def kind_for(self, call: Call, outputs: Sequence[int]) -> str:
        """Returns the built-in loss that has such labels, for outputs of this shape for each sample."""
        if math.prod(outputs) == self.size:
            return FLAGS if self._are_flags else NUMBERS
        is_known = self._names or self.are_of_tokens
        return CLASSES if self._are_whole and (is_known or not self._are_amounts(call, outputs)) else NUMBERS

    def kind_and_outputs(self, call: Call) -> tuple[str, int | None]:
        """The same for a model that is yet to be built, with its number of outputs unless those are classes."""
        if self._names > 2 or self.are_of_tokens or (self._are_whole and sum(size > 1 for size in self.shape) > 1):
            return CLASSES, None
        counts = range(self.size, self.size * (1 if self._names else _MOST_OUTPUTS_OF_A_LABEL) + 1, self.size)
        fitting = list[int]()
        for count in counts:
            fitting += [count] * self._are_amounts(call, [count])
            if len(fitting) > 2:
                break
        if not fitting and self._are_whole and self.size == 1 and self._may_be_classes(call):
            return CLASSES, None
        # One output broadcasts against a list of quantiles, but only one other number fits that.
        outputs = fitting[-1] if fitting[:-1] == [1] else min(fitting, default=self.size)
        return FLAGS if outputs == self.size and self._are_flags else NUMBERS, outputs

    def _may_be_classes(self, call: Call) -> bool:
        """One output may do even so: `labels == 1` has no gradient, and neither has an error within a margin."""
        try:
            classes = self._names or count_classes(self._shards, self._feature)
        except UserError:
            return False
        labels = torch.arange(_SAMPLES + (classes == _SAMPLES)) % classes
        if _tells_classes_apart(call, classes, labels):
            return True
        for shape in shapes_of_amounts(self.shape, [1]):
            with suppress(Failure):
                outputs = _made_up(len(labels), 1)
                if slopes(call(outputs, labels.float().view(-1, *shape)), outputs).any():
                    return False
        return True

    def _are_amounts(self, call: Call, outputs: Sequence[int]) -> bool:
        """Whether the loss has a gradient for the labels, and changes if all outputs grow, as no softmax does."""
        generator = torch.Generator().manual_seed(0)
        for shape in shapes_of_amounts(self.shape, outputs):
            given = [0.1 + 0.8 * torch.rand(_SAMPLES, *each, generator=generator) for each in (outputs, shape)]
            try:
                total = call(*(each.requires_grad_() for each in given)).sum()
            except Failure:
                continue
            found = torch.autograd.grad(total, given, materialize_grads=True) if total.requires_grad else None
            if found and found[1].any():
                return bool(found[0].flatten().view(_SAMPLES, -1).sum(1).norm() > 1e-4 * found[0].norm())
        return False


def _tells_classes_apart(call: Call, classes: int, labels: Tensor) -> bool:
    """Whether it reads the outputs of several classes, and each in a way of its own."""
    outputs = _made_up(len(labels), classes)
    try:
        losses, rolled = call(outputs, labels), call(outputs.roll(1, 1), labels)
    except Failure:
        return False
    return bool(slopes(losses, outputs).any(0).sum() > 1) and not torch.allclose(losses.sum(), rolled.sum())


def _made_up(*shape: int) -> Tensor:
    return (0.1 + 0.8 * torch.rand(shape, generator=torch.Generator().manual_seed(0))).requires_grad_()


def slopes(losses: Tensor, of: Tensor) -> Tensor:
    """Returns the gradient of their sum, which is 0 if they have none."""
    return torch.autograd.grad(losses.sum(), of, materialize_grads=True)[0] if losses.requires_grad else 0 * of


def shapes_of_amounts(labels: Sequence[int], outputs: Sequence[int]) -> list[list[int]]:
    """Returns the shapes in which a function may want a sample's labels, the likeliest first."""
    if math.prod(labels) == math.prod(outputs):
        shapes = [tuple(outputs), tuple(size for size in outputs if size > 1)]
    else:
        shapes = [own := tuple(size for size in labels if size > 1), (*own, 1)]
    return list(map(list, dict.fromkeys(shapes)))
