"""Reductions and normalizations."""

import math

import numpy as np
from numpy import float32
from onnx import TensorProto

from ortsweep.ir.edit import Nodes
from ortsweep.ir.rewrite import Op, Rewrites, like

REWRITES = Rewrites()


def _axes(op: Op) -> list[int]:
    rank = len(op.shape())
    given = op.required_constant(1).tolist() if op.input(1) else []
    return sorted(axis % rank for axis in given) or ([] if op.get("noop_with_empty_axes") else list(range(rank)))


def _sum(op: Op, n: Nodes, x: str) -> str:
    return n.ReduceSum(x, np.array(_axes(op), np.int64), keepdims=op.get("keepdims", 1), noop_with_empty_axes=1)


@REWRITES.of("ReduceMean")
def _mean(op: Op, n: Nodes) -> str:
    total = _sum(op, n, op.x)
    return n.Div(total, n.Cast(n.Div(n.Size(op.x), n.Size(total)), to=TensorProto.FLOAT))


@REWRITES.of("ReduceSum")
def _explicit_axes(op: Op, n: Nodes) -> str | None:
    given = op.constant(1)
    return None if given is not None and given.tolist() == _axes(op) != [] else _sum(op, n, op.x) if _axes(op) else op.x


@REWRITES.of("ReduceL1")
def _l1(op: Op, n: Nodes) -> str:
    return _sum(op, n, n.Abs(op.x))


@REWRITES.of("ReduceSumSquare", "ReduceL2")
def _squares(op: Op, n: Nodes) -> str:
    total = _sum(op, n, n.Mul(op.x, op.x))
    # The tiny floor makes the gradient at a norm of zero 0, as in PyTorch, and not NaN.
    return n.Sqrt(n.Clip(total, np.finfo(float32).tiny)) if op.type == "ReduceL2" else total


@REWRITES.of("ReduceLogSum")
def _log_sum(op: Op, n: Nodes) -> str:
    return n.Log(_sum(op, n, op.x))


@REWRITES.of("ReduceLogSumExp")
def _log_sum_exp(op: Op, n: Nodes) -> str:
    peak = n.ReduceMax(op.x, _axes(op))
    rest = n.Log(_sum(op, n, n.Exp(n.Sub(op.x, peak))))
    return n.Add(rest, like(n, peak, rest))


@REWRITES.of("ReduceMax", "ReduceMin")
def _extreme(op: Op, n: Nodes) -> str:
    """Equal elements share the gradient."""
    is_extreme = n.Equal(op.x, getattr(n, op.type)(op.x, _axes(op)))
    return n.Div(
        _sum(op, n, n.Where(is_extreme, op.x, float32(0))), _sum(op, n, n.Cast(is_extreme, to=TensorProto.FLOAT))
    )


@REWRITES.of("ReduceProd")
def _product(op: Op, n: Nodes) -> str:
    product = op.x
    for axis in _axes(op):
        (size,) = op.fixed(op.shape()[axis : axis + 1])
        product, *factors = n.several("Split", size, product, [1] * size, axis=axis)
        for factor in factors:
            product = n.Mul(product, factor)
    return product if op.get("keepdims", 1) else n.Squeeze(product, _axes(op))


@REWRITES.of("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(op: Op, n: Nodes) -> str:
    return (n.ReduceMax if op.type == "GlobalMaxPool" else n.ReduceMean)(op.x, list(range(2, len(op.shape()))))


@REWRITES.of("LpNormalization")
def _unit_length(op: Op, n: Nodes) -> str:
    return n.Div(op.x, (n.ReduceL1 if op.get("p", 2) == 1 else n.ReduceL2)(op.x, [op.axis(-1)]))


@REWRITES.of("MeanVarianceNormalization")
def _standardized(op: Op, n: Nodes) -> str:
    axes = op.get("axes", [0, 2, 3])
    centred = n.Sub(op.x, n.ReduceMean(op.x, axes))
    return n.Div(centred, n.Add(n.Sqrt(n.ReduceMean(n.Mul(centred, centred), axes)), float32(1e-9)))


@REWRITES.of("InstanceNormalization")
def _instance_norm(op: Op, n: Nodes) -> str:
    channels, *spatial = op.fixed(op.shape()[1:])
    size, per_channel = math.prod(spatial), [channels] + [1] * len(spatial)
    rows = n.LayerNormalization(n.Reshape(op.x, [-1, size]), np.ones(size, float32), epsilon=op.get("epsilon", 1e-5))
    result = like(n, rows, op.x)
    for slot, neutral, combine in [(1, 1, n.Mul), (2, 0, n.Add)]:
        if (value := op.constant(slot)) is None or (value != neutral).any():
            result = combine(result, n.Reshape(op.inputs[slot], per_channel))
    return result


@REWRITES.of("LayerNormalization")
def _layer_norm(op: Op, n: Nodes) -> list[str] | None:
    """The stock gradient needs a bias, all three outputs, and weights of the normalized shape."""
    normalized = tuple(op.fixed(op.shape()[op.axis(-1) :]))
    if op.input(2) and op.shape(1) == op.shape(2) == normalized and op.wants(1) and op.wants(2):
        return None
    scale, bias = (
        np.zeros(normalized, float32) if not x else x if op.facts[x].shape == normalized else n.Expand(x, normalized)
        for x in (op.input(1), op.input(2))
    )
    return n.several("LayerNormalization", 3, op.x, scale, bias, axis=op.axis(-1), epsilon=op.get("epsilon", 1e-5))


@REWRITES.of("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _class_loss(op: Op, n: Nodes) -> list[str]:
    logs = op.x if op.type == "NegativeLogLikelihoodLoss" else n.LogSoftmax(op.x, axis=1)
    labels = n.Cast(op.inputs[1], to=TensorProto.INT64)
    counted = n.Cast(n.Not(n.Equal(labels, op.get("ignore_index", -(2**62)))), to=TensorProto.INT64)
    classes, weights = n.Mul(labels, counted), n.Cast(counted, to=TensorProto.FLOAT)
    if op.input(2):
        weights = n.Mul(weights, n.Gather(op.inputs[2], classes))
    each = n.Neg(n.Mul(n.Squeeze(n.GatherElements(logs, n.Unsqueeze(classes, [1]), axis=1), [1]), weights))
    if (reduction := op.get("reduction", "mean")) == "none":
        return [each, logs]
    total = n.ReduceSum(each, keepdims=0)
    # With every label ignored the mean is 0, and not NaN.
    count = n.Max(n.ReduceSum(weights, keepdims=0), np.finfo(float32).eps)
    return [total if reduction == "sum" else n.Div(total, count), logs]


@REWRITES.of("BatchNormalization")
def _frozen_batch_norm(op: Op, n: Nodes) -> str | None:
    """The stock gradient is that of batch statistics."""
    if op.get("training_mode"):
        return None
    x, scale, bias, mean, variance = op.inputs
    per_channel = [-1] + [1] * (len(op.shape()) - 2)
    factor = n.Div(scale, n.Sqrt(n.Add(variance, op.real("epsilon", 1e-5))))
    return n.Add(n.Mul(x, n.Reshape(factor, per_channel)), n.Reshape(n.Sub(bias, n.Mul(mean, factor)), per_channel))
