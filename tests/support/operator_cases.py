"""ONNX operators beside the PyTorch expressions that they equal. docs/operators.md is generated from this list.

In each case `x` has the shape [batch, 4, 6, 5] and depends on a weight. Further weights are given by their shapes.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional as fn

from ortsweep.compiler.autodiff.expand.elementwise import DERIVATIVES
from ortsweep.ir.gradient_path import BUILT_IN

SHAPE = (4, 6, 5)


class Case(NamedTuple):
    operator: str
    body: str
    torch: object
    weights: dict
    opset: int


CASES = []


def case(operator, body, function, opset=20, **weights):
    """A body may also be just the attributes and inputs of the one node."""
    CASES.append(Case(operator, f"y = {operator}{body}" if body[0] in "<(" else body, function, weights, opset))


def ints(name, values):
    return f"{name} = Constant<value_ints = {list(values)}>() "


def whole(name, value):
    return f"{name} = Constant<value_int = {value}>() "


def real(name, value):
    return f"{name} = Constant<value_float = {float(value)}>() "


def reals(name, values):
    return f"{name} = Constant<value_floats = {[float(value) for value in values]}>() "


for name in ("Abs", "Neg", "Exp", "Erf", "Sin", "Cos", "Sinh", "Cosh", "Atan", "Asinh", "Tanh", "Sigmoid", "Relu"):
    case(name, "(x)", getattr(torch, name.lower()))
for name in ("Softplus", "Softsign", "Mish", "Selu", "Gelu", "HardSwish"):
    case(name, "(x)", getattr(fn, name.lower()))
for name in ("Log", "Sqrt", "Reciprocal", "Tan", "Asin", "Acos", "Atanh"):
    case(name, f"s = Sigmoid(x) y = {name}(s)", lambda x, name=name: getattr(torch, name.lower())(x.sigmoid()))
case("Acosh", real("c", 2) + "e = Exp(x) s = Add(e, c) y = Acosh(s)", lambda x: (x.exp() + 2).acosh())
case("Gelu", '<approximate = "tanh">(x)', lambda x: fn.gelu(x, approximate="tanh"))
case("Swish", "(x)", fn.silu, opset=24)
case("Sigmoid", "s = Sigmoid(x) y = Mul(x, s)", fn.silu)
case("Elu", "<alpha = 0.7>(x)", lambda x: fn.elu(x, 0.7))
case("Elu", real("c", 200) + "s = Mul(x, c) y = Elu(s)", lambda x: fn.elu(200 * x))
case("Celu", "<alpha = 0.7>(x)", lambda x: fn.celu(x, 0.7))
case("LeakyRelu", "<alpha = 0.2>(x)", lambda x: fn.leaky_relu(x, 0.2))
case("HardSigmoid", "<alpha = 0.4, beta = 0.3>(x)", lambda x: (0.4 * x + 0.3).clamp(0, 1))
case("ThresholdedRelu", "<alpha = 0.4>(x)", lambda x: fn.threshold(x, 0.4, 0))
case("Shrink", "<lambd = 0.4, bias = 0.4>(x)", lambda x: fn.softshrink(x, 0.4))
case("PRelu", "(x, a)", lambda x, a: fn.prelu(x, a.flatten()), a=(4, 1, 1))
case("Clip", real("c", -0.5) + real("d", 0.7) + "y = Clip(x, c, d)", lambda x: x.clamp(-0.5, 0.7))
case("Clip", '(x, "", a)', lambda x, a: torch.minimum(x, a), a=())
case("Identity", "(x)", lambda x: x)
case("Cast", "d = Cast<to = 11>(x) e = Mul(d, d) y = Cast<to = 1>(e)", lambda x: x * x)
case("CastLike", "(x, x)", lambda x: x)
case("Dropout", real("c", 0) + "y = Dropout(x, c)", lambda x: x)
case("Floor", "f = Floor(x) s = Sign(x) p = Mul(f, s) y = Mul(x, p)", lambda x: x * x.floor() * x.sign())
for name, function in [("Ceil", torch.ceil), ("Round", torch.round), ("Sign", torch.sign)]:
    case(name, f"r = {name}(x) y = Mul(x, r)", lambda x, f=function: x * f(x))
for name, function in [("Add", torch.add), ("Sub", torch.sub), ("Mul", torch.mul)]:
    case(name, "(x, a)", function, a=(4, 1, 5))
    case(name, "(a, x)", lambda x, a, f=function: f(a, x), a=())
for shape in [(4, 1, 5), ()]:
    case("Div", "e = Exp(a) y = Div(x, e)", lambda x, a: x / a.exp(), a=shape)
case("Div", "e = Exp(x) y = Div(a, e)", lambda x, a: a / x.exp(), a=(5,))
case("Div", real("c", 3) + "e = Exp(x) y = Div(c, e)", lambda x: 3 / x.exp())
case("Pow", whole("c", 3) + "y = Pow(x, c)", lambda x: x**3)
case("Pow", "s = Sigmoid(x) y = Pow(s, a)", lambda x, a: x.sigmoid() ** a, a=(5,))
case("Sum", "(x, a, x)", lambda x, a: 2 * x + a, a=(5,))
case("Mean", "(x, a, b)", lambda x, a, b: (x + a + b) / 3, a=(5,), b=(6, 1))
case("Max", "(x, a, b)", lambda x, a, b: x.maximum(a).maximum(b), a=(5,), b=(6, 1))
case("Min", "(x, a)", torch.minimum, a=(5,))
case("Where", real("c", 0) + "m = Greater(x, c) y = Where(m, x, a)", lambda x, a: torch.where(x > 0, x, a), a=(6, 1))

for axis in (1, -1):
    case("Softmax", f"<axis = {axis}>(x)", lambda x, axis=axis: x.softmax(axis))
    case("LogSoftmax", f"<axis = {axis}>(x)", lambda x, axis=axis: x.log_softmax(axis))
case("Softmax", "<axis = 2>(x)", lambda x: x.flatten(2).softmax(2).view_as(x), opset=11)
REDUCTIONS = {
    "Sum": torch.sum,
    "Mean": torch.mean,
    "Max": torch.amax,
    "Min": torch.amin,
    "LogSumExp": torch.logsumexp,
    "L1": lambda x, *where: x.abs().sum(*where),
    "L2": lambda x, *where: x.norm(2, *where),
    "SumSquare": lambda x, *where: x.square().sum(*where),
}
for name, function in REDUCTIONS.items():
    for keep in (0, 1):
        body = ints("c", [-1, 1]) + f"y = Reduce{name}<keepdims = {keep}>(x, c)"
        case(f"Reduce{name}", body, lambda x, f=function, keep=keep: f(x, (-1, 1), bool(keep)))
case("ReduceMean", "m = ReduceMean<axes = [0]>(x) y = Sub(x, m)", lambda x: x - x.mean(0), opset=11)
case("ReduceLogSum", ints("c", [2]) + "e = Exp(x) y = ReduceLogSum(e, c)", lambda x: x.logsumexp(2, True))
case("ReduceProd", ints("c", [1]) + "y = ReduceProd<keepdims = 0>(x, c)", lambda x: x.prod(1))
case("CumSum", whole("c", 2) + "y = CumSum(x, c)", lambda x: x.cumsum(2))
case(
    "CumSum", whole("c", -1) + "y = CumSum<reverse = 1, exclusive = 1>(x, c)", lambda x: x.flip(3).cumsum(3).flip(3) - x
)

case("LayerNormalization", "(x, a, b)", lambda x, a, b: fn.layer_norm(x, [5], a, b), a=(5,), b=(5,))
case("LayerNormalization", "<axis = 2>(x, a)", lambda x, a: fn.layer_norm(x, [6, 5], a), a=(6, 5))
case(
    "LayerNormalization",
    reals("c", [1] * 5) + "h = LayerNormalization(x, c) s = Sin(h) y = LayerNormalization(s, c)",
    lambda x: fn.layer_norm(fn.layer_norm(x, [5]).sin(), [5]),
)
case("RMSNormalization", "(x, a)", lambda x, a: fn.rms_norm(x, [5], a, 1e-5), opset=23, a=(5,))
case(
    "BatchNormalization",
    reals("m", [0] * 4) + reals("v", [1] * 4) + "y = BatchNormalization(x, a, b, m, v)",
    lambda x, a, b: fn.batch_norm(x, None, None, a, b, True),
    a=(4,),
    b=(4,),
)
case("InstanceNormalization", "(x, a, b)", lambda x, a, b: fn.instance_norm(x, weight=a, bias=b), a=(4,), b=(4,))
case("GroupNormalization", "<num_groups = 2>(x, a, b)", lambda x, a, b: fn.group_norm(x, 2, a, b), 21, a=(4,), b=(4,))
case("LpNormalization", "<axis = 1>(x)", lambda x: fn.normalize(x, 2, 1))
case("MeanVarianceNormalization", "(x)", lambda x: fn.batch_norm(x, None, None, training=True, eps=1e-20))
case("LRN", "<size = 3, alpha = 0.5>(x)", lambda x: fn.local_response_norm(x, 3, 0.5))

case("MatMul", "(x, a)", torch.matmul, a=(5, 3))
case("MatMul", "(x, a)", torch.matmul, a=(5,))
case("MatMul", "(x, a)", torch.matmul, a=(4, 5, 3))
case("MatMul", "(a, x)", lambda x, a: a @ x, a=(3, 6))
case("MatMul", "t = Transpose<perm = [0, 1, 3, 2]>(x) y = MatMul(x, t)", lambda x: x @ x.mT)
case(
    "Gemm",
    "f = Flatten(x) y = Gemm<alpha = 0.5, beta = 2.0, transB = 1>(f, a, b)",
    lambda x, a, b: 0.5 * x.flatten(1) @ a.T + 2 * b,
    a=(3, 120),
    b=(1, 3),
)
for equation, shape in [
    ("bchw,wk->bkhc", (5, 3)),
    ("...hw,whk->...k", (5, 6, 3)),
    ("bchw,ck", (4, 3)),
    ("bchw,k->bk", (3,)),
]:
    case("Einsum", f'<equation = "{equation}">(x, a)', lambda x, a, e=equation: torch.einsum(e, x, a), a=shape)
case("Einsum", '<equation = "bchw,bckw->bchk">(x, x)', lambda x: x @ x.mT)
case("Attention", "<is_causal = 1>(x, x, x)", lambda x: fn.scaled_dot_product_attention(x, x, x, is_causal=True), 23)

for attributes, arguments, shape in [
    ("", {}, (3, 4, 3, 2)),
    ("<pads = [1, 1, 1, 1]>", {"padding": 1}, (3, 4, 3, 3)),
    ("<pads = [2, 0, 2, 0]>", {"padding": (2, 0)}, (3, 4, 1, 1)),
    ("<strides = [2, 3], pads = [1, 1, 1, 1], group = 2>", {"stride": (2, 3), "padding": 1, "groups": 2}, (6, 2, 3, 3)),
    ("<dilations = [2, 1], group = 4>", {"dilation": (2, 1), "groups": 4}, (8, 1, 2, 3)),
    ('<auto_pad = "SAME_UPPER">', {"padding": "same"}, (3, 4, 2, 4)),
]:
    case("Conv", f"{attributes}(x, a, b)", lambda x, a, b, k=arguments: fn.conv2d(x, a, b, **k), a=shape, b=shape[:1])
case(
    "Conv",
    ints("c", [0, 4, 30]) + "r = Reshape(x, c) y = Conv(r, a)",
    lambda x, a: fn.conv1d(x.flatten(2), a),
    a=(3, 4, 5),
)
case(
    "Conv",
    ints("c", [1]) + "r = Unsqueeze(x, c) y = Conv(r, a)",
    lambda x, a: fn.conv3d(x[:, None], a),
    a=(2, 1, 2, 3, 2),
)
case("ConvTranspose", "(x, a)", fn.conv_transpose2d, a=(4, 3, 2, 3))
case(
    "ConvTranspose",
    "<strides = [2, 3], pads = [1, 0, 1, 0], output_padding = [1, 2], group = 2>(x, a, b)",
    lambda x, a, b: fn.conv_transpose2d(x, a, b, (2, 3), (1, 0), (1, 2), 2),
    a=(4, 3, 3, 2),
    b=(6,),
)
case("MaxPool", "<kernel_shape = [2, 2], strides = [2, 2]>(x)", lambda x: fn.max_pool2d(x, 2))
case(
    "MaxPool",
    "<kernel_shape = [3, 3], strides = [2, 1], pads = [1, 1, 1, 1]>(x)",
    lambda x: fn.max_pool2d(x, 3, (2, 1), 1),
)
case(
    "MaxPool",
    "<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)",
    lambda x: fn.max_pool2d(x, 2, ceil_mode=True),
)
for include in (0, 1):
    body = f"<kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 1, 0], count_include_pad = {include}>(x)"
    case("AveragePool", body, lambda x, i=include: fn.avg_pool2d(x, (3, 2), (2, 1), (1, 0), False, bool(i)))
case("GlobalAveragePool", "(x)", lambda x: x.mean((2, 3), True))
case("GlobalMaxPool", "(x)", lambda x: x.amax((2, 3), True))
for attributes, arguments in [
    ('mode = "nearest", nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"', {"mode": "nearest"}),
    ('mode = "linear"', {"mode": "bilinear"}),
    ('mode = "linear", coordinate_transformation_mode = "align_corners"', {"mode": "bilinear", "align_corners": True}),
    ('mode = "cubic"', {"mode": "bicubic"}),
]:
    body = reals("c", [1, 1, 0.5, 2]) + f'y = Resize<{attributes}>(x, "", c)'
    case("Resize", body, lambda x, k=arguments: fn.interpolate(x, scale_factor=(0.5, 2), **k))
case(
    "Resize",
    ints("c", [7, 3]) + 'y = Resize<mode = "linear", axes = [2, 3]>(x, "", "", c)',
    lambda x: fn.interpolate(x, (7, 3), mode="bilinear"),
)

case("Reshape", ints("c", [0, -1, 2]) + "y = Reshape(x, c)", lambda x: x.reshape(len(x), -1, 2))
case("Flatten", "<axis = 2>(x)", lambda x: x.reshape(-1, 30))
case("Unsqueeze", ints("c", [-1, 1]) + "y = Unsqueeze(x, c)", lambda x: x[:, None, ..., None])
case("Squeeze", ints("c", [2]) + "u = Unsqueeze(x, c) y = Squeeze(u, c)", lambda x: x)
case("Transpose", "<perm = [0, 3, 1, 2]>(x)", lambda x: x.permute(0, 3, 1, 2))
case("Transpose", "t = Transpose(x) y = Transpose<perm = [3, 0, 1, 2]>(t)", lambda x: x.permute(0, 3, 2, 1))
case("Concat", "s = Sin(x) y = Concat<axis = -2>(x, s, x)", lambda x: torch.cat([x, x.sin(), x], 2))
case("Split", "p, q, r = Split<axis = 2, num_outputs = 3>(x) y = Mul(p, r)", lambda x: x[:, :, :2] * x[:, :, 4:])
case("Split", "p, y = Split<axis = 1, split = [1, 3]>(x)", lambda x: x[:, 1:], opset=11)
for step in (1, 2):
    body = (
        ints("s", [-4, 1])
        + ints("e", [99, -1])
        + ints("c", [2, -1])
        + ints("d", [step, 1])
        + "y = Slice(x, s, e, c, d)"
    )
    case("Slice", body, lambda x, step=step: x[:, :, -4::step, 1:-1])
case("Slice", ints("s", [-1]) + ints("e", [-99]) + ints("c", [1]) + "y = Slice(x, s, e, c, s)", lambda x: x.flip(1))
case("Expand", "s = Shape(x) e = Expand(a, s) y = Mul(e, x)", torch.mul, a=(6, 1))
case("Tile", ints("c", [1, 2, 1, 3]) + "y = Tile(x, c)", lambda x: x.repeat(1, 2, 1, 3))
for mode, name in [("constant", "constant"), ("reflect", "reflect"), ("edge", "replicate"), ("wrap", "circular")]:
    body = ints("p", [2, 1, 0, 3]) + ints("c", [2, 3]) + f'y = Pad<mode = "{mode}">(x, p, "", c)'
    case("Pad", body, lambda x, name=name: fn.pad(x, (1, 3, 2, 0), name))
case("Gather", whole("c", -2) + "y = Gather<axis = 2>(x, c)", lambda x: x[:, :, -2])
case("Gather", ints("c", [3, 0, -1]) + "y = Gather<axis = 1>(x, c)", lambda x: x[:, [3, 0, 3]])
for rows in (5, 600):
    body = "i = ArgMax<axis = 3>(x) g = Gather(a, i) s = Shape(x) r = Reshape(g, s) y = Mul(x, r)"
    case("Gather", body, lambda x, a: x * a[x.argmax(3)], a=(rows, 5))
case("GatherElements", "i = ArgMax<axis = 1>(x) y = GatherElements<axis = 1>(x, i)", lambda x: x.amax(1, True))
case("GatherND", "i = ArgMin<axis = 3>(x) y = GatherND<batch_dims = 3>(x, i)", lambda x: x.amin(3))
case(
    "ScatterElements",
    'i = ArgMax<axis = 1>(x) m = ReduceMean<axes = [1]>(x) y = ScatterElements<axis = 1, reduction = "add">(x, i, m)',
    lambda x: x.scatter_add(1, x.argmax(1, True), x.mean(1, True)),
    opset=17,
)
case(
    "ScatterElements",
    "i = ArgMax<axis = 1>(x) m = ReduceMean<axes = [1]>(x) y = ScatterElements<axis = 1>(x, i, m)",
    lambda x: x.scatter(1, x.argmax(1, True), x.mean(1, True)),
    opset=17,
)
case(
    "ScatterND",
    "i = Constant<value = int64[2, 1] {3, 1}>() s = ScatterND(a, i, b) y = Mul(x, s)",
    lambda x, a, b: x * a.index_put((torch.tensor([3, 1]),), b),
    a=(6, 5),
    b=(2, 5),
)
case("Trilu", whole("c", 1) + "y = Trilu<upper = 0>(x, c)", lambda x: x.tril(1))
case("TopK", ints("c", [2]) + "y, i = TopK<axis = 2>(x, c)", lambda x: x.topk(2, 2).values)
case("DepthToSpace", '<blocksize = 2, mode = "CRD">(x)', lambda x: fn.pixel_shuffle(x, 2))
case("DepthToSpace", "<blocksize = 2>(x)", lambda x: fn.pixel_shuffle(x, 2))
case(
    "SpaceToDepth",
    "c = Concat<axis = 3>(x, x) y = SpaceToDepth<blocksize = 2>(c)",
    lambda x: fn.pixel_unshuffle(torch.cat([x, x], 3), 2).unflatten(1, (4, 4)).transpose(1, 2).flatten(1, 2),
)
case(
    "SequenceAt",
    whole("c", 2) + whole("i", -1) + "s = SplitToSequence<axis = 3>(x, c) p = SequenceAt(s, i) y = Add(x, p)",
    lambda x: x + x[..., 4:],
)
case(
    "ConcatFromSequence",
    "e = Exp(x) s = SequenceConstruct(x, e) y = ConcatFromSequence<axis = 1, new_axis = 1>(s)",
    lambda x: torch.stack([x, x.exp()], 1),
)
case(
    "If",
    "s = Shape<start = 3>(x) " + ints("c", [5]) + "m = Equal(s, c) y = If(m) <"
    "then_branch = t () => (float[n, 4, 6, 5] p) { p = Sin(x) }, "
    "else_branch = e () => (float[n, 4, 6, 5] q) { q = Exp(x) }>",
    torch.sin,
)
case(
    "SoftmaxCrossEntropyLoss",
    'i = ArgMin<axis = 1, keepdims = 0>(x) y = SoftmaxCrossEntropyLoss<reduction = "none", ignore_index = 2>(x, i)',
    lambda x: fn.cross_entropy(x, x.argmin(1), reduction="none", ignore_index=2),
)
case(
    "NegativeLogLikelihoodLoss",
    reals("c", [1, 2, 3, 4])
    + "i = ArgMin<axis = 1, keepdims = 0>(x) m = NegativeLogLikelihoodLoss(x, i, c) y = Mul(x, m)",
    lambda x: x * fn.nll_loss(x, x.argmin(1), torch.arange(1.0, 5).double()),
)


def recurrent(kind, order):
    """ONNX orders the gates in another way than PyTorch."""

    def function(x, a, b, d):
        layer = kind(30, 3, batch_first=True).double()
        parts = {"weight_ih_l0": a[0], "weight_hh_l0": b[0]} | dict(
            zip(["bias_ih_l0", "bias_hh_l0"], d[0].chunk(2), strict=True)
        )
        weights = {name: torch.cat([part.chunk(len(order))[gate] for gate in order]) for name, part in parts.items()}
        return torch.func.functional_call(layer, weights, (x.flatten(2),))[0][:, None]

    return function


for name, order, more in [
    ("LSTM", [0, 2, 3, 1], ""),
    ("GRU", [1, 0, 2], ", linear_before_reset = 1"),
    ("RNN", [0], ""),
]:
    body = ints("c", [0, 4, 30]) + "r = Reshape(x, c) t = Transpose<perm = [1, 0, 2]>(r) "
    body += f"h = {name}<hidden_size = 3{more}>(t, a, b, d) y = Transpose<perm = [2, 1, 0, 3]>(h)"
    rows = 3 * len(order)
    case(name, body, recurrent(getattr(torch.nn, name), order), a=(1, rows, 30), b=(1, rows, 3), d=(1, 2 * rows))

TABLE_MARK = "<!-- Generated by `make reference` from the tests' cases, from here on. -->"


def page(current):
    def how(operator):
        if operator in ("Ceil", "Floor", "Round", "Sign"):
            return "always zero"
        if operator in BUILT_IN or operator in DERIVATIVES:
            return "onnxruntime-training's" if operator in BUILT_IN else "registered"
        return "by rewriting"

    groups = {}
    for operator in sorted({each.operator for each in CASES}):
        groups.setdefault(how(operator), []).append(operator)
    rows = "".join(f"| {gradient} | {', '.join(names)} |\n" for gradient, names in sorted(groups.items()))
    return f"{current.partition(TABLE_MARK)[0]}{TABLE_MARK}\n\n| Gradient | Operators |\n|---|---|\n{rows}"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page(Path(sys.argv[1]).read_text()))
