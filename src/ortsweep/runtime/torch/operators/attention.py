"""Attention and its gradient: by a fused kernel where one fits, and otherwise a few samples at a time.

Queries are [batch, heads, length, width]. Keys and values may have fewer heads, each of which serves a group.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ortsweep.ir.attention import ABSORBING, EVENLY, MASKING, SAMPLES, WIDEST_HEAD
from ortsweep.runtime.torch.operators import attention_blocks
from ortsweep.runtime.torch.operators.attention_blocks import Dropout
from ortsweep.runtime.torch.operators.registry import DTYPES, NARROW, KernelOptions, is_traced, light, operator, widened

aten = torch.ops.aten

Bias = Tensor | Literal["causal"] | None
Kernel = Literal["cpu", "cudnn", "flash", "efficient", "blocks"]

_ALIGNED_KEYS = 16  # the CUDA kernels read a bias's rows in whole packets
_TABLE_SLOTS = (6, 7)  # `elements` and `keys`, in both directions


def _as_a_flag(bias: np.ndarray) -> tuple[Any, ...] | None:
    """Kernels are faster without a bias, and skip half their work if they know that it is causal."""
    if not bias.any():
        return None, None, None
    if bias.ndim < 2 or bias.shape[-1] != bias.shape[-2]:
        return None
    is_future = np.triu(np.ones(bias.shape[-2:], bool), 1)
    return ("causal", None, None) if np.where(is_future, bias <= MASKING, bias == 0).all() else None


@operator("AttentionMask", shortcut=_as_a_flag)
def attention_mask(bias: Tensor, *, rank: int, to: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """A bias that the kernels can take, and two factors for each query: whether its scores count, and its result.

    A query that may see no key, as under left padding, would overflow in the kernels. In the model it weighs the keys
    equally, which a query of zeros does too. Where the bias is infinite, the model may give it a result of zero.
    """
    bias = bias.reshape([*[1] * (rank - bias.ndim), *bias.shape])
    bias = bias if rank == 4 else bias.unsqueeze(1)
    highest, keys, dtype = bias.amax(-1, True), bias.shape[-1], DTYPES[to]
    relative = (bias - highest).nan_to_num(0).clamp_min(3 * MASKING).to(dtype)
    relative = relative if relative.stride(-1) == 1 else relative.clone(memory_format=torch.contiguous_format)
    if padding := -keys % _ALIGNED_KEYS * bias.is_cuda:
        relative = torch.constant_pad_nd(relative, [0, padding]).narrow(-1, 0, keys)
    return relative, (highest > ABSORBING).to(dtype), (highest > -torch.inf).to(dtype)


@light("ByToken")
def by_token(query: Tensor) -> Tensor:
    """Lays each token's heads side by side. The kernels lay their result out alike, as the next layer needs it."""
    return query.transpose(1, 2).contiguous().transpose(1, 2) if query.stride(1) > query.stride(2) else query


def _fuses_dropout(query: Tensor, options: KernelOptions, same_widths: int) -> bool:
    return query.is_cuda and not options.deterministic and _fits_the_kernels(query, options, same_widths)


def _fits_the_kernels(query: Tensor, options: KernelOptions, same_widths: int) -> bool:
    types = (torch.float32, *NARROW) if options.gpu_generation >= 8 else (torch.float32, torch.float16)
    return bool(same_widths) and (not query.is_cuda or (query.shape[-1] % 8 == 0 and query.dtype in types))


def _spared_tables(options: KernelOptions, query: Tensor, same_widths: int, **_: Any) -> Sequence[int]:
    return _TABLE_SLOTS if _fuses_dropout(query, options, same_widths) else ()


def _kernel(query: Tensor, key: Tensor, bias: Bias, ratio: float, same_widths: int, options: KernelOptions) -> Kernel:
    if not _fits_the_kernels(query, options, same_widths) or (
        ratio and not _fuses_dropout(query, options, same_widths)
    ):
        return "blocks"
    if not query.is_cuda:
        return "cpu"
    if query.dtype not in NARROW or options.gpu_generation < 8 or query.shape[-1] > 128:
        return "efficient"
    has_bias = isinstance(bias, Tensor)
    is_regular = query.shape[2] % 64 == key.shape[2] % 64 == 0
    if options.gpu_generation >= 9 and not options.deterministic and is_regular:
        return "efficient" if isinstance(bias, Tensor) and bias.shape[2] != query.shape[2] else "cudnn"
    return "efficient" if has_bias else "flash"


def rows_contiguous(x: Tensor) -> Tensor:
    """The kernels follow any other strides, if on a GPU those are aligned."""
    is_aligned = not x.is_cuda or all(stride % 8 == 0 for stride in x.stride()[:-1])
    return (
        x
        if x.stride(-1) == 1 and is_aligned and 0 not in x.stride()
        else x.clone(memory_format=torch.contiguous_format)
    )


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _for_each_group(gradient: Tensor, groups: int) -> Tensor:
    return gradient if gradient.shape[1] == groups else gradient.unflatten(1, (groups, -1)).sum(2)


def _operands(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, bias: Bias, scored: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, bool]:
    """Query, key, value, the bias as a tensor, and whether it is causal."""
    mask = bias if isinstance(bias, Tensor) else None
    if kernel in ("efficient", "blocks"):
        key, value = _for_each_head(key, query.shape[1]), _for_each_head(value, query.shape[1])
    if kernel == "efficient" and mask is not None:
        mask = mask.expand(*query.shape[:3], key.shape[2])
    query = query if scored is None else query * scored
    return rows_contiguous(query), rows_contiguous(key), rows_contiguous(value), mask, isinstance(bias, str)


@operator("FusedAttention", spares=_spared_tables)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Bias,
    scored: Tensor | None,
    attends: Tensor | None,
    elements: Tensor | None,
    keys: Tensor | None,
    *,
    scale: float,
    same_widths: int,
    threshold: int = 0,
    factor: float = 1.0,
    options: KernelOptions,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, and three tensors for the gradient: the scores' log-sum, and the seed and offset of any dropout.

    `attention_mask` makes the three inputs after `value`. The last two, `threshold` and `factor` are the dropout's.
    """
    ratio = 1 - 1 / factor
    kernel = _kernel(query, key, bias, ratio, same_widths, options)
    if kernel == "blocks" and _ours_fits(query, key, bias, elements, keys, same_widths, options):
        dropout = _dropout(elements, keys, threshold, factor)
        result, log_sum = _by_ours("forward", [query, key, value], [], bias, scale, dropout)
        return _as_rows(result, query), log_sum, query.new_empty(0), query.new_empty(0)
    if options.keeps_all and ratio and kernel != "blocks":
        ratio, value = 0.0, value * factor
    q, k, v, mask, is_causal = _operands(kernel, query, key, value, bias, scored)
    log_sum = seed = offset = q.new_empty(0)
    if kernel == "cpu":
        result, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale
        )
    elif kernel == "cudnn":
        result, log_sum, *_, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            q, k, v, mask, True, ratio, is_causal, scale=scale
        )
    elif kernel == "flash":
        result, log_sum, *_, seed, offset, _ = aten._scaled_dot_product_flash_attention(
            q, k, v, ratio, is_causal, scale=scale
        )
    elif kernel == "efficient":
        result, log_sum, seed, offset = aten._scaled_dot_product_efficient_attention(
            q, k, v, mask, True, ratio, is_causal, scale=scale
        )
    else:
        result = attention_blocks.forward(q, k, v, mask, is_causal, scale, _dropout(elements, keys, threshold, factor))
    return result if attends is None else result * attends, log_sum, seed, offset


@operator("FusedAttentionGrad", spares=_spared_tables)
def attention_gradient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Bias,
    scored: Tensor | None,
    attends: Tensor | None,
    elements: Tensor | None,
    keys: Tensor | None,
    gradient: Tensor,
    result: Tensor,
    log_sum: Tensor,
    seed: Tensor,
    offset: Tensor,
    unfilled: Tensor | None = None,
    *,
    scale: float,
    same_widths: int,
    threshold: int = 0,
    factor: float = 1.0,
    absorbs: str = "",
    options: KernelOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    """With `absorbs`, the scores of a query that sees no key have a gradient, although they change no weight.

    If another mask replaces some of them, `unfilled` is 0 for those, and 1 elsewhere. No fused kernel takes that.
    """
    ratio = 1 - 1 / factor
    kernel = _kernel(query, key, bias, ratio, same_widths, options)
    if kernel == "blocks" and _ours_fits(query, key, bias, elements, keys, same_widths, options):
        dropout = _dropout(elements, keys, threshold, factor)
        dq, dk, dv = _by_ours("backward", [gradient, query, key, value, result], [log_sum], bias, scale, dropout)
        return _as_rows(dq, query), _as_rows(dk, query), _as_rows(dv, query)
    # Only a CPU can ask whether there is such a query, without waiting for the device.
    if scored is None or (not query.is_cuda and not is_traced() and scored.all()):
        absorbs = ""
    kernel = "blocks" if absorbs and unfilled is not None else kernel
    if keeps_all := options.keeps_all and ratio and kernel != "blocks":
        ratio, value = 0.0, value * factor
    q, k, v, mask, is_causal = _operands(kernel, query, key, value, bias, scored)
    dy, lengths = rows_contiguous(gradient if attends is None else gradient * attends), (q.shape[2], k.shape[2])

    def fused(dy: Tensor, q: Tensor, k: Tensor, log_sum: Tensor) -> Sequence[Tensor]:
        shared = dy, q, k, v
        if kernel == "cpu":
            return aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *shared, result, log_sum, 0.0, is_causal, attn_mask=mask, scale=scale
            )
        if kernel == "cudnn":
            return aten._scaled_dot_product_cudnn_attention_backward(
                *shared, result, log_sum, seed, offset, mask, None, None, *lengths, ratio, is_causal, scale=scale
            )
        if kernel == "flash":
            return aten._scaled_dot_product_flash_attention_backward(
                *shared, result, log_sum, None, None, *lengths, ratio, is_causal, seed, offset, scale=scale
            )
        return aten._scaled_dot_product_efficient_attention_backward(
            *shared, mask, result, log_sum, seed, offset, ratio, [True, True, True, False], is_causal, scale=scale
        )[:3]

    if kernel == "blocks":
        factors = [] if unfilled is None else [unfilled.expand(q.shape[0], -1, -1, -1)]
        operands = [q, k, v, dy, query, *factors] if absorbs else [q, k, v, dy]
        dropout = _dropout(elements, keys, threshold, factor)
        dq, dk, dv = attention_blocks.backward(operands, mask, is_causal, scale, dropout)
    elif absorbs == SAMPLES and scored is not None:
        # Tiny queries and keys give the same weights as zeros, and gradients that can be scaled back.
        tiny = 2**-8 if query.dtype == torch.float16 else 2**-20
        shrink = scored.narrow(1, 0, 1).narrow(2, 0, 1).clamp_min(tiny)
        dq, dk, dv = fused(dy, rows_contiguous(query * shrink), rows_contiguous(k * shrink), log_sum)
        dq, dk = dq / shrink, dk / shrink
    else:
        dq, dk, dv = fused(dy, q, k, log_sum)
    dk, dv = _for_each_group(dk, key.shape[1]), _for_each_group(dv * factor if keeps_all else dv, key.shape[1])
    if scored is None or not absorbs:
        return dq if scored is None else dq * scored, dk, dv
    if kernel == "blocks" or absorbs == SAMPLES:
        return dq, dk, dv
    # The kernel had zeros for those queries, so the keys lack their share.
    of_absorbed = rows_contiguous(dy * (1 - scored))
    if absorbs == EVENLY and not ratio:
        return dq, dk + _of_keys_weighed_alike(query, value, of_absorbed, scale), dv
    # Keys of zeros give them the same weights. Their log-sums are not negative, and the others' must not overflow.
    lacking = fused(of_absorbed, rows_contiguous(query), k.new_zeros(k.shape), log_sum.clamp_min(0))[1]
    return dq, dk + _for_each_group(lacking, key.shape[1]), dv


def _ours_fits(
    query: Tensor,
    key: Tensor,
    bias: Bias,
    elements: Tensor | None,
    keys: Tensor | None,
    same_widths: int,
    options: KernelOptions,
) -> bool:
    """Our own kernel takes our dropout masks, and any width. It takes each sample as one text, and so no bias."""
    rows, _, length, width = query.shape
    has_plain_masks = elements is None or keys is None or (len(elements), len(keys)) == (1, rows)
    is_plain = same_widths and not isinstance(bias, Tensor) and key.shape[2] == length and width <= WIDEST_HEAD
    return bool(options.has_triton and is_plain and has_plain_masks)


def _by_ours(
    direction: str, operands: list[Tensor], saved: list[Tensor], bias: Bias, scale: float, dropout: Dropout | None
) -> Sequence[Tensor]:
    from ortsweep.runtime.torch import triton_attention

    rows, _, length, _ = operands[0].shape
    starts = torch.arange(0, rows * length + 1, length, dtype=torch.int32, device=operands[0].device)
    dropout = dropout and dropout._replace(elements=dropout.elements.reshape(-1, length, length))
    tokens = (rows_contiguous(x.transpose(1, 2).flatten(0, 1)) for x in operands)
    return getattr(triton_attention, direction)(
        *tokens, *saved, starts, length, (-1, 0 if bias else -1), scale, dropout
    )


def _as_rows(x: Tensor, like: Tensor) -> Tensor:
    return x.unflatten(0, (len(like), -1)).transpose(1, 2)


def _of_keys_weighed_alike(query: Tensor, value: Tensor, gradient: Tensor, scale: float) -> Tensor:
    """The keys' gradient if all weights are equal. The queries can then be summed first, which takes little time."""
    summed = _for_each_group(widened(gradient).mT @ widened(query), value.shape[1])
    centred = widened(value) - widened(value).mean(2, keepdim=True)
    return (centred @ (summed * (scale / value.shape[2]))).to(value.dtype)


def _dropout(elements: Tensor | None, keys: Tensor | None, threshold: int, factor: float) -> Dropout | None:
    return None if elements is None or keys is None else Dropout(elements, keys, threshold, factor)
