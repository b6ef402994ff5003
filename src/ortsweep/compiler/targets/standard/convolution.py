"""Gradients of convolutions, as convolutions."""

from typing import Any

import numpy as np

from ortsweep.ir.edit import Nodes
from ortsweep.ir.rewrite import Op, Rewrites

REWRITES = Rewrites()


def geometry(op: Op) -> dict[str, Any]:
    """Returns the attributes that a convolution shares with its gradients."""
    return {key: op.get(key) for key in ("kernel_shape", "strides", "dilations", "pads", "group")}


@REWRITES.of("ConvGrad")
def _convolution(op: Op, n: Nodes) -> list[str]:
    gradient, x, _ = op.inputs
    return [input_gradient(op, n), _weight_gradient(op, n, x, gradient), bias_gradient(op, n)]


@REWRITES.of("ConvTransposeGrad")
def _transposed_convolution(op: Op, n: Nodes) -> list[str]:
    gradient, x, weight = op.inputs
    rank = len(op.shape(1))
    of_input = n.Slice(
        n.Conv(gradient, weight, **geometry(op)), [0] * (rank - 2), op.fixed(op.shape(1)[2:]), list(range(2, rank))
    )
    return [of_input, _weight_gradient(op, n, gradient, x), bias_gradient(op, n)]


def bias_gradient(op: Op, n: Nodes) -> str:
    """Adds the nodes that sum a ConvGrad's incoming gradient over all axes but the channels."""
    return n.ReduceSum(op.x, [0, *range(2, len(op.shape(1)))], keepdims=0)


def input_gradient(op: Op, n: Nodes) -> str:
    """Adds the nodes that compute a ConvGrad's gradient of the input."""
    gradient, _, weight = op.inputs
    given = geometry(op)
    strides, pads = np.array(given["strides"]), np.reshape(given["pads"], (2, -1))
    reach = (np.array(given["kernel_shape"]) - 1) * given["dilations"]
    if (strides > 1).any() or (pads > reach).any():
        sizes = np.array(op.fixed(op.shape(1)[2:])) if (strides > 1).any() else 0
        unused = (sizes + pads.sum(0) - reach - 1) % strides
        return n.ConvTranspose(gradient, weight, output_padding=unused.tolist(), **given)
    # With unit strides it is a plain convolution with the mirrored kernel, for which there are faster kernels.
    outputs, inputs, *kernel = op.fixed(op.shape(2))
    grouped = n.Reshape(weight, [given["group"], outputs // given["group"], inputs, -1])
    mirrored = n.Gather(n.Transpose(grouped, perm=[0, 2, 1, 3]), np.arange(np.prod(kernel))[::-1].copy(), axis=3)
    swapped = n.Reshape(mirrored, [given["group"] * inputs, -1, *kernel])
    return n.Conv(gradient, swapped, **given | {"pads": (reach - pads).ravel().tolist()})


def _weight_gradient(op: Op, n: Nodes, image: str, response: str) -> str:
    """Slides `response` over `image`, with the batch as the channels that are summed over."""
    given, (_, channels, *kernel) = geometry(op), op.fixed(op.shape(2))
    spatial = list(range(2, len(kernel) + 2))
    sizes = n.Shape(image, start=2)
    split = n.Reshape(image, n.Concat([-1, given["group"], channels], sizes, axis=0))
    grouped = n.Transpose(split, perm=[2, 1, 0, *(axis + 1 for axis in spatial)])
    by_channel = n.Reshape(grouped, n.Concat([channels, -1], sizes, axis=0))
    swap = [1, 0, *spatial]
    sliding = {
        "strides": given["dilations"],
        "dilations": given["strides"],
        "pads": given["pads"],
        "group": given["group"],
    }
    result = n.Conv(by_channel, n.Transpose(response, perm=swap), **sliding)
    return n.Transpose(n.Slice(result, [0] * len(kernel), kernel, spatial), perm=swap)
