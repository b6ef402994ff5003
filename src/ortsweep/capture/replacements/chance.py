"""Random draws, and the kinds of dropout."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ortsweep.capture.draws import choice
from ortsweep.capture.gradients import stopped
from ortsweep.capture.replacements.registry import REPLACEMENTS, replaces
from ortsweep.ir.edit import OPSET

_SELU_SATURATION = -1.7580993408473766


@contextmanager
def bernoulli_kept() -> Iterator[None]:
    """Makes the exporter write ONNX's Bernoulli, in place of a uniform draw and a comparison."""
    torch.onnx.register_custom_op_symbolic("aten::bernoulli", lambda graph, p, *_: graph.op("Bernoulli", p), OPSET)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::bernoulli", OPSET)


def _coins(like: Tensor, p: float | Tensor) -> Tensor:
    return torch.bernoulli(torch.zeros_like(like, dtype=torch.float32) + p).to(like.dtype)


@replaces(Tensor.bernoulli_)
def _fill_with_coins(x: Tensor, p: float | Tensor = 0.5) -> Tensor:
    return x.copy_(_coins(x, p))


@replaces(torch.bernoulli, Tensor.bernoulli)
def _bernoulli(x: Tensor, p: float | None = None) -> Tensor | None:
    return None if p is None else _coins(x, p)


@replaces(Tensor.uniform_)
def _fill_uniformly(x: Tensor, low: float = 0.0, to: float = 1.0) -> Tensor:
    return x.copy_(torch.rand_like(x) * (to - low) + low)


@replaces(Tensor.normal_)
def _fill_normally(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return x.copy_(torch.randn_like(x) * std + mean)


@replaces(torch.normal)
def _normal(mean: Any, std: Any = 1.0, size: Any = None, **_: Any) -> Tensor:
    """PyTorch passes no gradient to the mean or the deviation."""
    mean, std = stopped(mean), stopped(std)
    return mean + std * (torch.randn(size) if size is not None else torch.randn_like(mean + std))


def _one_for_each_channel(x: Tensor, spatial_axes: int) -> Tensor:
    return x.new_ones([*x.shape[: x.ndim - spatial_axes], *[1] * spatial_axes])


def _channel_dropout(axes: int, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or not p:
        return x
    spatial_axes = x.ndim - 2 if axes == 2 else axes  # dropout2d alone always takes the first axis for the batch
    kept = functional.dropout(_one_for_each_channel(x, spatial_axes), p)
    return x.mul_(kept) if inplace else x * kept


for _axes, _function in enumerate((functional.dropout1d, functional.dropout2d, functional.dropout3d), 1):
    REPLACEMENTS[_function] = functools.partial(_channel_dropout, _axes)


def _alpha_dropout(by_channel: bool, x: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Any:
    if not training or not p:
        return x
    kept = _coins(_one_for_each_channel(x, x.ndim - 2) if by_channel else x, 1 - p)
    scale = ((1 - p) * (1 + p * _SELU_SATURATION**2)) ** -0.5
    return scale * (x * kept + _SELU_SATURATION * (1 - kept - p))


REPLACEMENTS[functional.alpha_dropout] = functools.partial(_alpha_dropout, False)
REPLACEMENTS[functional.feature_alpha_dropout] = functools.partial(_alpha_dropout, True)


@replaces(Tensor.exponential_)
def _fill_exponentially(x: Tensor, lambd: float = 1.0) -> Tensor:
    return x.copy_(-torch.rand_like(x).log() / lambd)


@replaces(functional.gumbel_softmax)
def _gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 0, dim: int = -1) -> Tensor:
    soft = ((logits - (-torch.rand_like(logits).log()).log()) / tau).softmax(dim)
    if not hard:
        return soft
    places = torch.ones_like(soft, dtype=torch.long).cumsum(dim) - 1
    return (places == soft.argmax(dim, keepdim=True)).to(soft.dtype) - stopped(soft) + soft


@replaces(functional.rrelu)
def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False) -> Any:
    slope = lower + (upper - lower) * (torch.rand_like(x) if training else 0.5)
    factor = torch.where(x > 0, 1.0, slope)
    return x.mul_(factor) if inplace else x * factor


@replaces(torch.multinomial, Tensor.multinomial)
def _choose_one(shares: Tensor, num_samples: int, *_: Any, **__: Any) -> Tensor | None:
    return choice(stopped(shares), torch.rand_like(shares[..., :1])) if num_samples == 1 else None
