"""Rewrites that put a native kernel in the place of one operator, or of two neighbours."""

import math
from functools import partial

import numpy as np

from ortsweep.compiler.fusions.fusion import ABSENT, kernel
from ortsweep.compiler.targets.standard.convolution import bias_gradient, input_gradient
from ortsweep.compiler.targets.standard.normalization import moving_averages
from ortsweep.ir.dims import RANK, elements_per_sample, is_fixed, symbols_in
from ortsweep.ir.edit import Nodes, attribute
from ortsweep.ir.links import Links
from ortsweep.ir.rewrite import Op, Rewrite, Rewrites

REWRITES = Rewrites()
_LARGEST_TABLE = 1 << 22
_NARROWEST_PRODUCT = 16  # ONNX Runtime has better kernels for results of few rows or columns
_SMALLEST_PLANE = 8  # below this, BatchNorm's loops over one channel are too short for vectors


def kernel_rewrites(links: Links) -> dict[str, Rewrite]:
    """Returns the rewrite to a native kernel for each operator that has one."""
    of_neighbours = {
        "Add": _sum,
        "BatchNormInternal": _batch_norm,
        "BatchNormalizationGrad": _batch_norm_grad,
        "ConvGrad": _convolution,
        "LogSoftmaxGrad_13": _cross_entropy,
        "Relu": _rectified_already,
    }
    return REWRITES | {operator: partial(rewrite, links) for operator, rewrite in of_neighbours.items()}


_ELEMENTWISE = {"GeluGrad": "ExactGeluGrad", "FastGeluGrad": "TanhGeluGrad", "ReluGrad": "RectifierGrad"}


@REWRITES.of(*_ELEMENTWISE)
def _elementwise(op: Op, n: Nodes) -> list[str]:
    return kernel(n, _ELEMENTWISE[op.type], 1, *op.inputs)


@REWRITES.of("Gelu", "FastGelu")
def _gelu(op: Op, n: Nodes) -> list[str]:
    is_exact = op.type == "Gelu" and op.get("approximate", "none") == "none"
    return kernel(n, "ExactGelu" if is_exact else "TanhGelu", 1, op.x)


def is_on_last_axis(op: Op, slot: int) -> bool:
    """Whether the node's `axis` is the last one of its input number `slot`."""
    return op.axis(-1, slot) == len(op.shape(slot)) - 1


@REWRITES.of("SoftmaxGrad_13")
def _softmax(op: Op, n: Nodes) -> list[str] | None:
    return kernel(n, "RowSoftmaxGrad", 1, *op.inputs) if is_on_last_axis(op, 1) else None


def _cross_entropy(links: Links, op: Op, n: Nodes) -> list[str] | None:
    choice = links.producer(op.x, "GatherElementsGrad")
    if choice is None or len(op.shape(1)) != 2 or not is_on_last_axis(op, 1) or attribute(choice, "axis", 0) != 1:
        return None
    gradient, _, labels = choice.input
    known = op.facts.get(labels)
    fits = known and known.dtype == np.int64 and known.shape == (op.shape(1)[0], 1)
    return kernel(n, "CrossEntropyGrad", 1, gradient, labels, op.inputs[1]) if fits else None


@REWRITES.of("LayerNormalization")
def _layer_norm(op: Op, n: Nodes) -> list[str] | None:
    weights = [op.facts.get(name) for name in op.inputs[1:] if name]
    if not is_on_last_axis(op, 0) or any(not each or each.shape != op.shape()[-1:] for each in weights):
        return None
    if op.facts[op.x].dtype != np.float32:
        return None
    bias = op.input(2) or np.zeros(op.fixed(op.shape(1)), np.float32)
    return kernel(n, "LayerNorm", 3, *op.inputs[:2], bias, op.real("epsilon", 1e-5))


@REWRITES.of("LayerNormalizationGrad")
def _layer_norm_grad(op: Op, n: Nodes) -> list[str] | None:
    if not is_on_last_axis(op, 1) or op.inputs[2] not in op.facts or op.shape(2) != op.shape(1)[-1:]:
        return None
    return kernel(n, "LayerNormGrad", 3, *op.inputs)


def _has_planes(op: Op, slot: int) -> bool:
    return is_fixed(op.shape(slot)[2:]) and (math.prod(op.fixed(op.shape(slot)[2:])) >= _SMALLEST_PLANE)


def _is_only_rectified(links: Links, tensor: str) -> bool:
    """ReluGrad needs only the sign of its second input, which the rectified tensor has too."""
    operators = {node.op_type for node in links.consumers(tensor)}
    return "Relu" in operators and operators <= {"Relu", "ReluGrad"} and tensor not in links.outputs


def _batch_norm(links: Links, op: Op, n: Nodes) -> list[str] | None:
    if not _has_planes(op, 0):
        return None
    floor = np.float32(0 if _is_only_rectified(links, op.node.output[0]) else -np.inf)
    result, mean, variance, inverse = kernel(n, "BatchNorm", 4, *op.inputs[:3], op.real("epsilon", 1e-5), floor)
    return [result, *moving_averages(op, n, op.inputs[3:], [mean, variance]), mean, inverse]


def _rectified_already(links: Links, op: Op, n: Nodes) -> str | None:
    norm = links.producer(op.x, "BatchNormInternal")
    is_fused = norm is not None and _has_planes(Op(norm, op.facts), 0) and _is_only_rectified(links, op.x)
    return n.Identity(op.x) if is_fused else None


def _batch_norm_grad(links: Links, op: Op, n: Nodes) -> list[str] | None:
    if not _has_planes(op, 1):
        return None
    relu = links.producer(op.x, "ReluGrad")
    gradient, rectified = relu.input if relu else (op.x, ABSENT)
    return kernel(n, "BatchNormGrad", 3, gradient, *op.inputs[1:], rectified)


@REWRITES.of("ReduceSum")
def _bias(op: Op, n: Nodes) -> list[str] | None:
    known, axes = op.facts.get(op.x), op.constant(1)
    if not known or known.dtype != np.float32 or len(known.shape) != 2 or axes is None or axes.tolist() != [0]:
        return None
    return None if op.get("keepdims", 1) else kernel(n, "SumOfRows", 1, op.x)


@REWRITES.of("GatherGrad")
def _embedding(op: Op, n: Nodes) -> list[str] | None:
    shape, indices, gradient = op.inputs
    known = op.facts.get(indices)
    is_lookup = op.get("axis", 0) == 0 and known and known.dtype == np.int64
    return kernel(n, "EmbeddingGrad", 1, shape, indices, gradient, ABSENT) if is_lookup else None


def _sum(links: Links, op: Op, n: Nodes) -> str | None:
    return _tied_embedding(links, op, n) or _product_with_addend(links, op, n)


def _product_with_addend(links: Links, op: Op, n: Nodes) -> str | None:
    """A product adds the other term while it writes its result. Of two, the larger hides that best."""
    known = [op.facts.get(name) for name in op.inputs]
    if op.inputs[0] == op.inputs[1] or not known[0] or not known[1] or known[0].shape != known[1].shape:
        return None
    choices = []
    for own, other in (op.inputs, op.inputs[::-1]):
        reshape = links.producer(own, "Reshape")
        gemm = links.producer(result := reshape.input[0] if reshape else own, "Gemm")
        is_alone = links.only_consumer(own, "Add") and links.only_consumer(result, "Add", "Reshape")
        if gemm and is_alone and len(gemm.input) == 2 and _is_native(product := Op(gemm, op.facts)):
            weight = op.facts.get(gemm.input[1])
            if weight and set(symbols_in(weight.shape)) <= {RANK}:
                choices.append((elements_per_sample(weight.shape), product, reshape, other))
    if not choices:
        return None
    _, product, reshape, other = max(choices, key=lambda each: each[0])
    addend = n.Reshape(other, [-1, product.output_shape[1]]) if reshape else other
    (total,) = _multiply(product, n, addend)
    return n.Reshape(total, reshape.input[1]) if reshape else total


def _tied_embedding(links: Links, op: Op, n: Nodes) -> str | None:
    """Adds the rows to the gradient from the table's other use, and not to a second table of zeros."""
    for own, other in (op.inputs, op.inputs[::-1]):
        lookup = links.producer(own, "GatherGrad")
        is_whole = own in op.facts and other in op.facts and op.facts[own].shape == op.facts[other].shape
        is_alone = own != other and links.only_consumer(own, "Add")
        if lookup and is_whole and is_alone and _embedding(Op(lookup, op.facts), n):
            n.made[-1].input.append(other)
            return n.made[-1].output[0]
    return None


@REWRITES.of("Gemm")
def _product(op: Op, n: Nodes) -> list[str] | None:
    return _multiply(op, n, op.input(2)) if _is_native(op) else None


def _is_native(gemm: Op) -> bool:
    known, addend = gemm.facts.get(gemm.node.output[0]), gemm.input(2)
    if not known or known.dtype != np.float32 or gemm.get("alpha", 1) != 1:
        return False
    if addend and (gemm.get("beta", 1) != 1 or addend not in gemm.facts or gemm.shape(2) != known.shape[1:]):
        return False
    return not any(size < _NARROWEST_PRODUCT if isinstance(size, int) else RANK in size.symbols for size in known.shape)


def _multiply(gemm: Op, n: Nodes, addend: str) -> list[str]:
    transposes = [gemm.get("transA", 0), gemm.get("transB", 0)]
    return kernel(n, "MatrixProduct", 1, *gemm.inputs[:2], transposes, *filter(None, [addend]))


def _window_table(op: Op, image: str, response: str) -> np.ndarray | None:
    """The table of csrc/windows.h, with -1 for padding. None if it cannot be had, or is too large."""
    if image not in op.facts or response not in op.facts:
        return None
    sizes, results = op.facts[image].shape[2:], op.facts[response].shape[2:]
    if not is_fixed(sizes + results) or op.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    shape, rank = [*op.get("kernel_shape"), *op.fixed(results)], len(sizes)
    if math.prod(shape) > _LARGEST_TABLE:
        return None
    grid = np.indices(shape, sparse=True)
    strides, dilations = (op.get(key, [1] * rank) for key in ("strides", "dilations"))
    places, is_inside = np.int64(0), np.True_
    for axis, size in enumerate(op.fixed(sizes)):
        along = grid[axis] * dilations[axis] + grid[rank + axis] * strides[axis] - op.get("pads", [0] * rank)[axis]
        places, is_inside = places * size + along, is_inside & (along >= 0) & (along < size)
    return np.where(is_inside, places, -1).astype(np.int32)


@REWRITES.of("MaxPool")
def _max_pool(op: Op, n: Nodes) -> list[str] | None:
    table = _window_table(op, op.x, op.node.output[0]) if op.wants(1) and not op.get("storage_order") else None
    if table is None or op.facts[op.x].dtype != np.float32:
        return None
    # Of equal values the first wins, so padding stands for the window's first place that is inside.
    window = tuple(range(table.ndim // 2))
    first = np.where(table < 0, table.max(), table).min(window)
    return kernel(n, "Pool", 2, op.x, np.where(table < 0, first, table)) if table.max(window).min() >= 0 else None


@REWRITES.of("MaxPoolGrad")
def _max_pool_grad(op: Op, n: Nodes) -> list[str]:
    return kernel(n, "PoolGrad", 1, *op.inputs)


def _convolution(links: Links, op: Op, n: Nodes) -> list[str] | None:
    gradient, x, weight = op.inputs
    forward = [node for node in links.consumers(x, "Conv") if node.input[1] == weight]
    table = _window_table(op, x, forward[0].output[0]) if len(forward) == 1 and op.get("group", 1) == 1 else None
    if table is None:
        return None
    padded = np.where(table < 0, math.prod(op.fixed(op.shape(1)[2:])), table)
    return [input_gradient(op, n), *kernel(n, "ConvWeightGrad", 1, gradient, x, padded), bias_gradient(op, n)]
