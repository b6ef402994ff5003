"""Operators that work element by element, their gradients, and dropout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ortsweep.runtime.torch.operators.registry import DTYPES, cheap, is_traced, operator

aten = torch.ops.aten


def _unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    def apply(x: Tensor) -> Tensor:
        return function(x)

    apply.__name__ = name.lower()
    cheap(name)(apply)


def _binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    def apply(a: Tensor, b: Tensor) -> Tensor:
        return function(a, b)

    apply.__name__ = name.lower()
    cheap(name)(apply)


for _name in [
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Floor", "IsNaN"),
    *("Log", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"),
]:
    _unary(_name, getattr(torch, _name.lower()))
for _name in ("Softplus", "Softsign"):
    _unary(_name, getattr(functional, _name.lower()))
_unary("Not", torch.logical_not)
_unary("BitwiseNot", torch.bitwise_not)
for _name in ("And", "Or", "Xor"):
    _binary(_name, getattr(torch, f"logical_{_name.lower()}"))
    _binary(f"Bitwise{_name}", getattr(torch, f"bitwise_{_name.lower()}"))
for _name, _short in {
    "Equal": "eq",
    "Less": "lt",
    "Greater": "gt",
    "LessOrEqual": "le",
    "GreaterOrEqual": "ge",
}.items():
    _binary(_name, getattr(torch, _short))


@cheap("Detach")
def detach(x: Tensor) -> Tensor:
    return x.detach()


@cheap("Add")
def add(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    return torch.add(a, b, out=out)


@cheap("AddNarrow")
def add_narrow(wide: Tensor, narrow: Tensor) -> Tensor:
    """A float32 sum that needs no widened copy. torch lets a tensor without axes take the other's type."""
    return wide + (narrow if wide.ndim else narrow.float())


@cheap("Sub")
def subtract(a: Tensor, b: Tensor | float) -> Tensor:
    return a - b


@cheap("Mul")
def multiply(a: Tensor, b: Tensor | float) -> Tensor:
    return a * b


@cheap("Div")
def divide(a: Tensor, b: Tensor | float) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@cheap("Pow")
def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    return torch.pow(base, exponent).to(base.dtype)


@cheap("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@cheap("Max")
def maximum(*operands: Tensor) -> Tensor:
    return functools.reduce(torch.maximum, operands)


@cheap("Min")
def minimum(*operands: Tensor) -> Tensor:
    return functools.reduce(torch.minimum, operands)


@cheap("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else torch.clamp(x, low, high)


@cheap("Where")
def where(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition, chosen, other)


@cheap("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@cheap("Cast", accepts=lambda attributes: attributes["to"] in DTYPES)
def cast(x: Tensor, *, to: int, saturate: int = 1, out: Tensor | None = None) -> Tensor:
    """`saturate` concerns only 8-bit floats."""
    return x.to(DTYPES[to]) if out is None else out.copy_(x)


@cheap("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@cheap("GeluGrad")
def gelu_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    return aten.gelu_backward(gradient, x)


@cheap("FastGeluGrad")
def tanh_gelu_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    return aten.gelu_backward(gradient, x, approximate="tanh")


@cheap("QuickGelu")
def swish(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@cheap("QuickGeluGrad")
def swish_gradient(gradient: Tensor, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return aten.silu_backward(gradient, x if alpha == 1 else x * alpha)


@cheap("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@cheap("ReluGrad")
def relu_gradient(gradient: Tensor, result: Tensor) -> Tensor:
    return aten.threshold_backward(gradient, result, 0)


@cheap("SigmoidGrad")
def sigmoid_gradient(gradient: Tensor, result: Tensor) -> Tensor:
    return aten.sigmoid_backward(gradient, result)


@cheap("TanhGrad")
def tanh_gradient(gradient: Tensor, result: Tensor) -> Tensor:
    return aten.tanh_backward(gradient, result)


@cheap("DropoutMask")
def dropout_mask(
    elements: Tensor, keys: Tensor, threshold: int, places: Tensor | None = None, length: Sequence[int] = ()
) -> Tensor:
    """Which elements stay, by the generator of compiler/frontend/dropout.py.

    With `places`, those of the tokens that lie there among rows of `length` positions.
    """
    if places is not None:
        own = elements.reshape(length[0], -1).index_select(0, places % length[0])
        return own * keys.index_select(0, places // length[0]).unsqueeze(1) < threshold
    return elements * keys.view(1, -1, 1) < threshold


@cheap("Masked")
def masked(x: Tensor, kept: Tensor, factor: float) -> Tensor:
    kept = kept.reshape(x.shape)
    if x.is_cuda or is_traced():
        return aten.native_dropout_backward(x, kept, factor)
    # On a CPU that is three passes, and booleans convert several times slower than bytes.
    ones = kept.view(torch.uint8).to(x.dtype)
    return torch.addcmul(x.new_zeros(()), x, ones, value=factor, out=ones)


def _is_float32(attributes: dict[str, Any]) -> bool:
    return DTYPES.get(attributes.get("dtype", 1)) == torch.float32


@operator("RandomNormalLike", accepts=_is_float32)
def random_normal(x: Tensor, *, mean: float = 0.0, scale: float = 1.0, dtype: int = 1) -> Tensor:
    return torch.randn(x.shape, device=x.device) * scale + mean


@operator("RandomUniformLike", accepts=_is_float32)
def random_uniform(x: Tensor, *, low: float = 0.0, high: float = 1.0, dtype: int = 1) -> Tensor:
    return torch.rand(x.shape, device=x.device) * (high - low) + low


@operator("Bernoulli", accepts=_is_float32)
def bernoulli(probability: Tensor, *, dtype: int = 1) -> Tensor:
    return torch.bernoulli(probability).float()
