"""A mixture's routing and products, as `ir/experts.py` describes them. No shape here depends on a value.

The attribute `kind` names the type of a product's operands, so that `reads_back` needs only the graph.
"""

import itertools

import torch
from onnx import ModelProto
from torch import Tensor

from ortsweep.ir.edit import attribute
from ortsweep.ir.experts import PRODUCTS
from ortsweep.runtime.torch.operators.linear import wide_product
from ortsweep.runtime.torch.operators.registry import KernelOptions, operator

aten = torch.ops.aten
_STRIDE = 8  # elements. The grouped kernel takes only rows of whole 16 bytes


def _is_one_kernel(kind: str, options: KernelOptions) -> bool:
    return kind == "bfloat16" and options.gpu_generation in (9, 10)


def reads_back(model: ModelProto, options: KernelOptions) -> bool:
    """Whether the host reads each expert's number of rows while this graph runs, which no CUDA graph can hold."""
    kinds = (attribute(node, "kind").decode() for node in model.graph.node if node.op_type in PRODUCTS)
    return not all(_is_one_kernel(kind, options) for kind in kinds)


@operator("Route")
def route(index: Tensor, *, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    # A radix sort takes a pass for each byte of its keys.
    chosen, order = index.reshape(-1).to(torch.int16 if experts < 2**15 else torch.int32).sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(order.numel(), device=index.device))
    numbers = torch.arange(experts, dtype=chosen.dtype, device=index.device)
    ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)
    order = order.view(index.shape)
    return order // index.shape[1], order, places.view(index.shape), chosen.long().view(index.shape), ends


@operator("ExpertProduct")
def expert_product(x: Tensor, stack: Tensor, ends: Tensor, *, transB: int, kind: str, options: KernelOptions) -> Tensor:
    rows, columns = x.flatten(0, 1), stack.shape[2 - transB]
    if _is_one_kernel(kind, options):
        stack = _aligned(stack, 2)
        result = aten._grouped_mm(_aligned(rows, 1), stack.mT if transB else stack, ends).narrow(1, 0, columns)
    else:
        _one_by_one(rows, stack.mT if transB else stack, ends, result := rows.new_empty(rows.shape[0], columns), False)
    return result.unflatten(0, x.shape[:2])


@operator("ExpertWeightGrad")
def expert_weight_gradient(
    a: Tensor,
    b: Tensor,
    ends: Tensor,
    so_far: Tensor | None = None,
    *,
    kind: str,
    options: KernelOptions,
    out: Tensor | None = None,
) -> Tensor:
    """`so_far` and the result are float32."""
    a, b = a.flatten(0, 1), b.flatten(0, 1)
    if _is_one_kernel(kind, options):
        whole = aten._grouped_mm(_aligned(a, 1).t(), _aligned(b, 1), ends)
        # On some GPUs the kernel leaves unwritten the matrix of an expert without rows.
        has_rows = ends.diff(prepend=ends.new_zeros(1)).view(-1, 1, 1) > 0
        term = torch.where(has_rows, whole.narrow(1, 0, a.shape[1]).narrow(2, 0, b.shape[1]), 0)
        if so_far is not None:
            return torch.add(so_far, term, out=out)
        return term.float() if out is None else out.copy_(term)
    if out is None:
        out = a.new_empty(ends.shape[0], a.shape[1], b.shape[1], dtype=torch.float32)
    if so_far is not None and so_far is not out:
        out.copy_(so_far)
    _one_by_one(a, b, ends, out, so_far is not None)
    return out


def _aligned(x: Tensor, axes: int) -> Tensor:
    """Pads the last axes with zeros. Real models' matrices need none, and adapters only for an unusual rank."""
    pads = [pad for size in reversed(x.shape[-axes:]) for pad in (0, -size % _STRIDE)]
    return torch.constant_pad_nd(x, pads) if any(pads) else x.contiguous()


@torch.library.custom_op("ortsweep::products_one_by_one", mutates_args=["out"])
def _one_by_one(a: Tensor, b: Tensor, ends: Tensor, out: Tensor, adds: bool) -> None:
    """Multiplies each expert's rows of `a` by its matrix in `b`, or else their transpose by its rows of `b`.

    It is an operator of its own, so that a run on fake tensors does not ask for the sizes that it reads.
    """
    sizes = [end - start for start, end in itertools.pairwise([0, *ends.tolist()])]
    if b.ndim == 3:
        for rows, matrix, result in zip(a.split(sizes), b.unbind(), out.split(sizes), strict=True):
            if rows.shape[0]:
                torch.mm(rows, matrix, out=result)
        return
    for left, right, result in zip(a.t().split(sizes, 1), b.split(sizes), out.unbind(), strict=True):
        if right.shape[0]:
            wide_product(left, right, result if adds else None, result)
        elif not adds:
            result.zero_()
