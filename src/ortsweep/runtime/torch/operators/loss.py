"""Cross-entropy and its gradient in one pass, alone or together with the dense layer before it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ortsweep.runtime.torch.operators.linear import wide_product
from ortsweep.runtime.torch.operators.registry import NARROW, operator, widened

_ALIGNED_CLASSES = 64  # cuBLAS is several times slower on rows that are not aligned, such as GPT-2's 50,257
_LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 28}


@operator("CrossEntropy")
def cross_entropy(logits: Tensor, labels: Tensor, incoming: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of its label, in float32, and the logits' gradient, in their own type.

    `labels` is [rows, 1], and so is `incoming`, the gradient of those log-probabilities.
    """
    labels = torch.where(labels < 0, labels + logits.shape[1], labels)
    if torch.compiler.is_compiling():  # which makes two kernels of this, and no float32 copy
        wide = widened(logits)
        total = wide.logsumexp(1, True)
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels
        gradient = (is_label.to(wide.dtype) - (wide - total).exp()) * incoming
        return wide.gather(1, labels) - total, gradient.to(logits.dtype)
    logs = widened(logits).log_softmax(1)
    chosen = logs.gather(1, labels)
    errors = logs.exp_().scatter_(1, labels, chosen.expm1())
    return chosen, torch.mul(
        errors, -incoming, out=errors if errors.dtype == logits.dtype else torch.empty_like(logits)
    )


@operator("DenseCrossEntropy")
def dense_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    incoming: Tensor,
    *,
    transB: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The log-probabilities, and the gradients of `x`, the weight and the bias. It takes the rows in chunks."""
    table = weight if transB else weight.t()
    classes = len(table)
    labels = torch.where(labels < 0, labels + classes, labels)
    if padding := -classes % _ALIGNED_CLASSES * (x.is_cuda and x.dtype in NARROW and classes > _ALIGNED_CLASSES):
        table = torch.constant_pad_nd(table, [0, 0, 0, padding])
        bias = torch.constant_pad_nd(x.new_zeros(classes) if bias is None else bias, [0, padding], -torch.inf)

    parts = -(-len(x) * len(table) // _LOGITS_AT_ONCE[x.device.type])
    size = -(-len(x) // parts)
    chosen, of_input, of_table, of_bias = [], [], None, None
    for rows, own_labels, own_incoming in zip(x.split(size), labels.split(size), incoming.split(size), strict=True):
        logs, gradient = cross_entropy(torch.nn.functional.linear(rows, table, bias), own_labels, own_incoming)
        chosen.append(logs)
        if wanted[1]:
            of_input.append(gradient @ table)
        if wanted[2]:
            of_table = wide_product(gradient.t(), rows, of_table, None if torch.compiler.is_compiling() else of_table)
        if wanted[3]:
            sums = gradient.sum(0, dtype=logs.dtype)
            of_bias = sums if of_bias is None else of_bias + sums
        del gradient
    if of_table is not None:
        of_table = of_table.narrow(0, 0, classes) if transB else of_table.narrow(0, 0, classes).t()
    of_bias = None if of_bias is None else of_bias.narrow(0, 0, classes)
    return _joined(chosen), _joined(of_input) if of_input else None, of_table, of_bias


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
