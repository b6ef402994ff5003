"""Matrix products."""

import torch
from torch import Tensor

from ortsweep.runtime.torch.operators.registry import NARROW, operator


def wide_product(a: Tensor, b: Tensor, so_far: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`a @ b + so_far` in float32, where the operands may have 16 bits."""
    if a.dtype not in NARROW:
        return torch.mm(a, b, out=out) if so_far is None else torch.addmm(so_far, a, b, out=out)
    if a.is_cuda:  # cuBLAS can write its float32 sums as they are
        if so_far is None:
            return torch.mm(a, b, torch.float32, out=out)
        return torch.addmm(so_far, a, b, torch.float32, out=out)
    if so_far is not None:
        return torch.add(so_far, a @ b, out=out)
    return (a @ b).float() if out is None else out.copy_(a @ b)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    factor: float | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    widens: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """With `widens`, there are no factors, and the bias and the result are float32. `factor` stands for `alpha`."""
    a, b = a.t() if transA else a, b.t() if transB else b
    if factor is not None:
        result = a.new_empty(len(a), b.shape[1])
        return torch.addmm(result, a, b, beta=0, alpha=factor, out=result)
    if widens:
        return wide_product(a, b, bias, out)
    if bias is not None:
        return torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=out)
    return torch.mm(a, b, out=out) if alpha == 1 else torch.mm(a, b) * alpha


@operator("TwoProducts")
def two_products(
    a: Tensor, b: Tensor, c: Tensor, d: Tensor, bias: Tensor | None = None, *, transB: int, transD: int
) -> Tensor:
    """`a b + c d + bias`. The large product adds to the thin one while it writes its result."""
    thin = gemm(c, d, bias, transB=transD)
    return torch.addmm(thin, a, b.t() if transB else b, out=thin)


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator(
    "FusedMatMul", accepts=lambda attributes: not attributes.get("transBatchA") and not attributes.get("transBatchB")
)
def transposed_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    product = (a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB and b.ndim > 1 else b)
    return product if alpha == 1 else product * alpha


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)
