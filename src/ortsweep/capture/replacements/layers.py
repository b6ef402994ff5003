"""Recurrent layers, normalizations, embeddings, attention and losses."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from ortsweep.capture.gradients import stopped
from ortsweep.capture.replacements.registry import REPLACEMENTS, replaces
from ortsweep.capture.replacements.tensors import move_axes, repeat_each


def _layer_by_layer(function: Any, x: Any, hidden: Any, *rest: Any) -> tuple[Tensor, ...] | None:
    """A recurrent network with dropout between its layers."""
    if len(rest) != 7 or not isinstance(rest[1], bool):  # a packed sequence
        return None
    weights, has_biases, layers, dropout, training, is_bidirectional, batch_first = rest
    if not dropout:
        return None
    each, rows, finals = len(weights) // layers, 1 + is_bidirectional, []
    for layer in range(layers):
        own = slice(layer * rows, (layer + 1) * rows)
        start = hidden[own] if isinstance(hidden, Tensor) else [part[own] for part in hidden]
        x = functional.dropout(x, dropout, training and layer > 0)
        own_weights = weights[layer * each : (layer + 1) * each]
        x, *final = function(x, start, own_weights, has_biases, 1, 0.0, False, is_bidirectional, batch_first)
        finals.append(final)
    return (x, *map(torch.cat, zip(*finals, strict=True)))


for _function in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
    REPLACEMENTS[_function] = functools.partial(_layer_by_layer, _function)


def batch_norm_in_plain_operators(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """For a BatchNorm without running statistics, or one that is called twice. ONNX's can be neither."""
    others, shape = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    mean, variance = running_mean, running_var
    if training or mean is None or variance is None:
        mean = x.mean(others)
        variance = (x - mean.view(shape)).square().mean(others)
    if training and running_mean is not None and running_var is not None:
        count = torch.ones_like(x).sum(others)
        running_mean.mul_(1 - momentum).add_(momentum * stopped(mean))
        running_var.mul_(1 - momentum).add_(momentum * stopped(variance) * count / (count - 1))
    x = (x - mean.view(shape)) / (variance.view(shape) + eps).sqrt()
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


@replaces(functional.instance_norm)
def _instance_norm(x: Tensor, **options: Any) -> Tensor | None:
    """With running statistics, which are the batch's mean of each sample's own."""
    mean, variance, share = (options.pop(key) for key in ("running_mean", "running_var", "momentum"))
    if mean is None:
        return None
    if not options.pop("use_input_stats"):
        return batch_norm_in_plain_operators(x, mean, variance, **options)
    values = stopped(x).flatten(2)
    mean.mul_(1 - share).add_(share * values.mean((0, 2)))
    variance.mul_(1 - share).add_(share * values.var(2).mean(0))
    return functional.instance_norm(x, **options)


@replaces(functional.embedding)
def _embedding(tokens: Tensor, weight: Tensor, padding_idx: int | None = None, **others: Any) -> Tensor | None:
    """PyTorch gives the row `padding_idx` no gradient."""
    if padding_idx is None or not weight.requires_grad:
        return None
    rows = functional.embedding(tokens, weight, **others)
    return torch.where((tokens == padding_idx % len(weight)).unsqueeze(-1), stopped(rows), rows)


@replaces(functional.embedding_bag)
def _embedding_bag(
    tokens: Tensor,
    weight: Tensor,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    padding_idx: int | None = None,
    **_: Any,
) -> Tensor | None:
    """The exporter's own has a loop. Bags of one length need none."""
    if tokens.ndim != 2:
        return None
    rows = functional.embedding(tokens, weight)
    counts = (tokens != (-1 if padding_idx is None else padding_idx % len(weight))).unsqueeze(-1)
    if mode == "max":
        return rows.masked_fill(~counts, -torch.inf).amax(1).masked_fill(counts.sum(1) == 0, 0)
    total = (rows * (counts if per_sample_weights is None else counts * per_sample_weights.unsqueeze(-1))).sum(1)
    return total / counts.sum(1).clamp(min=1) if mode == "mean" else total


@replaces(functional.rms_norm, torch.rms_norm)
def _rms_norm(x: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    mean = x.pow(2).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    x = x * torch.rsqrt(mean + (torch.finfo(x.dtype).eps if eps is None else eps))
    return x if weight is None else weight * x


@contextmanager
def attention_replaced() -> Iterator[None]:
    """Reaches the call within nn.MultiheadAttention, which the table of replacements does not."""
    original = functional.scaled_dot_product_attention

    def attention(*arguments: Any, **keywords: Any) -> Any:
        result = _attention(*arguments, **keywords)
        return original(*arguments, **keywords) if result is None else result

    with mock.patch.object(functional, "scaled_dot_product_attention", attention):
        yield


@replaces(functional.scaled_dot_product_attention)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The exporter's own gives NaN where a mask of numbers hides every key, and PyTorch zeros."""
    if attn_mask is None or attn_mask.dtype == torch.bool:
        return None
    if enable_gqa:
        key, value = (repeat_each(x, int(query.shape[-3]) // int(x.shape[-3]), -3) for x in (key, value))
    scores = query @ key.transpose(-2, -1) * (int(query.shape[-1]) ** -0.5 if scale is None else scale)
    weights = (scores + attn_mask).softmax(-1)
    weights = torch.where(weights.isnan(), 0.0, weights)
    return (functional.dropout(weights, dropout_p) if dropout_p else weights) @ value


@replaces(functional.cross_entropy)
def _smoothed_cross_entropy(
    scores: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **_: Any,
) -> Tensor | None:
    if not label_smoothing and not target.is_floating_point():
        return None
    classes, logs = int(scores.shape[1]), move_axes(scores.log_softmax(1), 1, -1)
    weight = torch.ones(classes) if weight is None else weight
    if target.is_floating_point():
        wanted, counted = move_axes(target, 1, -1), torch.ones_like(logs[..., 0])
        total = counted.sum()
    else:
        wanted, counted = (target.unsqueeze(-1) == torch.arange(classes)).float(), (target != ignore_index).float()
        total = ((wanted * weight).sum(-1) * counted).sum()
    each = -(((1 - label_smoothing) * wanted + label_smoothing / classes) * weight * logs).sum(-1) * counted
    return each if reduction == "none" else each.sum() / (total if reduction == "mean" else 1)


@replaces(functional.binary_cross_entropy)
def _binary_cross_entropy(p: Tensor, target: Tensor, *, weight: Any = None, reduction: str = "mean", **_: Any) -> Any:
    tiny = torch.finfo(p.dtype).tiny
    each = -(target * p.clamp(min=tiny).log() + (1 - target) * (1 - p).clamp(min=tiny).log())
    return _reduced(each if weight is None else each * weight, reduction)


@replaces(functional.smooth_l1_loss)
def _smooth_l1(x: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0, **_: Any) -> Tensor:
    size = (x - target).abs()
    return _reduced(torch.where(size < beta, size * size / (2 * beta), size - beta / 2) if beta else size, reduction)


@replaces(functional.huber_loss)
def _huber(x: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0, weight: Any = None) -> Any:
    return None if weight is not None else delta * _smooth_l1(x, target, reduction=reduction, beta=delta)


@replaces(functional.binary_cross_entropy_with_logits)
def _binary_cross_entropy_of_logits(
    x: Tensor, target: Tensor, *, weight: Any = None, reduction: str = "mean", pos_weight: Any = None, **_: Any
) -> Tensor:
    """The exporter's own is the logarithm of a sigmoid that may have rounded to zero or one."""
    of_yes = target * functional.softplus(-x)
    each = (of_yes if pos_weight is None else pos_weight * of_yes) + (1 - target) * functional.softplus(x)
    return _reduced(each if weight is None else each * weight, reduction)


@replaces(functional.l1_loss)
def _l1(x: Tensor, target: Tensor, *, reduction: str = "mean", weight: Any = None, **_: Any) -> Tensor | None:
    return None if weight is not None else _reduced((x - target).abs(), reduction)


@replaces(functional.poisson_nll_loss)
def _poisson(x: Tensor, target: Tensor, *, log_input: bool, full: bool, eps: float, reduction: str, **_: Any) -> Tensor:
    each = x.exp() - target * x if log_input else x - target * (x + eps).log()
    if full:  # Stirling's approximation of the factorial
        count = target.clamp(min=1)
        each = each + torch.where(target > 1, count * count.log() - count + (2 * math.pi * count).log() / 2, 0.0)
    return _reduced(each, reduction)


@replaces(functional.gaussian_nll_loss)
def _gaussian(x: Tensor, target: Tensor, var: Any, *, full: bool, eps: float, reduction: str) -> Tensor:
    """PyTorch clamps the variance, and lets its gradient pass."""
    var = var if isinstance(var, Tensor) else torch.full_like(x, var)
    var = var.unsqueeze(-1) if var.ndim < x.ndim else var
    var = var - stopped(var) + stopped(var).clamp(min=eps)
    each = (var.log() + (x - target).square() / var) / 2
    return _reduced(each + math.log(2 * math.pi) / 2 if full else each, reduction)


def _reduced(each: Tensor, reduction: str) -> Tensor:
    return each if reduction == "none" else each.mean() if reduction == "mean" else each.sum()


@replaces(functional.logsigmoid)
def _log_sigmoid(x: Tensor) -> Tensor:
    """The exporter's own is the logarithm of a sigmoid that may have rounded to zero."""
    return -functional.softplus(-x)
