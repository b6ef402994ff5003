"""Cross-entropy and its gradient in one pass, alone or together with the dense layer before it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ortsweep.memory.footprint import LOGITS_AT_ONCE, TIMES_WITH_A_TEACHER
from ortsweep.runtime.torch.operators.indexing import from_the_start
from ortsweep.runtime.torch.operators.linear import wide_product
from ortsweep.runtime.torch.operators.registry import (
    NARROW,
    KernelOptions,
    is_traced,
    joined,
    light,
    operator,
    widened,
)

_ALIGNED_CLASSES = 64  # cuBLAS is seven times slower on rows that are not aligned, such as GPT-2's 50,257


def _errors(logits: Tensor, labels: Tensor, dtype: torch.dtype, floor: float, classes: int) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of its label, and the probabilities less their targets, in `dtype`."""
    logs = widened(logits).log_softmax(1)
    chosen = logs.gather(1, labels)
    if floor:
        smoothed = chosen + floor * logs.narrow(1, 0, classes).sum(1, True)
        errors = logs.exp_().mul_(1 + floor * classes).sub_(floor)
        return smoothed, errors.scatter_(1, labels, errors.gather(1, labels) - 1).to(dtype)
    probabilities = torch.exp(logs, out=logs if dtype == logs.dtype else torch.empty_like(logs, dtype=dtype))
    return chosen, probabilities.scatter_(1, labels, chosen.expm1().to(dtype))


@light("CrossEntropy")
def cross_entropy(
    logits: Tensor, labels: Tensor, incoming: Tensor, *, floor: float = 0.0, classes: int = 0
) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of its label, in float32, and the logits' gradient, in their own type.

    `labels` is [rows, 1], and so is `incoming`, the gradient of those log-probabilities. Label smoothing adds
    `floor` times the sum over all classes to each. If `classes` is given, the logits after so many are padding.
    """
    classes = classes or logits.shape[1]
    labels = from_the_start(labels, logits.shape[1])
    if is_traced():  # Inductor makes one kernel of this, and no float32 copy
        numbers = torch.arange(logits.shape[1], device=logits.device)
        wide = torch.where(numbers < classes, widened(logits), -torch.inf)
        highest = wide.amax(1, True)
        total = (wide - highest).exp().sum(1, True).log()
        logs, targets = wide - highest - total, (numbers == labels).to(wide.dtype)
        chosen = widened(logits).gather(1, labels) - highest - total
        if floor:
            chosen = chosen + floor * torch.where(numbers < classes, logs, 0).sum(1, True)
        return chosen, ((targets + floor - (1 + floor * classes) * logs.exp()) * incoming).to(logits.dtype)
    if classes < logits.shape[1]:
        logits = logits.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= classes, -torch.inf)
    chosen, errors = _errors(logits, labels, incoming.dtype, floor, classes)
    return chosen, errors.mul_(-incoming).to(logits.dtype)


@operator("DenseCrossEntropy")
def dense_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    incoming: Tensor,
    *teacher: Tensor | None,
    transB: int,
    scale: float = 1.0,
    cap: float = 0.0,
    floor: float = 0.0,
    teacher_transB: int = 0,
    teacher_shaping: Sequence[float] = (1.0, 0.0),
    wanted: Sequence[bool],
    options: KernelOptions,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The log-probabilities, and the gradients of `x`, the weight and the bias. It takes the rows in chunks.

    Of the layer's result `z`, the logits are `scale * z`, or `cap * tanh(scale * z)` unless the cap is 0.
    For distillation, `teacher` has the three operands of its output layer, the temperature and the loss's weight.
    """
    table = weight if transB else weight.t()
    classes = len(table)
    labels = from_the_start(labels, classes)
    padding = -classes % _ALIGNED_CLASSES * (x.is_cuda and x.dtype in NARROW and classes > _ALIGNED_CLASSES)
    table, bias = _padded(table, bias, classes + padding)
    taught = _Teacher(classes, len(table), teacher_transB, teacher_shaping, *teacher) if teacher else None

    parts = -(-len(x) * len(table) * (TIMES_WITH_A_TEACHER if taught else 1) // LOGITS_AT_ONCE[x.device.type])
    size = -(-len(x) // parts)
    chosen, of_input = list[Tensor](), list[Tensor]()
    of_table: Tensor | None = None
    of_bias: Tensor | None = None
    for rows, own_labels, own_incoming in zip(x.split(size), labels.split(size), incoming.split(size), strict=True):
        if taught or options.fuses or scale != 1 or cap or x.dtype == torch.float16:
            finish, factors = _as_a_region(options) if options.fuses else _of_results, None
            settings: dict[str, Any] = {"classes": classes, "floor": floor, "scale": scale, "cap": cap}
            settings |= {"teacher": taught.settings} if taught else {}
            given = own_labels, own_incoming, *(taught.of_rows(len(chosen) * size, len(rows)) if taught else ())
            logs, gradient = finish(functional.linear(rows, table, bias), *given, **settings)
            del given
        else:
            logs, gradient = _of_plain_chunk(rows, table, bias, classes, own_labels, floor)
            factors = -own_incoming
        chosen.append(logs)
        if wanted[1]:
            of_input.append(_scaled(gradient @ table, factors))
        if wanted[2]:
            of_table = wide_product(gradient.t(), _scaled(rows, factors), of_table, of_table)
        if wanted[3]:
            of_bias = wide_product(_scaled(rows.new_ones(len(rows), 1), factors).t(), gradient, of_bias)
        del gradient
    if of_table is not None:
        of_table = of_table.narrow(0, 0, classes) if transB else of_table.narrow(0, 0, classes).t()
    of_bias = None if of_bias is None else of_bias.view(-1).narrow(0, 0, classes)
    return joined(chosen), joined(of_input) if of_input else None, of_table, of_bias


def _padded(table: Tensor, bias: Tensor | None, rows: int) -> tuple[Tensor, Tensor | None]:
    if not (padding := rows - len(table)):
        return table, bias
    bias = None if bias is None else torch.constant_pad_nd(bias, [0, padding], -torch.inf)
    return torch.constant_pad_nd(table, [0, 0, 0, padding]), bias


class _Teacher:
    """Its output layer, cut to the student's `classes` and padded to as many `rows` as the student's."""

    def __init__(self, classes: int, rows: int, transB: int, shaping: Sequence[float], *inputs: Any) -> None:
        self._x, weight, bias, *self._arguments = inputs
        table = weight if transB else weight.t()
        known = min(len(table), classes)
        self._layer = _padded(table.narrow(0, 0, known), None if bias is None else bias.narrow(0, 0, known), rows)
        self.settings = known, *shaping

    def of_rows(self, first: int, count: int) -> list[Tensor]:
        """Returns the layer's results, the temperature and the weight, each as a matrix."""
        results = functional.linear(self._x.narrow(0, first, count), *self._layer)
        return [results, *(each.expand(count, 1).clone() for each in self._arguments)]


def _of_plain_chunk(
    rows: Tensor, table: Tensor, bias: Tensor | None, classes: int, labels: Tensor, floor: float
) -> tuple[Tensor, Tensor]:
    """The log-probabilities, and the logits' gradient without each row's factor.

    Putting the factors on the smaller tensors spares a pass over the logits. In float16 they could overflow there.
    """
    logits = wide_product(rows, table.t()) if bias is None else functional.linear(rows, table, bias)
    if bias is None and classes < len(table):
        logits.narrow(1, classes, len(table) - classes).fill_(-torch.inf)
    return _errors(logits, labels, rows.dtype, floor, classes)


def _of_results(
    results: Tensor,
    labels: Tensor,
    incoming: Tensor,
    *taught: Tensor,
    classes: int,
    floor: float,
    scale: float,
    cap: float,
    teacher: Sequence[Any] = (),
) -> tuple[Tensor, Tensor]:
    """The log-probabilities, and the gradient of the layer's own results. `_Teacher` gives `taught` and `teacher`."""
    if scale == 1 and not cap and not taught:
        return cross_entropy(results, labels, incoming, floor=floor, classes=classes)
    (logits, bounded), incoming = _shaped(results, scale, cap), incoming * (scale * (cap or 1))
    if taught:
        (teachers, temperature, weight), (known, *shaping) = taught, teacher
        targets = _softened(_shaped(teachers, *shaping)[0], known, temperature)
        own = _softened(logits, classes, temperature)
        agreement, gradient = _agreement(own, targets, weight * temperature * incoming)
        del own, targets
        logs, of_labels = cross_entropy(logits, labels, (1 - weight) * incoming, classes=classes)
        logs, gradient = weight * temperature * temperature * agreement + (1 - weight) * logs, gradient.add_(of_labels)
    else:
        logs, gradient = cross_entropy(logits, labels, incoming, floor=floor, classes=classes)
    return logs, (torch.ops.aten.tanh_backward(gradient, bounded) if cap else gradient).to(results.dtype)


def _shaped(results: Tensor, scale: float, cap: float) -> tuple[Tensor, Tensor]:
    """The logits in float32, and the result of the tanh if there is a cap."""
    scaled = widened(results) * scale if cap or scale != 1 else widened(results)
    return (scaled.tanh_() * cap if cap else scaled), scaled


def _softened(logits: Tensor, classes: int, temperature: Tensor) -> Tensor:
    """The log-probabilities at that temperature. Those after so many classes stay finite, so that their terms are 0."""
    soft = logits / temperature
    if classes < logits.shape[1]:
        soft = torch.where(torch.arange(logits.shape[1], device=logits.device) < classes, soft, -1e30)
    return soft.log_softmax(1)


def _agreement(own: Tensor, targets: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's negated divergence, and its gradient times the factors. It overwrites both log-probabilities."""
    difference, probabilities = own - targets, targets.exp_()
    return difference.mul_(probabilities).sum(1, True), probabilities.sub_(own.exp_()).mul_(factors)


def _as_a_region(options: KernelOptions) -> Callable[..., tuple[Tensor, Tensor]]:
    from ortsweep.runtime.torch.regions.region import fuse_rows  # Inductor takes long to import

    return partial(fuse_rows, _of_results, deterministic=options.deterministic)


def _scaled(rows: Tensor, factors: Tensor | None) -> Tensor:
    return rows if factors is None else (rows * factors).to(rows.dtype)
