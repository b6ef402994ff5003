"""For each operator that the torch executor translates, nodes with random shapes and attributes.

A case adds one such node to `n`, and returns its outputs. Where ONNX Runtime lacks the operator and `lower` has no rule
for it, the case returns a pair: the node's outputs, and the same in standard operators.
"""

import numpy as np
from onnx import TensorProto

from ortsweep.compiler.fusions.fusion import fused

CASES = {}
MS = {"domain": "com.microsoft"}


class Draw:
    """Seeded choices. The tensors that it makes are the graph's inputs."""

    def __init__(self, seed):
        self.random, self.inputs = np.random.default_rng(seed), {}

    def whole(self, low, high):
        return int(self.random.integers(low, high + 1))

    def wholes(self, low, high, count):
        return [self.whole(low, high) for _ in range(count)]

    def one_of(self, *choices):
        return choices[self.whole(0, len(choices) - 1)]

    def real(self):
        return float(np.float32(self.random.uniform(0.2, 2)))

    def shape(self, lowest_rank=1, smallest=1):
        return self.wholes(smallest, 5, self.whole(lowest_rank, 4))

    def broadcasting(self, shape):
        return [self.one_of(size, size, 1) for size in shape[self.whole(0, len(shape)) :]]

    def axis(self, rank):
        return self.whole(-rank, rank - 1)

    def axes(self, rank):
        chosen = self.random.permutation(rank)[: self.whole(1, rank)]
        return [int(axis) - rank * self.whole(0, 1) for axis in chosen]

    def input(self, values):
        self.inputs[name := f"input{len(self.inputs)}"] = np.asarray(values)
        return name

    def floats(self, shape, low=-2, high=2):
        return self.input(self.random.uniform(low, high, shape).astype(np.float32))

    def ints(self, shape, low=-4, high=4):
        return self.input(self.random.integers(low, high + 1, shape))

    def bools(self, shape):
        return self.input(self.random.random(shape) < 0.5)

    def numbers(self, *shapes):
        kind = self.one_of(self.floats, self.floats, self.ints)
        return [kind(shape) for shape in shapes]


def case(*operators):
    def register(function):
        CASES.update(dict.fromkeys(operators, function))
        return function

    return register


def node(n, operator, *inputs, outputs=1, **attributes):
    return n.several(operator, outputs, *inputs, **attributes)


_DOMAINS = {"Acosh": (1.1, 3)} | dict.fromkeys(("Acos", "Asin", "Atanh", "Tan"), (-0.9, 0.9))
_DOMAINS |= dict.fromkeys(("Log", "Sqrt", "Reciprocal"), (0.1, 3))


@case(*_DOMAINS, "Abs", "Asinh", "Atan", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Floor", "Identity", "Neg", "Relu")
@case("Round", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Tanh")
def _(operator, r, n):
    return node(n, operator, r.floats(r.shape(0), *_DOMAINS.get(operator, (-2, 2))))


@case("IsNaN", "IsInf")
def _(operator, r, n):
    signs = {"detect_negative": r.whole(0, 1), "detect_positive": r.whole(0, 1)} if operator == "IsInf" else {}
    return node(n, operator, r.input(r.random.choice(np.float32([np.nan, np.inf, -np.inf, 1]), 20)), **signs)


@case("Not", "And", "Or", "Xor", "BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _(operator, r, n):
    shape, kind = r.shape(), r.ints if "Bitwise" in operator else r.bools
    return node(n, operator, kind(shape), *([] if "Not" in operator else [kind(r.broadcasting(shape))]))


@case("Add", "Sub", "Mul", "Max", "Min", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
def _(operator, r, n):
    a, b = r.numbers(shape := r.shape(), r.broadcasting(shape))
    return node(n, operator, *r.one_of([a, b], [b, a], [a, r.inputs[a].flat[0]], [r.inputs[a].flat[0], a]))


@case("Div", "Mod")
def _(operator, r, n):
    (a,) = r.numbers(shape := r.shape())
    divisors = np.asarray(r.random.choice([-3, -2, 2, 3], r.broadcasting(shape)), r.inputs[a].dtype)
    mode = {"fmod": r.whole(divisors.dtype.kind == "f", 1)} if operator == "Mod" else {}
    return node(n, operator, a, r.one_of(r.input(divisors), divisors.flat[0]), **mode)


@case("Pow")
def _(operator, r, n):
    return node(
        n, operator, r.floats(shape := r.shape(), 0.1, 2), r.one_of(r.floats(r.broadcasting(shape)), 3, np.float32(0.5))
    )


@case("AddNarrow")
def _(operator, r, n):
    wide = r.floats(r.broadcasting(shape := r.shape()))
    narrow = r.input(r.random.uniform(-2, 2, shape).astype(np.float16))
    return fused(n, operator, 1, wide, narrow), [n.Add(wide, n.Cast(narrow, to=TensorProto.FLOAT))]


@case("Clip")
def _(operator, r, n):
    return node(n, operator, r.floats(r.shape()), r.one_of("", np.float32(-1)), r.one_of("", r.floats([], 0, 1)))


@case("Where")
def _(operator, r, n):
    shape = r.shape()
    return node(n, operator, r.bools(r.broadcasting(shape)), *r.numbers(shape, r.broadcasting(shape)))


@case("Cast")
def _(operator, r, n):
    types = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.BOOL
    return node(n, operator, *r.numbers(r.shape()), to=r.one_of(*types))


@case("Gelu", "LeakyRelu", "QuickGelu")
def _(operator, r, n):
    given = {"approximate": r.one_of("none", "tanh")} if operator == "Gelu" else {"alpha": r.one_of(1.0, r.real())}
    return node(n, operator, r.floats(r.shape()), **given, **(MS if operator == "QuickGelu" else {}))


@case("GeluGrad", "FastGeluGrad", "QuickGeluGrad", "ReluGrad", "SigmoidGrad", "TanhGrad")
def _(operator, r, n):
    given = {"alpha": r.one_of(1.0, r.real())} if operator == "QuickGeluGrad" else {}
    return node(n, operator, r.floats(shape := r.shape()), r.floats(shape), **given, **MS)


@case("DropoutMask", "Masked")
def _(operator, r, n):
    before, samples, rest = r.wholes(1, 9, 3)
    elements, keys = (
        r.input(r.random.integers(-(2**31), 2**31, each, np.int32)) for each in ([before, 1, rest], samples)
    )
    x, threshold, factor = r.floats([before * samples, rest]), np.int32(r.whole(-(2**30), 2**30)), np.float32(r.real())
    (kept,) = fused(n, "DropoutMask", 1, elements, keys, threshold)
    expected = n.Less(n.Mul(elements, n.Reshape(keys, [1, -1, 1])), threshold)
    dropped = n.Where(n.Reshape(expected, n.Shape(x)), n.Mul(x, factor), np.float32(0))
    return [kept, *fused(n, "Masked", 1, x, kept, factor)], [expected, dropped]


@case("Reshape")
def _(operator, r, n):
    shape = r.shape(2)
    return node(n, operator, r.floats(shape), r.one_of([-1], [0, -1], shape[::-1], [0, 1, -1, shape[-1]]))


@case("Flatten")
def _(operator, r, n):
    return node(n, operator, r.floats(shape := r.shape()), axis=r.whole(-len(shape), len(shape)))


@case("Squeeze", "Unsqueeze")
def _(operator, r, n):
    shape = r.shape()
    axes = r.axes(len(shape))
    if operator == "Unsqueeze":
        return node(n, operator, r.floats(shape[len(axes) :]), axes)
    squeezable = [1 if {axis, axis - len(shape)} & set(axes) else size for axis, size in enumerate(shape)]
    return node(n, operator, r.floats(squeezable), *r.one_of([], [axes]))


@case("Transpose")
def _(operator, r, n):
    shape = r.shape()
    return node(n, operator, r.floats(shape), **r.one_of({}, {"perm": r.random.permutation(len(shape)).tolist()}))


@case("Expand")
def _(operator, r, n):
    shape = r.shape()
    return node(n, operator, r.floats(r.broadcasting(shape)), r.broadcasting(shape) or [1])


@case("Tile")
def _(operator, r, n):
    return node(n, operator, r.floats(shape := r.shape()), r.wholes(1, 3, len(shape)))


@case("Concat", "Split")
def _(operator, r, n):
    shape, sizes = r.shape(), r.wholes(1, 3, r.whole(1, 3))
    axis = r.axis(len(shape))

    def with_size(size):
        return r.floats([size if place == axis % len(shape) else each for place, each in enumerate(shape)])

    if operator == "Concat":
        return node(n, operator, *map(with_size, sizes), axis=axis)
    if r.whole(0, 1):
        return node(n, operator, with_size(sum(sizes)), sizes, outputs=len(sizes), axis=axis)
    return node(n, operator, with_size(r.one_of(7, 8, 9)), outputs=3, num_outputs=3, axis=axis)


@case("Slice")
def _(operator, r, n):
    axes = r.axes(len(shape := r.shape(smallest=4)))
    steps = [r.one_of(1, 2, -1, -2) for _ in axes]
    bounds = [(r.one_of(0, 1, -4, -99), r.one_of(3, -1, 2**62))[:: 1 if step > 0 else -1] for step in steps]
    return node(n, operator, r.floats(shape), *map(list, zip(*bounds, strict=True)), axes, steps)


@case("Pad")
def _(operator, r, n):
    axes = r.one_of("", r.axes(len(shape := r.shape(smallest=3))))
    return node(
        n, operator, r.floats(shape), r.wholes(-1, 2, 2 * len(axes or shape)), r.one_of("", np.float32(3)), axes
    )


@case("Trilu")
def _(operator, r, n):
    return node(n, operator, r.floats(r.shape(2)), r.one_of("", r.whole(-2, 2)), upper=r.whole(0, 1))


@case("Gather", "EmbeddingGrad")
def _(operator, r, n):
    axis = r.axis(len(shape := r.shape()))
    places = r.random.integers(-shape[axis], shape[axis], r.shape(0)[:2])
    indices = r.one_of(r.input(places), places)
    if operator == "Gather":
        return node(n, operator, r.floats(shape), indices, axis=axis)
    gradient, so_far = r.floats(np.take(np.zeros(shape), places, axis).shape), r.one_of("", r.floats(shape))
    expected = n.GatherGrad(shape, r.input(places), gradient, axis=axis, **MS)
    return fused(n, operator, 1, shape, indices, gradient, so_far, axis=axis), [
        n.Add(expected, so_far or np.float32(0))
    ]


@case("GatherElements", "ScatterElements")
def _(operator, r, n):
    axis = r.axis(len(shape := r.shape()))
    x, indices = r.floats(shape), r.ints(shape, -shape[axis], shape[axis] - 1)
    if operator == "GatherElements":
        return node(n, operator, x, indices, axis=axis)
    distinct = r.input(r.random.random(shape).argsort(axis))
    indices, reduction = r.one_of((indices, "add"), (distinct, "none"))
    return node(n, operator, x, indices, r.floats(shape), axis=axis, reduction=reduction)


@case("GatherND")
def _(operator, r, n):
    batch = r.whole(0, len(shape := r.shape()) - 1)
    sizes = np.array(shape[batch : r.whole(batch + 1, len(shape))])
    indices = r.random.integers(-sizes, sizes, [*shape[:batch], *r.shape(0)[:2], len(sizes)])
    return node(n, operator, r.floats(shape), r.input(indices), batch_dims=batch)


@case("ScatterND")
def _(operator, r, n):
    count = r.whole(1, len(shape := r.shape()))
    indices = r.random.permutation(np.argwhere(np.ones(shape[:count])))[:3]
    return node(n, operator, r.floats(shape), r.input(indices), r.floats([len(indices), *shape[count:]]))


@case("OneHot")
def _(operator, r, n):
    return node(n, operator, r.ints(shape := r.shape(), -3, 3), 4, np.float32([-1, 2]), axis=r.axis(len(shape) + 1))


@case("TopK")
def _(operator, r, n):
    axis = r.axis(len(shape := r.shape()))
    return node(n, operator, *r.numbers(shape), [r.whole(1, shape[axis])], outputs=2, axis=axis, largest=r.whole(0, 1))


@case("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2")
def _(operator, r, n):
    shape = r.shape()
    return node(
        n, operator, r.floats(shape), *r.one_of([], [r.axes(len(shape))], [r.axes(len(shape))]), keepdims=r.whole(0, 1)
    )


@case("ArgMax", "ArgMin")
def _(operator, r, n):
    x = r.input(r.random.integers(0, 3, shape := r.shape()).astype(np.float32))
    return node(n, operator, x, axis=r.axis(len(shape)), keepdims=r.whole(0, 1), select_last_index=r.whole(0, 1))


@case("CumSum")
def _(operator, r, n):
    shape = r.shape()
    return node(n, operator, *r.numbers(shape), r.axis(len(shape)), exclusive=r.whole(0, 1), reverse=r.whole(0, 1))


@case("Detach", "SafeSoftmax")
def _(operator, r, n):
    x = r.floats(r.shape())
    return fused(n, operator, 1, x), [n.Identity(x) if operator == "Detach" else n.Softmax(x)]


@case("Softmax", "LogSoftmax", "SoftmaxGrad_13", "LogSoftmaxGrad_13")
def _(operator, r, n):
    axis = r.axis(len(shape := r.shape()))
    if "Grad" not in operator:
        return node(n, operator, r.floats(shape), axis=axis)
    return node(n, operator, r.floats(shape), r.floats(shape), axis=axis, **MS)


@case("Gemm")
def _(operator, r, n):
    (rows, inner, columns), (flips_a, flips_b) = r.wholes(1, 6, 3), r.wholes(0, 1, 2)
    operands = r.floats([rows, inner][:: 1 - 2 * flips_a]), r.floats([inner, columns][:: 1 - 2 * flips_b])
    bias = r.one_of([], [r.floats(r.broadcasting([rows, columns]))])
    return node(
        n, operator, *operands, *bias, alpha=r.one_of(1.0, r.real()), beta=r.real(), transA=flips_a, transB=flips_b
    )


@case("MatMul", "FusedMatMul")
def _(operator, r, n):
    batch, (rows, inner, columns) = r.shape(0)[:2], r.wholes(1, 6, 3)
    if operator == "MatMul":
        return node(
            n,
            operator,
            r.floats([*batch, rows, inner]),
            r.floats(r.one_of([inner], [*r.broadcasting(batch), inner, columns])),
        )
    flips_a, flips_b = r.wholes(0, 1, 2)
    a, b = batch + [rows, inner][:: 1 - 2 * flips_a], r.broadcasting(batch) + [inner, columns][:: 1 - 2 * flips_b]
    return node(n, operator, r.floats(a), r.floats(b), alpha=r.real(), transA=flips_a, transB=flips_b, **MS)


@case("Einsum")
def _(operator, r, n):
    equation, sizes = (
        r.one_of("ab,bc", "abc,adc->abd", "ab,c->ca", "aa,ab->b"),
        dict(zip("abcd", r.wholes(2, 5, 4), strict=True)),
    )
    terms = equation.partition("->")[0].split(",")
    return node(n, operator, *(r.floats([sizes[letter] for letter in term]) for term in terms), equation=equation)


@case("LayerNormalization", "LayerNormalizationGrad")
def _(operator, r, n):
    axis = r.whole(1, len(shape := r.shape(2, smallest=3)) - 1)
    x, scale, settings = r.floats(shape), r.floats(shape[axis:]), {"axis": axis, "epsilon": r.real() / 100}
    if operator == "LayerNormalization":
        return node(n, operator, x, scale, *r.one_of([], [r.floats(shape[axis:])]), outputs=3, **settings)
    statistics = [r.floats(shape[:axis] + [1] * (len(shape) - axis), 0.5, 1) for _ in range(2)]
    return node(n, operator, r.floats(shape), x, scale, *statistics, outputs=3, **settings, **MS)


@case("RmsNorm", "RmsNormGrad")
def _(operator, r, n):
    shape, epsilon = r.shape(2, smallest=2), r.real() / 100
    x, scale, gradient = r.floats(shape), r.floats(shape[-1:]), r.floats(shape)
    made = fused(n, "RmsNorm", 2, x, scale, epsilon=epsilon)
    expected = node(n, "SimplifiedLayerNormalization", x, scale, outputs=2, epsilon=epsilon)
    made += fused(n, "RmsNormGrad", 2, gradient, x, scale, made[1])
    return made, expected + node(
        n, "SimplifiedLayerNormalizationGrad", gradient, x, scale, expected[1], outputs=2, **MS
    )


@case("BatchNormalization", "BatchNormInternal", "BatchNormalizationGrad")
def _(operator, r, n):
    x, settings = r.floats(shape := r.shape(2, smallest=3)), {"epsilon": r.real() / 100, "momentum": r.real() / 2}
    vectors = [r.floats(shape[1:2], 0.5, 2) for _ in range(4)]
    if operator == "BatchNormalization":
        return node(n, operator, x, *vectors, **settings)
    if operator == "BatchNormInternal":
        return node(n, operator, x, *vectors, outputs=5, **settings, **MS)
    return node(n, operator, r.floats(shape), x, *vectors[:3], outputs=3, **settings, **MS)


@case("Conv", "ConvGrad", "ConvTranspose", "ConvTransposeGrad")
def _(operator, r, n):
    rank, group, inputs, outputs = r.wholes(1, 3, 4)
    kernel, strides, dilations = (np.array(r.wholes(1, most, rank)) for most in (3, 3, 2))
    sizes, pads = np.array(r.wholes(5, 7, rank)), np.reshape(r.wholes(0, 2, 2 * rank), (2, rank))
    settings = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads.ravel()}
    reach, weight = (kernel - 1) * dilations + 1, [group * outputs, inputs, *kernel]
    results = (sizes + pads.sum(0) - reach) // strides + 1
    if "Transpose" in operator:
        settings["output_padding"] = extra = r.random.integers(0, strides)
        weight, results = [group * inputs, outputs, *kernel], (sizes - 1) * strides + reach + extra - pads.sum(0)
    settings = {key: values.tolist() for key, values in settings.items()} | {"group": group}
    operands = r.floats([2, group * inputs, *sizes]), r.floats(weight)
    if "Grad" in operator:
        return node(n, operator, r.floats([2, group * outputs, *results]), *operands, outputs=3, **settings, **MS)
    return node(n, operator, *operands, *r.one_of([], [r.floats([group * outputs])]), **settings)


@case("MaxPool")
def _(operator, r, n):
    rank = r.whole(1, 3)
    settings = {"kernel_shape": r.wholes(2, 3, rank), "strides": r.wholes(1, 2, rank)}
    settings |= r.one_of(
        {"pads": r.wholes(0, 1, 2 * rank)},
        {"dilations": r.wholes(1, 2, rank)},
        {"ceil_mode": 1},
        {"auto_pad": r.one_of("SAME_UPPER", "SAME_LOWER", "VALID")},
    )
    return node(n, operator, r.floats([2, 3, *r.wholes(5, 8, rank)]), outputs=2, **settings)


@case("ImagePool", "ImagePoolGrad")
def _(operator, r, n):
    shape, window, strides, pads = [2, 3, *r.wholes(4, 8, 2)], r.wholes(2, 3, 2), r.wholes(1, 3, 2), r.wholes(0, 1, 2)
    x, settings = r.floats(shape), {"window": window, "strides": strides, "pads": pads}
    pooled, chosen = fused(n, "ImagePool", 2, x, **settings)
    expected, places = node(n, "MaxPool", x, outputs=2, kernel_shape=window, strides=strides, pads=2 * pads)
    made = [pooled, *fused(n, "ImagePoolGrad", 1, n.Sin(pooled), chosen, shape, **settings)]
    return made, [expected, n.MaxPoolGrad(n.Sin(expected), places, shape, **MS)]


@case("CrossEntropy", "DenseCrossEntropy")
def _(operator, r, n):
    (rows, width, classes), is_transposed = r.wholes(2, 9, 3), r.whole(0, 1)
    x, weight = r.floats([rows, width]), r.floats([width, classes][:: 1 - 2 * is_transposed])
    bias, labels, incoming = (
        r.one_of("", r.floats([classes])),
        r.ints([rows, 1], -classes, classes - 1),
        r.floats([rows, 1]),
    )
    logits = n.Gemm(x, weight, bias, transB=is_transposed)
    logs = n.LogSoftmax(logits)
    chosen = n.GatherElements(logs, labels, axis=1)
    gradient = n.LogSoftmaxGrad_13(n.GatherElementsGrad(incoming, [rows, classes], labels, axis=1, **MS), logs, **MS)
    if operator == "CrossEntropy":
        return fused(n, operator, 2, logits, labels, incoming), [chosen, gradient]
    of_weight = n.Gemm(*((gradient, x) if is_transposed else (x, gradient)), transA=1)
    expected = [
        chosen,
        n.Gemm(gradient, weight, transB=1 - is_transposed),
        of_weight,
        n.ReduceSum(gradient, [0], keepdims=0),
    ]
    return fused(n, operator, 4, x, weight, bias, labels, incoming, transB=is_transposed), expected


@case("Route", "ExpertProduct", "ExpertWeightGrad")
def _(operator, r, n):
    (tokens, picks, experts), (inputs, outputs), turned = r.wholes(1, 5, 3), r.wholes(1, 9, 2), r.whole(0, 1)
    index = r.ints([tokens, picks], 0, experts - 1)
    *routing, ends = fused(n, "Route", 5, index, experts=experts)
    order = np.argsort(flat := r.inputs[index].ravel(), kind="stable")
    if operator == "Route":
        expected = (each.reshape(tokens, picks) for each in (order // picks, order, order.argsort(), flat[order]))
        counts = np.bincount(flat, minlength=experts)
        return [*routing, ends], [n.Identity(each) for each in (*expected, counts.cumsum().astype(np.int32))]
    x, is_own = r.floats([tokens, picks, inputs]), np.eye(experts, dtype=np.float32)[flat[order].reshape(tokens, picks)]
    if operator == "ExpertProduct":
        stack = r.floats([experts, outputs, inputs] if turned else [experts, inputs, outputs])
        expected = n.Einsum(x, is_own, stack, equation=f"tki,tke,{'eoi' if turned else 'eio'}->tko")
        return fused(n, operator, 1, x, stack, ends, transB=turned, kind="float32"), [expected]
    dy, so_far = r.floats([tokens, picks, outputs]), r.one_of("", r.floats([experts, inputs, outputs]))
    expected = n.Add(n.Einsum(x, is_own, dy, equation="tki,tke,tko->eio"), so_far or np.float32(0))
    return fused(n, operator, 1, x, dy, ends, so_far, kind="float32"), [expected]


@case("AttentionMask", "FusedAttention", "FusedAttentionGrad")
def _(operator, r, n):
    (batch, groups, repeats), (queries, keys), width = r.wholes(1, 3, 3), r.wholes(2, 9, 2), r.one_of(3, 8)
    heads, scale = groups * repeats, r.real() / 2
    q, dy = (r.floats([batch, heads, queries, width]) for _ in range(2))
    k, v = (r.floats([batch, groups, keys, width]) for _ in range(2))
    bias = r.floats([*r.broadcasting([batch, heads, queries]), keys])
    shared = q, k, v, *fused(n, "AttentionMask", 3, bias, rank=4), "", ""
    saved = fused(n, "FusedAttention", 4, *shared, scale=scale, same_widths=(fuses := r.whole(0, 1)))
    made = [saved[0], *fused(n, "FusedAttentionGrad", 3, *shared, dy, *saved, scale=scale, same_widths=fuses)]
    return made, plain_attention(n, q, k, v, dy, bias, scale, [batch, groups, repeats, keys, width])


def plain_attention(n, q, k, v, dy, bias, scale, grouped):
    k, v = (n.Gather(each, np.arange(grouped[1] * grouped[2]) // grouped[2], axis=1) for each in (k, v))
    weights = n.Softmax(n.Add(n.FusedMatMul(q, k, transB=1, alpha=scale, **MS), bias))
    of_scores = n.Mul(n.SoftmaxGrad_13(n.FusedMatMul(dy, v, transB=1, **MS), weights, **MS), np.float32(scale))
    by_head = n.FusedMatMul(of_scores, q, transA=1, **MS), n.FusedMatMul(weights, dy, transA=1, **MS)
    by_group = (n.ReduceSum(n.Reshape(each, grouped), [2], keepdims=0) for each in by_head)
    return [n.MatMul(weights, v), n.MatMul(of_scores, k), *by_group]


@case("TextAttention", "TextAttentionGrad", "ByToken")
def _(operator, r, n):
    (groups, repeats), texts, width = r.wholes(1, 3, 2), [r.whole(1, 9), *r.wholes(0, 9, 3)], r.one_of(3, 8)
    heads, tokens, scale, band = groups * repeats, sum(texts), r.real() / 2, [r.whole(-1, 3), r.one_of(-1, 0, 2)]
    q, dy = (r.floats([1, heads, tokens, width]) for _ in range(2))
    k, v = (r.floats([1, groups, tokens, width]) for _ in range(2))
    shared = *fused(n, "ByToken", 1, q), k, v, r.input(np.cumsum([0, *texts], dtype=np.int32)), [9], "", ""
    saved = fused(n, "TextAttention", 4, *shared, scale=scale, band=band)
    made = [saved[0], *fused(n, "TextAttentionGrad", 3, *shared, dy, *saved, scale=scale, band=band)]

    text, ahead = np.repeat(np.arange(4), texts), np.arange(tokens) - np.arange(tokens)[:, None]
    is_seen = (text == text[:, None]) & (band[0] < 0 or -ahead <= band[0]) & (band[1] < 0 or ahead <= band[1])
    bias = n.constant(np.where(is_seen, 0, -np.inf).astype(np.float32))
    return made, plain_attention(n, q, k, v, dy, bias, scale, [1, groups, repeats, tokens, width])


@case("TwoProducts")
def _(operator, r, n):
    (rows, depth, rank, columns), turned = r.wholes(1, 6, 4), r.wholes(0, 1, 2)
    a, c, bias = r.floats([rows, depth]), r.floats([rows, rank]), r.one_of("", r.floats([columns]))
    b, d = (r.floats([size, columns][:: 1 - 2 * x]) for size, x in zip((depth, rank), turned, strict=True))
    thin = n.Gemm(c, r.floats([rank, rank]), "", factor := np.float32(r.real()))
    expected = n.Gemm(n.Mul(n.Gemm(c, n.made[-1].input[1]), factor), d, transB=turned[1])
    made = fused(n, operator, 1, a, b, thin, d, bias, transB=turned[0], transD=turned[1])
    return made, [n.Add(n.Gemm(a, b, bias, transB=turned[0]), expected)]


@case("Joined", "Diagonal", "Parts")
def _(operator, r, n):
    heights, width = r.wholes(1, 4, r.whole(2, 3)), r.whole(1, 3)
    blocks, last = [r.floats([2 * height, width]) for height in heights], len(heights) - 1
    joined, diagonal = *fused(n, "Joined", 1, *blocks, axis=0), *fused(n, "Diagonal", 1, *blocks)
    parts = [fused(n, "Parts", last + 1, x, shares=heights, diagonal=side) for side, x in enumerate([joined, diagonal])]
    padded = [n.Pad(x, [0, place * width, 0, (last - place) * width]) for place, x in enumerate(blocks)]
    expected = [n.Concat(*blocks, axis=0), n.Concat(*padded, axis=0), *map(n.Identity, blocks * 2)]
    return [joined, diagonal, *parts[0], *parts[1]], expected


@case("Sources", "Spread")
def _(operator, r, n):
    shape = r.shape()
    places = r.input(r.random.permutation(rows := shape[0] + r.whole(0, 4))[: shape[0]])
    made = fused(n, "Spread", 1, part := r.floats(shape), *fused(n, "Sources", 1, places, [rows]))
    return made, [n.ScatterND(np.zeros([rows, *shape[1:]], np.float32), n.Unsqueeze(places, [1]), part)]
