"""Cross-entropy and its gradient in one pass, alone or together with the dense layer before it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ortsweep.memory.footprint import LOGITS_AT_ONCE
from ortsweep.runtime.torch.operators.indexing import from_the_start
from ortsweep.runtime.torch.operators.linear import wide_product
from ortsweep.runtime.torch.operators.registry import NARROW, joined, operator, widened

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


@operator("CrossEntropy")
def cross_entropy(
    logits: Tensor, labels: Tensor, incoming: Tensor, *, floor: float = 0.0, classes: int = 0
) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of its label, in float32, and the logits' gradient, in their own type.

    `labels` is [rows, 1], and so is `incoming`, the gradient of those log-probabilities. Label smoothing adds
    `floor` times the sum over all classes to each. If `classes` is given, the logits after so many are padding.
    """
    classes = classes or logits.shape[1]
    labels = from_the_start(labels, logits.shape[1])
    if torch.compiler.is_compiling():  # which makes one kernel of this, and no float32 copy
        wide = widened(logits)
        total = wide.logsumexp(1, True)
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels
        gradient = (is_label.to(wide.dtype) + floor - (1 + floor * classes) * (wide - total).exp()) * incoming
        chosen = wide.gather(1, labels) - total
        if floor:
            chosen = chosen + floor * (wide.narrow(1, 0, classes) - total).sum(1, True)
        return chosen, gradient.to(logits.dtype)
    chosen, errors = _errors(logits, labels, incoming.dtype, floor, classes)
    return chosen, errors.mul_(-incoming).to(logits.dtype)


@operator("DenseCrossEntropy")
def dense_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    incoming: Tensor,
    *,
    transB: int,
    scale: float = 1.0,
    cap: float = 0.0,
    floor: float = 0.0,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The log-probabilities, and the gradients of `x`, the weight and the bias. It takes the rows in chunks.

    Of the layer's result `z`, the logits are `scale * z`, or `cap * tanh(scale * z)` unless the cap is 0.
    """
    table = weight if transB else weight.t()
    classes = len(table)
    labels = from_the_start(labels, classes)
    if padding := -classes % _ALIGNED_CLASSES * (x.is_cuda and x.dtype in NARROW and classes > _ALIGNED_CLASSES):
        table = torch.constant_pad_nd(table, [0, 0, 0, padding])
        if bias is not None or torch.compiler.is_compiling():
            bias = torch.constant_pad_nd(x.new_zeros(classes) if bias is None else bias, [0, padding], -torch.inf)

    parts = -(-len(x) * len(table) // LOGITS_AT_ONCE[x.device.type])
    size = -(-len(x) // parts)
    chosen, of_input = [], []
    of_table: Tensor | None = None
    of_bias: Tensor | None = None
    for rows, own_labels, own_incoming in zip(x.split(size), labels.split(size), incoming.split(size), strict=True):
        chunk = rows, table, bias, classes, own_labels, own_incoming, floor
        if scale == 1 and not cap:
            logs, gradient, factors = _of_chunk(*chunk)
        else:
            logs, gradient, factors = _of_shaped_chunk(*chunk, scale, cap)
        chosen.append(logs)
        if wanted[1]:
            of_input.append(_scaled(gradient @ table, factors))
        if wanted[2]:
            in_place = None if torch.compiler.is_compiling() else of_table
            of_table = wide_product(gradient.t(), _scaled(rows, factors), of_table, in_place)
        if wanted[3]:
            of_bias = wide_product(_scaled(rows.new_ones(len(rows), 1), factors).t(), gradient, of_bias)
        del gradient
    if of_table is not None:
        of_table = of_table.narrow(0, 0, classes) if transB else of_table.narrow(0, 0, classes).t()
    of_bias = None if of_bias is None else of_bias.view(-1).narrow(0, 0, classes)
    return joined(chosen), joined(of_input) if of_input else None, of_table, of_bias


def _of_chunk(
    rows: Tensor, table: Tensor, bias: Tensor | None, classes: int, labels: Tensor, incoming: Tensor, floor: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The log-probabilities, the logits' gradient, and any factor for each row that this still lacks.

    Putting the factors on the smaller tensors spares a pass over the logits. In float16 they could overflow there.
    """
    is_complete = rows.dtype == torch.float16 or torch.compiler.is_compiling()
    logits = functional.linear(rows, table, bias) if is_complete or bias is not None else wide_product(rows, table.t())
    if bias is None and classes < len(table):
        logits.narrow(1, classes, len(table) - classes).fill_(-torch.inf)
    if is_complete:
        return *cross_entropy(logits, labels, incoming, floor=floor, classes=classes), None
    return *_errors(logits, labels, rows.dtype, floor, classes), -incoming


def _of_shaped_chunk(
    rows: Tensor,
    table: Tensor,
    bias: Tensor | None,
    classes: int,
    labels: Tensor,
    incoming: Tensor,
    floor: float,
    scale: float,
    cap: float,
) -> tuple[Tensor, Tensor, None]:
    """The same where the logits are scaled or capped. The gradient is that of the layer's own result."""
    scaled = widened(functional.linear(rows, table, bias)).narrow(1, 0, classes) * scale
    bounded = scaled.tanh_() if cap else scaled
    logs, gradient = cross_entropy(
        bounded * cap if cap else scaled, labels, incoming * (scale * (cap or 1)), floor=floor
    )
    gradient = (torch.ops.aten.tanh_backward(gradient, bounded) if cap else gradient).to(rows.dtype)
    return logs, torch.constant_pad_nd(gradient, [0, len(table) - classes]), None


def _scaled(rows: Tensor, factors: Tensor | None) -> Tensor:
    return rows if factors is None else (rows * factors).to(rows.dtype)
