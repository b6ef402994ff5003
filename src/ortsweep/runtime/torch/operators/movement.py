"""Operators that rearrange elements. Most give a view."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ortsweep.runtime.torch.operators.registry import light

aten = torch.ops.aten


@light("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@light("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    if 0 in shape and not allowzero:
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return x.reshape(shape)


@light("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))  # `numel` would fix a region's sizes


@light("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes)


@light("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    listed = [axes] if isinstance(axes, int) else axes
    for axis in sorted([axis % (x.ndim + len(listed)) for axis in listed]):
        x = x.unsqueeze(axis)
    return x


@light("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] = ()) -> Tensor:
    return x.permute(list(perm or range(x.ndim - 1, -1, -1)))


@light("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    added = len(shape) - x.ndim
    sizes = [1] * -added + list(shape)
    return x.expand([-1 if size == 1 and axis >= added else size for axis, size in enumerate(sizes)])


@light("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


@light("Concat")
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@light("Split")
def split(
    x: Tensor, sizes: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, wanted: Sequence[bool]
) -> tuple[Tensor, ...]:
    return tuple(x.split(sizes or -(-x.shape[axis] // (num_outputs or len(wanted))), axis))


@light("Slice")
def slice_of(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        if step < 0:  # torch has no negative steps
            last = x.shape[axis] - 1
            start = min(max(start + (last + 1) * (start < 0), 0), last)
            end = min(max(end + (last + 1) * (end < 0), -1), last)
            x, start, end, step = x.flip(axis), last - start, last - end, -step
        x = aten.slice(x, axis, start, end, step)
    return x


def torch_pads(pads: Sequence[int]) -> list[int]:
    """ONNX lists all starts and then all ends. torch lists pairs, from the last axis on."""
    count = len(pads) // 2
    return [pads[axis + side] for axis in range(count - 1, -1, -1) for side in (0, count)]


@light("Pad", accepts=lambda attributes: attributes.get("mode", "constant") == "constant")
def pad(
    x: Tensor,
    pads: list[int],
    value: float | list[float] | None = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    full = [0] * 2 * x.ndim
    for place, axis in enumerate(axes or range(x.ndim)):
        full[axis % x.ndim], full[axis % x.ndim + x.ndim] = pads[place], pads[place + len(pads) // 2]
    (filling,) = (value if isinstance(value, list) else [value]) or [None]
    return torch.constant_pad_nd(x, torch_pads(full), filling or 0)


@light("Trilu")
def triangle(x: Tensor, diagonal: int | list[int] | None = None, *, upper: int = 1) -> Tensor:
    offset = diagonal[0] if isinstance(diagonal, list) else diagonal or 0
    return x.triu(offset) if upper else x.tril(offset)


@light("Joined")
def join(*parts: Tensor, axis: int) -> Tensor:
    """Concat, for a product's operand. Weights that lie end to end need no copy: see `adjacent.py`."""
    return torch.cat(parts, axis)


@light("Diagonal")
def diagonal_matrix(*blocks: Tensor) -> Tensor:
    """A matrix with these blocks of equal width along its diagonal, and zeros elsewhere."""
    width, last = blocks[0].shape[1], len(blocks) - 1
    return torch.cat(
        [torch.constant_pad_nd(x, [place * width, (last - place) * width]) for place, x in enumerate(blocks)]
    )


@light("Parts")
def parts_of(x: Tensor, *, shares: Sequence[int], diagonal: int) -> tuple[Tensor, ...]:
    """A matrix's rows, in parts of these relative sizes. With `diagonal`, only each part's block along the diagonal."""
    parts = x.split([len(x) * share // sum(shares) for share in shares])
    return tuple(part.chunk(len(parts), 1)[place] if diagonal else part for place, part in enumerate(parts))
