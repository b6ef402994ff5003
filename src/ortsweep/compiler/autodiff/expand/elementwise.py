"""Activations, and other operators that work element by element."""

import functools

import numpy as np
from numpy import float32
from onnx import TensorProto

from ortsweep.ir.edit import Nodes
from ortsweep.ir.rewrite import Op, Rewrites

REWRITES = Rewrites()
ZERO, ONE = float32(0), float32(1)


@REWRITES.of("Elu", "Selu", "Celu")
def _exponential_linear(op: Op, n: Nodes) -> str:
    alpha = op.real("alpha", 1.6732632 if op.type == "Selu" else 1)
    positive = n.Relu(op.x)
    # Only the negative part is exponentiated: an overflow in the branch not taken would still spoil the gradient.
    negative = n.Sub(op.x, positive)
    exponential = n.Exp(n.Div(negative, alpha) if op.type == "Celu" else negative)
    result = n.Add(positive, n.Mul(n.Sub(exponential, ONE), alpha))
    return n.Mul(result, op.real("gamma", 1.0507010)) if op.type == "Selu" else result


@REWRITES.of("HardSigmoid", "HardSwish")
def _hard_sigmoid(op: Op, n: Nodes) -> str:
    slope = op.real("alpha", 1 / 6 if op.type == "HardSwish" else 0.2)
    gate = n.Clip(n.Add(n.Mul(op.x, slope), op.real("beta", 0.5)), ZERO, ONE)
    return n.Mul(op.x, gate) if op.type == "HardSwish" else gate


@REWRITES.of("Mish")
def _mish(op: Op, n: Nodes) -> str:
    return n.Mul(op.x, n.Tanh(n.Softplus(op.x)))


@REWRITES.of("Gelu")
def _gelu(op: Op, n: Nodes) -> str | None:
    if op.node.domain:
        return None
    return (n.FastGelu if op.get("approximate") == "tanh" else n.Gelu)(op.x, domain="com.microsoft")


@REWRITES.of("PRelu")
def _parametric_relu(op: Op, n: Nodes) -> str:
    positive = n.Relu(op.x)
    return n.Add(positive, n.Mul(n.Sub(op.x, positive), op.inputs[1]))


@REWRITES.of("ThresholdedRelu")
def _thresholded(op: Op, n: Nodes) -> str:
    return n.Where(n.Greater(op.x, op.real("alpha", 1)), op.x, ZERO)


@REWRITES.of("Shrink")
def _shrink(op: Op, n: Nodes) -> str:
    threshold, bias = op.real("lambd", 0.5), op.real("bias", 0)
    below = n.Where(n.Less(op.x, -threshold), n.Add(op.x, bias), ZERO)
    return n.Where(n.Greater(op.x, threshold), n.Sub(op.x, bias), below)


@REWRITES.of("Sum", "Mean")
def _sum(op: Op, n: Nodes) -> str:
    total = functools.reduce(n.Add, op.inputs)
    return n.Div(total, float32(len(op.inputs))) if op.type == "Mean" else n.Identity(total)


@REWRITES.of("Max", "Min")
def _extreme(op: Op, n: Nodes) -> str:
    loses = n.Less if op.type == "Max" else n.Greater
    return n.Identity(functools.reduce(lambda best, other: n.Where(loses(best, other), other, best), op.inputs))


@REWRITES.of("Clip")
def _clip(op: Op, n: Nodes) -> str | None:
    if all(not op.input(slot) or op.constant(slot) is not None for slot in (1, 2)):
        return None
    floored = n.Max(op.x, op.input(1)) if op.input(1) else op.x
    return n.Min(floored, op.input(2)) if op.input(2) else floored


@REWRITES.of("Pow")
def _power(op: Op, n: Nodes) -> str | None:
    exponent = op.constant(1)
    if exponent is None:
        return n.Exp(n.Mul(n.Log(op.x), op.inputs[1]))
    return None if exponent.dtype == np.float32 else n.Pow(op.x, exponent.astype(np.float32))


@REWRITES.of("Where")
def _where(op: Op, n: Nodes) -> str | None:
    """The stock gradient does not sum over broadcast axes."""
    narrow = [not op.facts[op.inputs[slot]].is_constant and op.shape(slot) != op.output_shape for slot in (1, 2)]
    if not any(narrow):
        return None
    full = n.Shape(n.Where(*op.inputs))
    return n.Where(op.x, *(n.Expand(x, full) if grow else x for x, grow in zip(op.inputs[1:], narrow, strict=True)))


STOPS = Rewrites()


@STOPS.of("Floor", "Ceil", "Round", "Sign", "Bernoulli")
def _step_function(op: Op, n: Nodes) -> str | None:
    """The gradient builder knows no gradient for these, but stops at an integer."""
    if op.facts[op.node.output[0]].dtype != np.float32:
        return None
    return n.Cast(n.Cast(getattr(n, op.type)(op.x, **op.attributes), to=TensorProto.INT64), to=TensorProto.FLOAT)


@STOPS.of("RandomNormalLike", "RandomUniformLike")
def _shape_only(op: Op, n: Nodes) -> str:
    return getattr(n, op.type)(n.Expand(ZERO, n.Shape(op.x)), **op.attributes)


# Derivatives that are registered with the gradient builder, as functions of the input x and the result y.
DERIVATIVES = {
    "Softplus": lambda n, x, y: n.Sigmoid(x),
    "Softsign": lambda n, x, y: n.Pow(n.Add(n.Abs(x), ONE), float32(-2)),
    "Tan": lambda n, x, y: n.Add(n.Mul(y, y), ONE),
    "Sinh": lambda n, x, y: n.Cosh(x),
    "Cosh": lambda n, x, y: n.Sinh(x),
    "Asin": lambda n, x, y: n.Reciprocal(n.Sqrt(n.Sub(ONE, n.Mul(x, x)))),
    "Acos": lambda n, x, y: n.Neg(n.Reciprocal(n.Sqrt(n.Sub(ONE, n.Mul(x, x))))),
    "Atan": lambda n, x, y: n.Reciprocal(n.Add(n.Mul(x, x), ONE)),
    "Asinh": lambda n, x, y: n.Reciprocal(n.Sqrt(n.Add(n.Mul(x, x), ONE))),
    "Acosh": lambda n, x, y: n.Reciprocal(n.Sqrt(n.Sub(n.Mul(x, x), ONE))),
    "Atanh": lambda n, x, y: n.Reciprocal(n.Sub(ONE, n.Mul(x, x))),
}
