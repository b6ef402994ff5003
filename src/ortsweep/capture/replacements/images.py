"""Pooling and sampling of images."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ortsweep.capture.gradients import straight_through, untraced
from ortsweep.capture.replacements.registry import replaces


@replaces(functional.adaptive_avg_pool1d)
def _adaptive_average_of_rows(x: Tensor, output_size: Any) -> Tensor | None:
    return _adaptive_average(x, output_size, 1)


@replaces(functional.adaptive_avg_pool2d)
def _adaptive_average_of_images(x: Tensor, output_size: Any) -> Tensor | None:
    return _adaptive_average(x, output_size, 2)


@replaces(functional.adaptive_avg_pool3d)
def _adaptive_average_of_volumes(x: Tensor, output_size: Any) -> Tensor | None:
    return _adaptive_average(x, output_size, 3)


def _adaptive_average(x: Tensor, output_size: Any, axes: int) -> Tensor | None:
    """The exporter's own needs sizes that divide, and that it can see. This is one matrix for each axis."""
    sizes = list(output_size) if isinstance(output_size, Sequence) else [output_size] * axes
    if all(size == 1 for size in sizes):
        return None
    for axis, size in enumerate(sizes, -axes):
        old = int(x.shape[axis])
        windows = _windows(old, int(size or old))
        matrix = torch.tensor([[(row in window) / len(window) for window in windows] for row in range(old)])
        x = (x.transpose(axis, -1) @ matrix).transpose(axis, -1)
    return x


def _windows(old: int, new: int) -> list[range]:
    return [range(place * old // new, -(-(place + 1) * old // new)) for place in range(new)]


@replaces(functional.adaptive_max_pool1d)
def _adaptive_maximum_of_rows(x: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
    return None if return_indices else _adaptive_maximum(x, output_size, 1)


@replaces(functional.adaptive_max_pool2d)
def _adaptive_maximum_of_images(x: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
    return None if return_indices else _adaptive_maximum(x, output_size, 2)


def _adaptive_maximum(x: Tensor, output_size: Any, axes: int) -> Tensor:
    """The last axis goes first, so that of equal values the same one wins as in PyTorch."""
    sizes = list(output_size) if isinstance(output_size, Sequence) else [output_size] * axes
    for axis, size in reversed(list(enumerate(sizes, x.ndim - axes))):
        windows = _windows(int(x.shape[axis]), int(size or x.shape[axis]))
        parts = [x] if size == 1 else [x.narrow(axis, window.start, len(window)) for window in windows]
        x = torch.cat([part.gather(axis, part.argmax(axis, keepdim=True)) for part in parts], axis)
    return x


@replaces(functional.max_unpool2d)
def _unpool(x: Tensor, indices: Tensor, kernel_size: Any, **options: Any) -> Tensor:
    steps, pads = (np.broadcast_to(each, 2) for each in (options["stride"] or kernel_size, options["padding"]))
    natural = (np.array([int(size) for size in x.shape[-2:]]) - 1) * steps - 2 * pads + kernel_size
    height, width = (int(size) for size in (options["output_size"] or natural)[-2:])
    places = indices.flatten(-2)
    empty = x.new_zeros([*x.shape[:-2], height * width])
    # Windows that overlap may name one place several times. Each then gets the whole gradient, as in PyTorch.
    sums, counts = (empty.scatter_add(-1, places, each.flatten(-2)) for each in (x, torch.ones_like(x)))
    return straight_through(sums, sums / counts.clamp(min=1)).view(*x.shape[:-2], height, width)


@replaces(functional.avg_pool2d)
def _average_with_divisor(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    """The exporter's own ignores the divisor."""
    if divisor_override is None or ceil_mode:
        return None
    area = int(np.broadcast_to(kernel_size, 2).prod())
    return functional.avg_pool2d(x, kernel_size, stride, padding) * (area / divisor_override)


@replaces(functional.interpolate)
def _interpolate(x: Tensor, size: Any = None, scale_factor: Any = None, **options: Any) -> Tensor | None:
    """The modes that the exporter lacks are one matrix for each axis: what PyTorch makes of the unit vectors."""
    if options["mode"] not in ("area", "nearest-exact") and not options["antialias"]:
        return None
    given, axes = scale_factor if size is None else size, x.ndim - 2
    for axis, wanted in enumerate(given if isinstance(given, Sequence) else [given] * axes, 2):
        old, target = int(x.shape[axis]), [*[1] * (axes - 1), float(wanted) if size is None else int(wanted)]
        with untraced():
            units = torch.eye(old).view(old, *[1] * axes, old)
            sizes: Any = {"scale_factor" if size is None else "size": target}
            matrix = functional.interpolate(units, **sizes, **options).flatten(1).tolist()
        x = (x.transpose(axis, -1) @ torch.tensor(matrix)).transpose(axis, -1)
    return x


@replaces(functional.affine_grid)
def _affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Tensor:
    sizes = [int(each) for each in size[2:]]

    def coordinate(place: int, count: int) -> float:
        return (2 * place + 1 - count) / (max(count - 1, 1) if align_corners else count)

    places = itertools.product(*map(range, sizes))
    points = torch.tensor([[*reversed(list(map(coordinate, place, sizes))), 1.0] for place in places])
    return (points @ theta.transpose(1, 2)).reshape(-1, *sizes, len(sizes))


@replaces(functional.grid_sample)
def _grid_sample(
    x: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor | None:
    """ONNX's GridSample has no gradient. This gathers the corners around each point, and weighs them."""
    if mode == "bicubic":
        return None
    channels, *sizes = (int(size) for size in x.shape[1:])
    points, neighbours = grid.flatten(1, -2), []
    for axis, size in enumerate(sizes):
        given = points[:, :, len(sizes) - 1 - axis]
        place = _within(
            (given + 1) / 2 * (size - 1) if align_corners else ((given + 1) * size - 1) / 2,
            size,
            padding_mode,
            bool(align_corners),
        )
        low = place.round() if mode == "nearest" else place.floor()
        sides = [(low, 1.0)] if mode == "nearest" else [(low, 1 - (place - low)), (low + 1, place - low)]
        neighbours.append(
            [(at.clamp(0, size - 1).long(), share * ((at >= 0) & (at < size)).float()) for at, share in sides]
        )

    result: Any = 0
    for corner in itertools.product(*neighbours):
        (index, weight), *others = corner
        for (at, share), size in zip(others, sizes[1:], strict=True):
            index, weight = index * size + at, weight * share
        result = result + x.flatten(2).gather(2, index.unsqueeze(1).expand(-1, channels, -1)) * weight.unsqueeze(1)
    return result.reshape(-1, channels, *(int(size) for size in grid.shape[1:-1]))


def _within(place: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "reflection":
        edge, span = (0.0, max(size - 1, 1)) if align_corners else (-0.5, size)
        place = place - edge
        place = edge + (place - 2 * span * (place / (2 * span)).round()).abs()
    return place if padding_mode == "zeros" else place.clamp(0, size - 1)


@replaces(functional.fold)
def _fold(x: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    """ONNX's Col2Im has no gradient. A transposed convolution puts each element of a window in its place as well."""
    if x.ndim != 3:
        return None
    pairs = [
        [int(n) for n in v] if isinstance(v, Sequence) else [int(v)] * 2
        for v in (output_size, kernel_size, dilation, padding, stride)
    ]
    sizes, kernel, dilations, pads, strides = pairs
    counts, rests = zip(
        *(divmod(n + 2 * p - d * (k - 1) - 1, s) for n, k, d, p, s in zip(*pairs, strict=True)), strict=True
    )
    area = kernel[0] * kernel[1]
    windows = x.reshape(-1, area, counts[0] + 1, counts[1] + 1)
    images = functional.conv_transpose2d(
        windows, torch.eye(area).view(area, 1, *kernel), None, strides, pads, rests, 1, dilations
    )
    return images.reshape(-1, int(x.shape[1]) // area, *sizes)
