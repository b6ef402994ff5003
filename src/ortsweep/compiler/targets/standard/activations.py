"""Gradients of activations and of softmax. Each takes the result's gradient, then the input or the result."""

import math

from numpy import float32
from onnx import TensorProto

from ortsweep.ir.edit import Nodes
from ortsweep.ir.rewrite import Op, Rewrites

REWRITES = Rewrites()
ONE, HALF = float32(1), float32(0.5)


@REWRITES.of("ReluGrad")
def _relu(op: Op, n: Nodes) -> str:
    return n.Mul(op.x, n.Cast(n.Greater(op.inputs[1], float32(0)), to=TensorProto.FLOAT))


@REWRITES.of("LeakyReluGrad")
def _leaky_relu(op: Op, n: Nodes) -> str:
    return n.Where(n.Greater(op.inputs[1], float32(0)), op.x, n.Mul(op.x, op.real("alpha", 0.01)))


@REWRITES.of("SigmoidGrad")
def _sigmoid(op: Op, n: Nodes) -> str:
    return n.Mul(n.Mul(op.x, op.inputs[1]), n.Sub(ONE, op.inputs[1]))


@REWRITES.of("TanhGrad")
def _tanh(op: Op, n: Nodes) -> str:
    return n.Mul(op.x, n.Sub(ONE, n.Mul(op.inputs[1], op.inputs[1])))


@REWRITES.of("Gelu", "FastGelu")
def _gelu_forward(op: Op, n: Nodes) -> str | None:
    return n.Gelu(op.x, approximate="tanh" if op.type == "FastGelu" else "none") if op.node.domain else None


@REWRITES.of("GeluGrad")
def _gelu(op: Op, n: Nodes) -> str:
    scaled = n.Mul(op.inputs[1], float32(math.sqrt(0.5)))
    slope_of_cdf = n.Mul(n.Mul(scaled, n.Exp(n.Neg(n.Mul(scaled, scaled)))), float32(2 / math.sqrt(math.pi)))
    return n.Mul(op.x, n.Mul(n.Add(n.Add(n.Erf(scaled), slope_of_cdf), ONE), HALF))


@REWRITES.of("FastGeluGrad")
def _tanh_gelu(op: Op, n: Nodes) -> str:
    x, linear, cubic = op.inputs[1], 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715
    square = n.Mul(x, x)
    gate = n.Sigmoid(n.Mul(x, n.Add(n.Mul(square, float32(cubic)), float32(linear))))
    return _gated(n, op.x, gate, n.Mul(x, n.Add(n.Mul(square, float32(3 * cubic)), float32(linear))))


@REWRITES.of("QuickGelu")
def _swish_forward(op: Op, n: Nodes) -> str:
    return n.Mul(op.x, n.Sigmoid(n.Mul(op.x, op.real("alpha", 1.702))))


@REWRITES.of("QuickGeluGrad")
def _swish(op: Op, n: Nodes) -> str:
    scaled = n.Mul(op.inputs[1], op.real("alpha", 1.702))
    return _gated(n, op.x, n.Sigmoid(scaled), scaled)


def _gated(n: Nodes, gradient: str, gate: str, x_times_slope: str) -> str:
    """The gradient of x * gate, where gate = sigmoid(u) and `x_times_slope` is x * du/dx."""
    return n.Mul(gradient, n.Mul(gate, n.Add(n.Mul(x_times_slope, n.Sub(ONE, gate)), ONE)))


@REWRITES.of("SoftmaxGrad_13")
def _softmax(op: Op, n: Nodes) -> str:
    product = n.Mul(op.x, op.inputs[1])
    return n.Sub(product, n.Mul(op.inputs[1], n.ReduceSum(product, [op.get("axis", -1)])))


@REWRITES.of("LogSoftmaxGrad_13")
def _log_softmax(op: Op, n: Nodes) -> str:
    return n.Sub(op.x, n.Mul(n.Exp(op.inputs[1]), n.ReduceSum(op.x, [op.get("axis", -1)])))
