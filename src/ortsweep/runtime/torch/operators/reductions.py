"""Reductions along axes, and softmax."""

from collections.abc import Callable

import torch
from torch import Tensor

from ortsweep.runtime.torch.operators.registry import NARROW, light, operator

aten = torch.ops.aten


def _reduction(name: str, function: Callable[[Tensor, list[int], bool], Tensor]) -> None:
    def reduce(x: Tensor, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if not axes and noop_with_empty_axes:
            return x
        return function(x, axes or list(range(x.ndim)), bool(keepdims)).to(x.dtype)

    reduce.__name__ = name.lower()
    light(name)(reduce)


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, True)
    return x if keep else x.squeeze(axes)


_reduction("ReduceMax", torch.amax)
_reduction("ReduceMin", torch.amin)
_reduction("ReduceProd", _product)
_reduction("ReduceMean", lambda x, axes, keep: (x if x.is_floating_point() else x.double()).mean(axes, keep))
_reduction("ReduceL1", lambda x, axes, keep: x.abs().sum(axes, keep))
_reduction(
    "ReduceL2",
    lambda x, axes, keep: torch.linalg.vector_norm(x if x.is_floating_point() else x.double(), 2, axes, keep),
)


@light("ReduceSum")
def total(
    x: Tensor,
    axes: list[int] | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    widens: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """With `widens`, a 16-bit input has a float32 sum."""
    dtype = torch.float32 if widens and x.dtype in NARROW else x.dtype
    if not axes and noop_with_empty_axes:
        return x.to(dtype)
    return torch.sum(x, axes or None, bool(keepdims), dtype=dtype, out=out)


def _place_of_extreme(name: str, function: Callable[[Tensor, int, bool], Tensor]) -> None:
    def find(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    find.__name__ = name.lower()
    light(name)(find)


_place_of_extreme("ArgMax", torch.argmax)
_place_of_extreme("ArgMin", torch.argmin)


@operator("CumSum")
def running_sum(x: Tensor, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = axis[0] if isinstance(axis, list) else axis
    sums = (x.flip(along) if reverse else x).cumsum(along, dtype=x.dtype)
    if exclusive:
        sums = torch.cat([torch.zeros_like(sums.narrow(along, 0, 1)), sums.narrow(along, 0, x.shape[along] - 1)], along)
    return sums.flip(along) if reverse else sums


@light("Softmax")
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@light("SafeSoftmax")
def safe_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    """A row of -inf gives zeros, and gets no gradient."""
    return aten._safe_softmax(x, axis)


@light("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return x.log_softmax(axis)


@light("SoftmaxGrad_13")
def softmax_gradient(gradient: Tensor, result: Tensor, *, axis: int = -1) -> Tensor:
    return aten._softmax_backward_data(gradient, result, axis, result.dtype)


@light("LogSoftmaxGrad_13")
def log_softmax_gradient(gradient: Tensor, result: Tensor, *, axis: int = -1) -> Tensor:
    return aten._log_softmax_backward_data(gradient, result, axis, result.dtype)
