"""Runs a function on made-up outputs, to find its `LossForm` and to refuse one that breaks the contract."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ortsweep.capture.losses.kinds import shapes_of_amounts, slopes
from ortsweep.capture.watching import CHANCE, DATA, Watcher, caller
from ortsweep.compiler.frontend.loss_function import Example
from ortsweep.data.loader.feed import IGNORED_LABEL
from ortsweep.errors import UserError
from ortsweep.ir.loss_function import CLASSES, NUMBERS, LossForm
from ortsweep.objectives.calling import Call, Failure, as_given


class Probe:
    """A batch of real labels, none of them ignored, and of outputs that suit a logit as well as a probability.

    Texts are short, since a vocabulary's scores are large. Any classes are on the last axis of `scores`.
    """

    def __init__(self, example: Example, samples: int, length: int) -> None:
        self._example, random = example, np.random.default_rng(samples)
        labels, shape = example.labels[np.arange(samples) % len(example.labels)], example.outputs
        if example.form.like != NUMBERS:
            counted = np.unique(example.labels[example.labels != IGNORED_LABEL])
            if example.is_text:
                labels, shape = np.full((samples, length), IGNORED_LABEL), [length, *shape[1:]]
            labels = np.where(labels == IGNORED_LABEL, random.choice(counted, labels.shape), labels)
        self.labels = torch.tensor(labels)
        self.scores = torch.tensor(0.05 + 0.9 * random.random((samples, *shape), np.float32))

    def outputs(self, scores: Tensor | None = None) -> Tensor:
        """Returns these scores, or its own, arranged as the model returns them."""
        scores = self.scores if scores is None else scores
        rows = scores.flatten(0, 1) if self._example.is_merged else scores
        return rows.movedim(-1, self._example.form.class_axis).contiguous()

    def with_ignored(self) -> Tensor:
        """Returns the labels with some ignored. A sample that has several keeps the first, and loses the last."""
        samples, size = len(self.labels), self.labels[0].numel()
        ignored = torch.arange(samples * size).view(samples, size) % 4 == 1
        if size > 1:
            ignored[:, 0], ignored[:, -1] = False, True
        return self.labels.masked_fill(ignored.view_as(self.labels), IGNORED_LABEL)


def unusual_sizes(example: Example) -> list[int]:
    """Returns small sizes for batches and texts that no axis has, so that a shape shows what it is made of."""
    return [size for size in (3, 5, 7, 11, 13, 17, 19) if size not in (*example.outputs, *example.labels.shape[1:])]


def find_form(call: Call, example: Example) -> LossForm:
    """Raises UserError unless the function gives each sample or label a loss of its own."""
    probe = Probe(example, *unusual_sizes(example)[:2])
    form = replace(example.form, label_shape=_label_shape(call, example, probe))
    labels = probe.labels if form.label_shape is None else probe.labels.reshape(-1, *form.label_shape)
    outputs = probe.outputs().requires_grad_()
    result = _watched(call, outputs, labels)
    form = replace(form, is_per_sample=_is_per_sample(call, result, outputs, labels))
    if not _has_gradient(call, outputs.detach(), labels):
        raise UserError(
            f"{call.culprit} has no gradient for the outputs, so nothing would be learnt. "
            "Compute it without `argmax`, rounding, comparisons or `detach()` on the way from them."
        )
    _refuse_mixing(call, form, probe)
    return form if form.like == NUMBERS else _with_ignored_labels(call, form, probe, example.is_text)


def _has_gradient(call: Call, outputs: Tensor, labels: Tensor) -> bool:
    """A hinge may be flat on one side."""
    for each in (outputs, outputs - 4, outputs + 4):
        with suppress(Failure):
            if slopes(call(each := each.clone().requires_grad_(), labels), each).nan_to_num().any():
                return True
    return False


def is_close(one: Tensor | np.ndarray, other: Tensor | np.ndarray) -> bool:
    """Whether two results agree to rounding."""
    first, second = (torch.as_tensor(each).detach().ravel() for each in (one, other))
    return first.shape == second.shape and torch.allclose(first, second, 1e-4, 1e-6, equal_nan=True)


class _Checks(TorchFunctionMode):
    """Refuses, at the line that does it, what pairs each sample with every other, and what leaves float32."""

    def __init__(self, call: Call, samples: int) -> None:
        super().__init__()
        self._culprit, self._samples = call.culprit, samples

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, Tensor):
            return result
        if result.dtype == torch.float64 and result.requires_grad:
            raise UserError(
                f"{self._culprit} computes in float64 in {caller()[0]}. Keep to float32, with `.float()` on any "
                "tensor that comes from NumPy."
            )
        if result.shape.count(self._samples) > 1:
            shapes = {tuple(each.shape) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
            if {(self._samples,), (self._samples, 1)} <= shapes:
                raise Failure(
                    f"{self._culprit} broadcasts [batch] against [batch, 1] in {caller()[0]}, which pairs each sample "
                    "with every other. Give both the same shape, with `view(-1)`."
                )
        return result


def _label_shape(call: Call, example: Example, probe: Probe) -> Sequence[int] | None:
    """People write a regression for labels of [batch] as often as for [batch, 1], so it gets those that it runs on."""
    own, failures = list(probe.labels.shape[1:]), []
    for shape in [own] if example.form.like == CLASSES else shapes_of_amounts(own, example.outputs):
        try:
            with _Checks(call, len(probe.labels)):
                call(probe.outputs().requires_grad_(), probe.labels.reshape(-1, *shape))
        except Failure as failure:
            failures.append(failure)
        else:
            return None if shape == own else shape
    raise failures[0]


def _watched(call: Call, outputs: Tensor, labels: Tensor) -> Tensor:
    """Calls the function, and refuses what a trace would freeze."""
    generator = torch.get_rng_state()
    with Watcher({outputs: DATA, labels: DATA}) as watcher:
        result = call(outputs, labels)
    for read in watcher.reads:
        if not read.is_in_library and read.origins != {CHANCE}:
            raise UserError(
                f"{call.culprit} reads the data into Python in {read.place}, as `if`, `assert` and `item()` do. "
                "A graph would freeze that. Keep it a tensor, and choose with `torch.where`."
            )
    if not torch.equal(generator, torch.get_rng_state()) or not is_close(result, call(outputs, labels)):
        raise UserError(
            f"{call.culprit} draws random numbers, or keeps something from one call to the next. "
            "Compute it from the outputs, the labels and `loss_args` alone."
        )
    return result


def _is_per_sample(call: Call, result: Tensor, outputs: Tensor, labels: Tensor) -> bool:
    sizes, of_labels = ([size for size in each.shape if size != 1] for each in (result, labels))
    if not sizes:
        raise UserError(
            f"{call.culprit} returns one number for the whole batch. Return one for each sample or label, as "
            '`reduction="none"` does. ortsweep takes the mean, over the global batch.'
        )
    if sizes not in (of_labels, [math.prod(of_labels)], [len(labels)]):
        raise UserError(
            f"{call.culprit} returns the shape {list(result.shape)}. {as_given(outputs, labels)} Return one loss for "
            "each sample or for each label: sum over any other axis, and neither drop nor shift any label."
        )
    return result.numel() != labels.numel()


def _refuse_mixing(call: Call, form: LossForm, probe: Probe) -> None:
    """The same samples in two other batches must give the same sum."""

    def total(rows: list[int]) -> Tensor:
        return call.total(probe.outputs(probe.scores[rows]), probe.labels[rows], form)

    everyone = list(range(len(probe.labels)))
    if not is_close(total(everyone), total([0, 0]) / 2 + total(everyone[:0:-1])):
        raise UserError(
            f"{call.culprit} mixes samples: the loss of one depends on the others in its batch, or on their number. "
            "The layout would then change the result. Take no mean, sum or other statistic over the batch."
        )


def _with_ignored_labels(call: Call, form: LossForm, probe: Probe, is_text: bool) -> LossForm:
    """Where it changes nothing, the function is spared them. Then it need not know of them."""
    labels, seeing = probe.with_ignored(), replace(form, sees_ignored=True)
    with suppress(Failure):
        found = call.total(probe.outputs(), labels, seeing)
        if found.isfinite() and not is_close(found, call.total(probe.outputs(), labels, form)):
            form = seeing
    total = call.total(probe.outputs(), labels, form)
    ignored = (labels == IGNORED_LABEL).view(-1, 1)
    rows = probe.scores.view(len(ignored), -1)
    others = [(torch.where(ignored, 1 - rows, rows).view_as(probe.scores), labels)]
    others += [(probe.scores[:, :-1], labels[:, :-1])] if is_text else []
    alike = all(is_close(total, call.total(probe.outputs(scores), each, form)) for scores, each in others)
    return replace(form, allows_ignored=alike)
