"""LayerNorm, RMSNorm and BatchNorm in training."""

from numpy import float32
from onnx import TensorProto

from ortsweep.ir.edit import Nodes
from ortsweep.ir.rewrite import Op, Rewrites

REWRITES = Rewrites()


@REWRITES.of("SimplifiedLayerNormalization")
def _rms_norm_forward(op: Op, n: Nodes) -> list[str]:
    axes = list(range(op.axis(-1), len(op.shape())))
    inverse = n.Reciprocal(n.Sqrt(n.Add(n.ReduceMean(n.Mul(op.x, op.x), axes), op.real("epsilon", 1e-5))))
    return [n.Mul(n.Mul(op.x, inverse), op.inputs[1]), inverse]


@REWRITES.of("LayerNormalizationGrad", "SimplifiedLayerNormalizationGrad")
def _layer_norm(op: Op, n: Nodes) -> list[str]:
    gradient, x, scale, *mean, inverse = op.inputs
    axis, rank = op.axis(-1, slot=1), len(op.shape(1))
    within, across = list(range(axis, rank)), list(range(axis))
    normalized = n.Mul(n.Sub(x, *mean) if mean else x, inverse)
    scaled = n.Mul(gradient, scale)
    rest = n.Sub(scaled, n.Mul(normalized, n.ReduceMean(n.Mul(scaled, normalized), within)))
    centred = n.Sub(rest, n.ReduceMean(scaled, within)) if mean else rest
    sums = (
        n.ReduceSum(each, across, keepdims=0) if across else each for each in (n.Mul(gradient, normalized), gradient)
    )
    return [n.Mul(centred, inverse), *sums]


def _channel_means(n: Nodes, x: str, rank: int) -> str:
    return n.ReduceMean(x, [0, *range(2, rank)], keepdims=0)


def _per_channel(n: Nodes, values: str, rank: int) -> str:
    return n.Reshape(values, [-1] + [1] * (rank - 2))


@REWRITES.of("BatchNormInternal")
def _batch_norm_forward(op: Op, n: Nodes) -> list[str]:
    x, scale, bias, *running = op.inputs
    rank = len(op.shape())
    mean = _channel_means(n, x, rank)
    centred = n.Sub(x, _per_channel(n, mean, rank))
    variance = _channel_means(n, n.Mul(centred, centred), rank)
    inverse = n.Reciprocal(n.Sqrt(n.Add(variance, op.real("epsilon", 1e-5))))
    result = n.Add(n.Mul(centred, _per_channel(n, n.Mul(scale, inverse), rank)), _per_channel(n, bias, rank))
    return [result, *moving_averages(op, n, running, [mean, variance]), mean, inverse]


def moving_averages(op: Op, n: Nodes, running: list[str], current: list[str]) -> list[str]:
    """Adds the nodes that move BatchNorm's running statistics towards those of the current batch."""
    momentum = op.real("momentum", 0.9)
    pairs = zip(running, current, strict=True)
    return [n.Add(n.Mul(old, momentum), n.Mul(new, float32(1) - momentum)) for old, new in pairs]


@REWRITES.of("BatchNormalizationGrad")
def _batch_norm(op: Op, n: Nodes) -> list[str]:
    gradient, x, scale, mean, inverse = op.inputs
    rank = len(op.shape(1))
    normalized = n.Mul(n.Sub(x, _per_channel(n, mean, rank)), _per_channel(n, inverse, rank))
    along, offset = _channel_means(n, n.Mul(gradient, normalized), rank), _channel_means(n, gradient, rank)
    rest = n.Sub(n.Sub(gradient, _per_channel(n, offset, rank)), n.Mul(normalized, _per_channel(n, along, rank)))
    count = n.Cast(n.Div(n.ReduceProd(n.Shape(x)), n.Shape(scale)), to=TensorProto.FLOAT)
    return [n.Mul(rest, _per_channel(n, n.Mul(scale, inverse), rank)), n.Mul(along, count), n.Mul(offset, count)]
