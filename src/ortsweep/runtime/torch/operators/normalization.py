"""LayerNorm, RMSNorm and BatchNorm, and their gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ortsweep.runtime.torch.operators.registry import is_traced, light

aten = torch.ops.aten


def _three(wanted: Sequence[bool]) -> list[bool]:
    return [*wanted, False, False][:3]


@light("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """The statistics are always summed in float32, which is all that `stash_type` can ask for."""
    shape = x.shape[axis:]
    return torch.native_layer_norm(x, shape, scale.expand(shape), None if bias is None else bias.expand(shape), epsilon)


@light("LayerNormalizationGrad")
def layer_norm_gradient(
    gradient: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    inverse: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """`inverse` includes `epsilon` already. The kernel takes a bias only for its shape."""
    return aten.native_layer_norm_backward(gradient, x, x.shape[axis:], mean, inverse, scale, scale, _three(wanted))


def _has_fused_rms_norm(x: Tensor) -> bool:
    return x.is_cuda and not is_traced()


@light("RmsNorm")
def rms_norm(x: Tensor, scale: Tensor, *, epsilon: float) -> tuple[Tensor, Tensor]:
    """Along the last axis. Also returns the inverse of each row's root mean square."""
    if _has_fused_rms_norm(x):
        return aten._fused_rms_norm(x, x.shape[-1:], scale, epsilon)
    inverse = torch.rsqrt(x.square().mean(-1, True) + epsilon)
    return (x * inverse).mul_(scale), inverse


@light("RmsNormGrad")
def rms_norm_gradient(
    gradient: Tensor, x: Tensor, scale: Tensor, inverse: Tensor, *, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor | None]:
    if _has_fused_rms_norm(x):
        return aten._fused_rms_norm_backward(gradient, x, x.shape[-1:], inverse, scale, list(wanted))
    normalized = x * inverse
    product = (gradient * normalized).reshape(-1, len(scale))
    along = (product * scale).mean(-1).view(inverse.shape)
    of_input = (gradient * scale).addcmul_(normalized, along, value=-1).mul_(inverse)
    return of_input, product.sum(0) if wanted[1] else None


@light("BatchNormalization", accepts=lambda attributes: not attributes.get("training_mode"))
def batch_norm_in_evaluation(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    return torch.nn.functional.batch_norm(x, mean, variance, scale, bias, False, momentum, epsilon)


@light("BatchNormInternal")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 1,
) -> tuple[Tensor, ...]:
    """ONNX averages the biased variance and torch the unbiased one, so the kernel's own averages are not used."""
    result, mean, inverse = aten._native_batch_norm_legit(x, scale, bias, True, 0.0, epsilon)
    variance = (inverse.pow(-2) - epsilon).clamp_min(0)
    return result, mean.lerp(running_mean, momentum), variance.lerp(running_variance, momentum), mean, inverse


@light("BatchNormalizationGrad")
def batch_norm_gradient(
    gradient: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    inverse: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 1,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    return aten.native_batch_norm_backward(gradient, x, scale, None, None, mean, inverse, True, epsilon, _three(wanted))
