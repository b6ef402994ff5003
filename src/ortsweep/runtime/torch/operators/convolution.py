"""Convolutions and max-pooling, and their gradients. torch pads both ends of an axis alike, and ONNX need not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ortsweep.runtime.torch.operators.movement import torch_pads
from ortsweep.runtime.torch.operators.registry import NARROW, operator

aten = torch.ops.aten


def _is_explicit(attributes: dict[str, Any]) -> bool:
    """The compiler spells the others out."""
    return attributes.get("auto_pad", "NOTSET") == "NOTSET" and all(
        map(attributes.get, ("pads", "strides", "dilations"))
    )


def _shared_and_rest(pads: Sequence[int]) -> tuple[list[int], list[int]]:
    """The padding that both ends of each axis have, and what is left, in torch's order."""
    count = len(pads) // 2
    shared = [min(pads[axis], pads[axis + count]) for axis in range(count)]
    return shared, torch_pads([size - shared[place % count] for place, size in enumerate(pads)])


def _padded(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    """Negative sizes crop."""
    return torch.constant_pad_nd(x, pads, value) if any(pads) else x


def _for_tensor_cores(x: Tensor) -> Tensor:
    """They work with the channels last. Later operators keep that order, so most calls copy nothing.

    A CPU would gain from it too, but its BatchNorm is a hundred times less accurate in that order.
    """
    is_for_them = x.is_cuda and x.dtype in NARROW and x.ndim == 4
    return (
        x.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
        if is_for_them and x.stride(1) != 1
        else x
    )


@operator("Conv", accepts=_is_explicit)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Tensor:
    shared, rest = _shared_and_rest(pads)
    x = _for_tensor_cores(_padded(x, rest))
    return torch.convolution(x, weight, bias, strides, shared, dilations, False, [0] * len(shared), group)


@operator("ConvGrad", accepts=_is_explicit)
def convolution_gradient(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor, Tensor]:
    shared, rest = _shared_and_rest(pads)
    operands = _for_tensor_cores(gradient), _for_tensor_cores(_padded(x, rest)), weight, weight.shape[:1]
    of_input, of_weight, of_bias = aten.convolution_backward(
        *operands, strides, shared, dilations, False, [0] * len(shared), group, [*wanted, False, False][:3]
    )
    return _padded(of_input, [-size for size in rest]) if wanted[0] else None, of_weight, of_bias


def _transposed_geometry(pads: Sequence[int], extra: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """torch's padding and output padding, and what is then cropped from the result."""
    shared, rest = _shared_and_rest(pads)
    return shared, list(extra or [0] * len(shared)), rest


@operator("ConvTranspose", accepts=_is_explicit)
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    output_padding: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Tensor:
    shared, extra, cropped = _transposed_geometry(pads, output_padding)
    result = torch.convolution(_for_tensor_cores(x), weight, bias, strides, shared, dilations, True, extra, group)
    return _padded(result, [-size for size in cropped])


@operator("ConvTransposeGrad", accepts=_is_explicit)
def transposed_convolution_gradient(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    pads: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    output_padding: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    shared, extra, cropped = _transposed_geometry(pads, output_padding)
    operands = _for_tensor_cores(_padded(gradient, cropped)), _for_tensor_cores(x), weight, gradient.shape[1:2]
    return aten.convolution_backward(
        *operands, strides, shared, dilations, True, extra, group, [*wanted, False, False][:3]
    )


def _pooling_pads(
    sizes: Sequence[int],
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    ceil_mode: int,
) -> list[int]:
    """Explicit pads with which rounding down gives the same windows."""
    before, after = [], []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        reach = (window[axis] - 1) * dilations[axis] + 1
        start, end = (pads[axis], pads[axis + len(sizes)]) if pads else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max((-(-size // stride) - 1) * stride + reach - size, 0)
            start = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            end = total - start
        elif ceil_mode:
            end += -(size + start + end - reach) % stride
        before.append(start)
        after.append(end)
    return before + after


@operator("MaxPool", accepts=lambda attributes: not attributes.get("storage_order"))
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> tuple[Tensor, Tensor]:
    """Any window. The indices are ONNX's, into the whole flattened input."""
    count = len(kernel_shape)
    strides, dilations = strides or [1] * count, dilations or [1] * count
    padding = torch_pads(_pooling_pads(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode))
    pool = getattr(aten, f"max_pool{count}d_with_indices")
    result, chosen = pool(_padded(x, padding, -torch.inf), kernel_shape, strides, [0] * count, dilations)
    places = _padded(torch.arange(x.numel(), device=x.device).view(x.shape), padding)
    return result, places.flatten(2).gather(2, chosen.flatten(2)).view(chosen.shape)


@operator("ImagePool")
def image_pool(
    x: Tensor, *, window: Sequence[int], strides: Sequence[int], pads: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Max-pooling as torch has it, with indices for `ImagePoolGrad` alone."""
    return aten.max_pool2d_with_indices(x, window, strides, pads)


@operator("ImagePoolGrad")
def image_pool_gradient(
    gradient: Tensor,
    chosen: Tensor,
    shape: list[int],
    *,
    window: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
) -> Tensor:
    """The kernel reads only the shape and the order of its input, so the real one need not be kept."""
    order = torch.channels_last if chosen.stride(1) == 1 else torch.contiguous_format
    like_input = torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=order)
    return aten.max_pool2d_with_indices_backward(gradient, like_input, window, strides, pads, [1, 1], False, chosen)
