"""Operators that choose elements by index, and their gradients. ONNX's indices may be negative, and torch's not."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ortsweep.runtime.torch.operators.registry import light, operator

aten = torch.ops.aten


def from_the_start(indices: Tensor, size: int) -> Tensor:
    """Returns indices into an axis of this size, with the negative ones counted from its start."""
    return torch.where(indices < 0, indices + size, indices).long()


@light("Gather")
def gather(x: Tensor, indices: Tensor | int, *, axis: int = 0) -> Tensor:
    if isinstance(indices, int):
        return x.select(axis, indices)
    axis %= x.ndim
    chosen = x.index_select(axis, from_the_start(indices, x.shape[axis]).reshape(-1))
    return (
        chosen.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]) if indices.ndim else chosen.squeeze(axis)
    )


@operator("EmbeddingGrad")
def gather_gradient(
    shape: list[int],
    indices: Tensor | int,
    gradient: Tensor,
    so_far: Tensor | None = None,
    *,
    axis: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """The gradient of Gather, added to `so_far`."""
    axis %= len(shape)
    if gradient.is_cuda and axis == 0 and isinstance(indices, Tensor):
        # It sorts, and so is deterministic and quick however often a row repeats.
        places, rows = from_the_start(indices, shape[0]).reshape(-1), gradient.reshape(-1, math.prod(shape[1:]))
        found = aten.embedding_dense_backward(rows, places, shape[0], -1, False).view(shape)
        return found if so_far is None else torch.add(so_far, found, out=out)
    if so_far is None:
        total = gradient.new_zeros(shape) if out is None else out.zero_()
    else:
        total = so_far if so_far is out else so_far.clone()
    if isinstance(indices, int):
        total.select(axis, indices).add_(gradient)
        return total
    places = from_the_start(indices, shape[axis]).reshape(-1)
    return total.index_add_(axis, places, gradient.reshape(*shape[:axis], len(places), *shape[axis + 1 :]))


@light("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, from_the_start(indices, x.shape[axis]))


@operator("ScatterElements", accepts=lambda attributes: attributes.get("reduction", "none") in ("none", "add"))
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    scatter = torch.scatter_add if reduction == "add" else torch.scatter
    return scatter(x, axis, from_the_start(indices, x.shape[axis]), updates)


def _rows(indices: Tensor, sizes: Sequence[int], first: Tensor | int = 0) -> Tensor:
    """The flat index of each tuple along the last axis of `indices`, within `sizes`."""
    rows = first
    for axis, size in enumerate(sizes):
        rows = rows * size + from_the_start(indices.select(-1, axis), size)
    assert isinstance(rows, Tensor), "a tuple has at least one index"
    return rows.reshape(-1)


@light("GatherND")
def gather_tuples(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    indexed, batch = batch_dims + indices.shape[-1], indices.shape[:batch_dims]
    first = torch.arange(math.prod(batch), device=x.device).view([*batch, *[1] * (indices.ndim - 1 - batch_dims)])
    chosen = x.flatten(0, indexed - 1).index_select(0, _rows(indices, x.shape[batch_dims:indexed], first))
    return chosen.reshape([*indices.shape[:-1], *x.shape[indexed:]])


@operator("ScatterND", accepts=lambda attributes: attributes.get("reduction", "none") == "none")
def scatter_tuples(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    indexed = indices.shape[-1]
    rows = _rows(indices, x.shape[:indexed])
    return x.flatten(0, indexed - 1).index_copy(0, rows, updates.reshape(len(rows), *x.shape[indexed:])).view(x.shape)


@light("OneHot")
def one_hot(indices: Tensor, depth: float | list[float], values: Tensor, *, axis: int = -1) -> Tensor:
    size = int(depth[0] if isinstance(depth, list) else depth)
    is_chosen = from_the_start(indices, size).unsqueeze(-1) == torch.arange(size, device=indices.device)
    return torch.where(is_chosen, values.select(0, 1), values.select(0, 0)).movedim(-1, axis)


@operator("TopK")
def top(x: Tensor, count: list[int], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """Of equal elements ONNX takes the first, which only a stable sort does. Sorted is a valid order either way."""
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, count[0]), indices.narrow(axis, 0, count[0])


@operator("Sources")
def sources(places: Tensor, rows: list[int]) -> Tensor:
    """For each of so many rows, which of the places names it, or -1."""
    ordered, order = places.sort()
    wanted = torch.arange(rows[0], device=places.device)
    found = torch.searchsorted(ordered, wanted).clamp_max(len(places) - 1)
    return torch.where(ordered.index_select(0, found) == wanted, order.index_select(0, found), -1)


@light("Spread")
def spread(part: Tensor, sources: Tensor) -> Tensor:
    """The rows of `part` that `sources` names, and zeros for -1."""
    rows = part.index_select(0, sources.clamp_min(0))
    return rows.masked_fill_((sources < 0).view(-1, *[1] * (part.ndim - 1)), 0)
