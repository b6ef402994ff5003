"""Matrix products."""

import torch
from torch import Tensor

from ortsweep.runtime.torch.operators.registry import NARROW, operator


def wide_product(a: Tensor, b: Tensor, so_far: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`a @ b + so_far` in float32, where the operands may have 16 bits."""
    if a.dtype not in NARROW:
        return torch.mm(a, b, out=out) if so_far is None else torch.addmm(so_far, a, b, out=out)
    # cuBLAS can write its float32 sums as they are. torch.compile fuses the conversion with what follows.
    if a.is_cuda and not torch.compiler.is_compiling():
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
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    widens: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """With `widens`, there are no factors, and the bias and the result are float32."""
    a, b = a.t() if transA else a, b.t() if transB else b
    if widens:
        return wide_product(a, b, bias, out)
    if bias is not None:
        return torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=out)
    return torch.mm(a, b, out=out) if alpha == 1 else torch.mm(a, b) * alpha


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
