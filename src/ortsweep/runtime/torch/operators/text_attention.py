"""Attention within each of the texts that lie end to end in one row, and its gradient.

Queries are [1, heads, tokens, width]. `starts` has each text's first token, and then the number of tokens. No text is
longer than `length`. A query sees so many keys before and after its own as `band` says, where -1 stands for all.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ortsweep.runtime.torch.operators.attention import attention, attention_gradient, rows_contiguous
from ortsweep.runtime.torch.operators.attention_blocks import Dropout
from ortsweep.runtime.torch.operators.registry import NARROW, KernelOptions, is_traced, operator

aten = torch.ops.aten


def _flash_fits(query: Tensor, keys: Tensor | None, options: KernelOptions) -> bool:
    """It cannot take our dropout masks."""
    widest = 256 if options.gpu_generation >= 9 else 128
    return keys is None and query.dtype in NARROW and query.shape[-1] % 8 == 0 and query.shape[-1] <= widest


def _by_token(x: Tensor) -> Tensor:
    return rows_contiguous(x.squeeze(0).transpose(0, 1))


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def _dropout(elements: Tensor | None, keys: Tensor | None, length: int, *numbers: Any) -> Dropout | None:
    return None if elements is None or keys is None else Dropout(elements.reshape(-1, length, length), keys, *numbers)


def _flash_band(band: Sequence[int]) -> tuple[bool, dict[str, int]]:
    return band[1] == 0, {} if band[0] < 0 and band[1] <= 0 else {
        "window_size_left": band[0],
        "window_size_right": band[1],
    }


@operator("TextAttention")
def text_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    length: list[int],
    elements: Tensor | None,
    keys: Tensor | None,
    *,
    scale: float,
    band: Sequence[int],
    threshold: int = 0,
    factor: float = 1.0,
    options: KernelOptions,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, and three tensors for the gradient. It takes dropout as FusedAttention does."""
    (q, k, v), (longest,) = map(_by_token, (query, key, value)), length
    dropout = _dropout(elements, keys, longest, threshold, factor)
    seed = offset = q.new_empty(0)
    if not q.is_cuda:
        result, log_sum = q.new_empty(q.shape), q.new_empty(q.shape[1::-1], dtype=torch.float32)
        for text, operands, settings in _texts([q, k, v], starts, band, dropout):
            own, own_log_sum, *_ = attention(*operands, scale=scale, options=options, **settings)
            result[text] = _by_token(own)
            log_sum[:, text] = own_log_sum[0] if own_log_sum.numel() else 0
    elif _flash_fits(q, keys, options):
        is_causal, window = _flash_band(band)
        result, log_sum, seed, offset, _ = aten._flash_attention_forward(
            q, k, v, starts, starts, longest, longest, 0.0, is_causal, False, scale=scale, **window
        )
    else:
        from ortsweep.runtime.torch import triton_attention

        result, log_sum = triton_attention.forward(q, k, v, starts, longest, (band[0], band[1]), scale, dropout)
    return _by_head(result), log_sum, seed, offset


@operator("TextAttentionGrad")
def text_attention_gradient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    length: list[int],
    elements: Tensor | None,
    keys: Tensor | None,
    gradient: Tensor,
    result: Tensor,
    log_sum: Tensor,
    seed: Tensor,
    offset: Tensor,
    *,
    scale: float,
    band: Sequence[int],
    threshold: int = 0,
    factor: float = 1.0,
    options: KernelOptions,
) -> tuple[Tensor, ...]:
    (q, k, v, dy, y), (longest,) = map(_by_token, (query, key, value, gradient, result)), length
    dropout = _dropout(elements, keys, longest, threshold, factor)
    if not q.is_cuda:
        gradients: Sequence[Tensor] = [x.new_empty(x.shape) for x in (q, k, v)]
        for text, operands, settings in _texts([q, k, v], starts, band, dropout):
            operands.extend([_by_head(dy[text]), _by_head(y[text]), log_sum[None, :, text].contiguous(), seed, offset])
            own = attention_gradient(*operands, scale=scale, options=options, **settings)
            for whole, part in zip(gradients, own, strict=True):
                whole[text] = _by_token(part)
    elif _flash_fits(q, keys, options):
        is_causal, window = _flash_band(band)
        gradients = aten._flash_attention_backward(
            dy,
            q,
            k,
            v,
            y,
            log_sum,
            starts,
            starts,
            longest,
            longest,
            0.0,
            is_causal,
            seed,
            offset,
            scale=scale,
            **window,
        )
    else:
        from ortsweep.runtime.torch import triton_attention

        gradients = triton_attention.backward(
            dy, q, k, v, y, log_sum, starts, longest, (band[0], band[1]), scale, dropout
        )
    return tuple(map(_by_head, gradients))


def _texts(
    operands: Sequence[Tensor], starts: Tensor, band: Sequence[int], dropout: Dropout | None
) -> Iterator[tuple[slice, list[Any], dict[str, Any]]]:
    """A CPU takes one text at a time. Yields its tokens, and the inputs and attributes of FusedAttention for it."""
    for number, (first, end) in enumerate(itertools.pairwise([] if is_traced() else starts.tolist())):
        if count := end - first:
            inputs = [*(_by_head(x[first:end]) for x in operands), _bias(count, band, operands[0].dtype), None, None]
            settings: dict[str, Any] = {"same_widths": 1}
            if dropout:
                own_key = dropout.keys[min(number, len(dropout.keys) - 1), None]
                inputs += dropout.elements[:, :count, :count].reshape(1, 1, -1), own_key
                settings |= {"threshold": dropout.threshold, "factor": dropout.factor}
            yield slice(first, end), inputs if dropout else [*inputs, None, None], settings


def _bias(count: int, band: Sequence[int], dtype: torch.dtype) -> Tensor | str | None:
    before, after = (count if each < 0 else each for each in band)
    if before >= count - 1 and (after == 0 or after >= count - 1):
        return None if after else "causal"
    hidden = torch.full([1, 1, count, count], -torch.inf, dtype=dtype)
    return hidden.triu(after + 1) + hidden.tril(-before - 1)
