"""Attention from plain products, a few samples at a time. The backward pass computes the weights again."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ortsweep.runtime.torch.operators.elementwise import dropout_mask, masked
from ortsweep.runtime.torch.operators.registry import NARROW, joined, widened

aten = torch.ops.aten

_SCORES_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 27}


class Dropout(NamedTuple):
    """The arguments of `dropout_mask` and `masked`."""

    elements: Tensor
    keys: Tensor
    threshold: int
    factor: float


class _Samples(NamedTuple):
    operands: list[Tensor]
    weights: Tensor  # float32
    kept: Tensor | None
    factor: float

    def dropped(self, x: Tensor) -> Tensor:
        return x if self.kept is None else masked(x, self.kept, self.factor)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    is_causal: bool,
    scale: float,
    dropout: Dropout | None,
) -> Tensor:
    """Returns the result of attention, [batch, heads, queries, width], without keeping its weights."""
    blocks = _blocks([query, key, value], bias, is_causal, scale, dropout)
    return joined([each.dropped(each.weights.to(query.dtype)) @ each.operands[2] for each in blocks])


def backward(
    operands: list[Tensor], bias: Tensor | None, is_causal: bool, scale: float, dropout: Dropout | None
) -> list[Tensor]:
    """`operands` are query, key, value and the result's gradient. Returns the gradients of the first three.

    A fifth is the query from which the key's gradient comes, where that is not the one that gives the weights. A sixth
    is a factor on the gradient of the scores.
    """
    parts = []
    for block in _blocks(operands, bias, is_causal, scale, dropout):
        query, key, value, gradient, *others = block.operands
        for_key, *factors = others or [query]
        of_weights = block.dropped(_wide_scores(gradient, value))
        of_scores = aten._softmax_backward_data(of_weights, block.weights, -1, of_weights.dtype).to(query.dtype)
        of_scores = of_scores * factors[0].to(query.dtype) if factors else of_scores
        of_value = block.dropped(block.weights.to(query.dtype)).mT @ gradient
        parts.append(((of_scores @ key).mul_(scale), (of_scores.mT @ for_key).mul_(scale), of_value))
    return [joined([each[which] for each in parts]) for which in range(3)]


def _wide_scores(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.mT` in float32, which cuBLAS can write directly."""
    if a.is_cuda and a.dtype in NARROW:
        return torch.bmm(a.flatten(0, 1), b.flatten(0, 1).mT, torch.float32).unflatten(0, a.shape[:2])
    return widened(a @ b.mT)


def _blocks(
    operands: list[Tensor], bias: Tensor | None, is_causal: bool, scale: float, dropout: Dropout | None
) -> Iterator[_Samples]:
    (rows, heads, queries, _), keys, device = operands[0].shape, operands[1].shape[2], operands[0].device
    # Heads may share the first axis with the samples. If anything comes before the samples, they are not cut.
    samples = rows if dropout is None else len(dropout.keys) if len(dropout.elements) == 1 else 1
    samples = 1 if rows % samples else samples
    per_sample = rows // samples
    step = max(_SCORES_AT_ONCE[device.type] // (per_sample * heads * queries * keys), 1)
    if is_causal:
        bias = torch.full([1, 1, queries, keys], -torch.inf, device=device).triu(1)
    bias = None if bias is None else widened(bias).expand(rows, -1, -1, -1)
    for first in range(0, samples, step):
        count = min(step, samples - first)
        part = first * per_sample, count * per_sample
        # One copy each, which every product would otherwise make for itself.
        own = [each.narrow(0, *part).clone(memory_format=torch.contiguous_format) for each in operands]
        scores = _wide_scores(own[0], own[1])
        scores = scores * scale if bias is None else torch.add(bias.narrow(0, *part), scores, alpha=scale)
        if dropout is None:
            yield _Samples(own, scores.softmax(-1), None, 1.0)
        else:
            own_keys = dropout.keys if samples == 1 else dropout.keys.narrow(0, first, count)
            yield _Samples(
                own, scores.softmax(-1), dropout_mask(dropout.elements, own_keys, dropout.threshold), dropout.factor
            )
