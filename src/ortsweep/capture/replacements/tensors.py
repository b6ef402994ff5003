"""Functions that rearrange, index or combine tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ortsweep.capture.replacements.registry import REPLACEMENTS, replaces

REPLACEMENTS[Tensor.H.__get__] = Tensor.t  # type: ignore[attr-defined]
REPLACEMENTS[Tensor.mT.__get__] = REPLACEMENTS[Tensor.mH.__get__] = lambda x: x.transpose(-2, -1)  # type: ignore[attr-defined]
REPLACEMENTS[torch.vdot] = torch.dot


@replaces(torch.diff, Tensor.diff)
def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Tensor:
    x = torch.cat([each for each in (prepend, x, append) if each is not None], dim)
    before = (slice(None),) * (dim % x.ndim)
    for _ in range(n):
        x = x[(*before, slice(1, None))] - x[(*before, slice(None, -1))]
    return x


@replaces(torch.repeat_interleave, Tensor.repeat_interleave)
def repeat_each(x: Tensor, repeats: Any = None, dim: int | None = None, **_: Any) -> Any:
    """`repeat_interleave`. The exporter's own goes wrong for a negative axis."""
    if repeats is None or dim is None or (isinstance(repeats, Tensor) and repeats.ndim):
        return None
    sizes, dim = list(x.shape), dim % x.ndim
    copies = x.unsqueeze(dim + 1).expand(*sizes[: dim + 1], repeats, *sizes[dim + 1 :])
    return copies.reshape(*sizes[:dim], sizes[dim] * repeats, *sizes[dim + 1 :])


@replaces(torch.index_add, Tensor.index_add)
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    """The exporter's own takes no index twice."""
    places = index.reshape([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]).expand_as(source)
    return x.scatter_add(dim, places, source * alpha if alpha != 1 else source)


@replaces(Tensor.index_add_)
def _index_add_in_place(x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return x.copy_(_index_add(x, *arguments, **keywords))


@replaces(torch.triu_indices)
def _upper_places(row: int, col: int, offset: int = 0, **_: Any) -> Tensor:
    return torch.tensor([(r, c) for r in range(row) for c in range(col) if c - r >= offset]).t()


@replaces(torch.tril_indices)
def _lower_places(row: int, col: int, offset: int = 0, **_: Any) -> Tensor:
    return torch.tensor([(r, c) for r in range(row) for c in range(col) if c - r <= offset]).t()


@replaces(torch.expm1, Tensor.expm1)
def _expm1(x: Tensor) -> Tensor:
    """Near zero, exp(x) - 1 would lose its digits."""
    return torch.tanh(x / 2) * (x.exp() + 1)


@replaces(torch.cosh, Tensor.cosh)
def _cosh(x: Tensor) -> Tensor:
    return (x.exp() + (-x).exp()) / 2


@replaces(torch.pow, Tensor.pow, Tensor.__pow__)
def _power(x: Any, exponent: Any = None, **_: Any) -> Tensor | None:
    """The gradient of the power 0 would be NaN at 0."""
    return torch.ones_like(x) if isinstance(exponent, int | float) and exponent == 0 else None


@replaces(torch.cumsum, Tensor.cumsum)
def _count_up(x: Tensor, dim: int, **keywords: Any) -> Tensor | None:
    return x.long().cumsum(dim, **keywords) if x.dtype == torch.bool else None


@replaces(torch.permute, Tensor.permute)
def _permute(x: Tensor, *order: Any, dims: Any = None) -> Tensor | None:
    """The exporter's own goes wrong for a negative axis."""
    axes = np.ravel(dims or order)
    return x.permute((axes % x.ndim).tolist()) if (axes < 0).any() else None


@replaces(torch.movedim, torch.moveaxis, Tensor.movedim, Tensor.moveaxis)
def move_axes(x: Tensor, source: Any, destination: Any) -> Tensor:
    """`movedim`. The exporter's own goes wrong for a negative axis."""
    return x.permute(np.moveaxis(np.empty(range(x.ndim)), source, destination).shape)


@replaces(torch.tensor_split, Tensor.tensor_split)
def _tensor_split(x: Tensor, sections: Any, dim: int = 0) -> Any:
    """The exporter's own is invalid for sizes that were read from a tensor."""
    if dim % x.ndim == 0:
        return None
    places = torch.as_tensor(sections).tolist()
    return x.split([len(part) for part in np.array_split(np.arange(int(x.shape[dim])), places)], dim)


@replaces(torch.median, Tensor.median)
def _median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None or dim % x.ndim == 0:
        return None
    middle = (int(x.shape[dim]) - 1) // 2
    values, places = (each.narrow(dim, middle, 1) if keepdim else each.select(dim, middle) for each in x.sort(dim))
    return torch.return_types.median((values, places))


@replaces(torch.cdist)
def _distances(x1: Tensor, x2: Tensor, p: float = 2.0, **_: Any) -> Tensor:
    """The exporter's own has no finite gradient at a distance of zero. Like PyTorch, this multiplies long lists."""
    if p != 2 or max(int(x1.shape[-2]), int(x2.shape[-2])) <= 25:
        return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)
    squares = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2) - 2 * x1 @ x2.transpose(-2, -1)
    return squares.clamp(min=1e-30).sqrt()
