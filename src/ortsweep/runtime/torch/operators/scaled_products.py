"""Products whose operands are both in FP8, each with a scale for every row. `fp8_products.py` puts them in a graph."""

import torch
from torch import Tensor

from ortsweep.ir.eight_bits import LARGEST, LEAST_SCALE
from ortsweep.runtime.torch.operators.registry import light, operator

_FP8 = torch.float8_e4m3fn
_LEAST_NORMAL, _STEPS = 2.0**-6, 8  # between one power of two and the next


@light("RowScales")
def row_scales(x: Tensor) -> Tensor:
    """The column by which to divide a matrix, so that each row fills FP8's range."""
    return (x.abs().amax(1, keepdim=True).float() / LARGEST).clamp(min=LEAST_SCALE)


@light("InFp8")
def in_fp8(x: Tensor, scales: Tensor) -> Tensor:
    return (x / scales).to(_FP8, memory_format=torch.contiguous_format)


@light("BackwardOperands")
def backward_operands(gradient: Tensor, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Backwards, a product sums along the weight's rows, so their scales go into the gradient before it is rounded.

    The kernel also needs that axis contiguous. As part of this operator, the transposition is no region of its own.
    """
    return gradient * scales.t(), codes.t().clone(memory_format=torch.contiguous_format)


@operator("ScaledProduct")
def scaled_product(
    x: Tensor,
    x_scales: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    c: Tensor | None = None,
    d: Tensor | None = None,
    *,
    transD: int = 0,
) -> Tensor:
    """`x codes' + bias + c d` in bfloat16. An adapter's thin product adds to the large one while it writes."""
    weight, vector = codes.view(_FP8).t(), bias if bias is not None and bias.shape == codes.shape[:1] else None
    result = torch._scaled_mm(x, weight, x_scales, scales.t(), vector, out_dtype=torch.bfloat16, use_fast_accum=True)
    if bias is not None and vector is None:  # the kernel broadcasts no other shape
        result += bias
    return result if c is None or d is None else torch.addmm(result, c, d.t() if transD else d, out=result)


@operator("LostInRounding")
def lost_in_rounding(
    exact: Tensor, x: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, folded: Tensor | None = None
) -> Tensor:
    """What a ScaledProduct lacks because `exact`, times the `folded` scales, was rounded to `x`.

    It is at most half a step for each element, so it does not make up for any fault that is larger than that.
    """
    wanted = (exact if folded is None else exact * folded.t()) / x_scales
    half_step = wanted.abs().clamp(min=_LEAST_NORMAL).log2().floor().exp2() / (2 * _STEPS)
    lost = (wanted - x.float()).clamp(-half_step, half_step) * x_scales
    return scaled_product(in_fp8(lost, own_scales := row_scales(lost)), own_scales, codes, scales)
