"""Linear operators, as matrix products."""

import numpy as np
from onnx import helper

from ortsweep.ir import dims
from ortsweep.ir.edit import OPSET, Nodes, declare
from ortsweep.ir.rewrite import Op, Rewrites, like, reshaped
from ortsweep.runtime.onnxruntime import sessions

REWRITES = Rewrites()


def _along(n: Nodes, x: str, rank: int, axis: int, matrix: np.ndarray) -> str:
    """Multiplies each vector along `axis` by the matrix, which is [old size, new size]."""
    if axis == rank - 1:
        return n.MatMul(x, matrix.astype(np.float32))
    swap = [{axis: rank - 1, rank - 1: axis}.get(each, each) for each in range(rank)]
    return n.Transpose(n.MatMul(n.Transpose(x, perm=swap), matrix.astype(np.float32)), perm=swap)


@REWRITES.of("Resize")
def _resize(op: Op, n: Nodes) -> str:
    """Every mode of interpolation treats the axes one by one."""
    if op.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise op.unsupported("crops to a region")
    rank, result = len(op.shape()), op.x
    attributes = {key: value for key, value in op.attributes.items() if key not in ("axes", "keep_aspect_ratio_policy")}
    given = op.constant(2)
    axes = [axis % rank for axis in op.get("axes", range(rank))]
    scales = dict(zip(axes, given, strict=True)) if given is not None and given.size else {}
    for axis, (old, new) in enumerate(zip(op.shape(), op.output_shape, strict=True)):
        if old == new and scales.get(axis, 1) == 1:
            continue
        old, new = op.fixed([old, new])
        # Four axes, because ONNX Runtime has cubic interpolation only for images.
        unit = Nodes("unit")
        target = [np.array([1, 1, 1, scales[axis]], np.float32)] if scales else ["", [old, 1, 1, new]]
        resized = unit.Resize(unit.Unsqueeze("x", [1]), "", *target, **attributes)
        unit.Squeeze(resized, [1], output="y")
        result = _along(n, result, rank, axis, _applied_to_unit_vectors(unit, old))
    return result


def _applied_to_unit_vectors(unit: Nodes, size: int) -> np.ndarray:
    """The matrix of nodes that take `x` of shape [vectors, 1, size] to `y` linearly."""
    graph = helper.make_graph(unit.made, "unit", [declare("x", np.float32, [size, 1, size])], [])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    return sessions.run(sessions.watching(model, ["y"], 1), {"x": np.eye(size, dtype=np.float32)[:, None]})["y"][:, 0]


@REWRITES.of("AveragePool")
def _average_pool(op: Op, n: Nodes) -> str:
    sizes, result = op.fixed(op.shape()[2:]), op.x
    for index, size in enumerate(sizes):
        own = {
            key: value[index :: len(sizes)] if isinstance(value, list) else value
            for key, value in op.attributes.items()
        }
        unit = Nodes("unit")
        unit.AveragePool("x", output="y", **own)
        result = _along(n, result, len(sizes) + 2, index + 2, _applied_to_unit_vectors(unit, size))
    return result


@REWRITES.of("CumSum")
def _running_sum(op: Op, n: Nodes) -> str:
    axis = op.required_constant(1).item() % len(op.shape())
    (size,) = op.fixed(op.shape()[axis : axis + 1])
    earlier = np.triu(np.ones((size, size)), op.get("exclusive", 0))
    return _along(n, op.x, len(op.shape()), axis, earlier.T if op.get("reverse") else earlier)


@REWRITES.of("LRN")
def _local_response(op: Op, n: Nodes) -> str:
    (channels,), window = op.fixed(op.shape()[1:2]), op.get("size")
    offsets = np.subtract.outer(np.arange(channels), np.arange(channels))
    band = (offsets >= -((window - 1) // 2)) & (offsets <= window // 2)
    energy = _along(n, n.Mul(op.x, op.x), len(op.shape()), 1, band * op.get("alpha", 1e-4) / window)
    return n.Mul(op.x, n.Pow(n.Add(energy, op.real("bias", 1)), -op.real("beta", 0.75)))


@REWRITES.of("MatMul")
def _vectors_as_matrices(op: Op, n: Nodes) -> str | None:
    if len(op.shape(0)) > 1 and len(op.shape(1)) > 1:
        return None
    left = op.x if len(op.shape(0)) > 1 else n.Reshape(op.x, [1, -1])
    right = op.inputs[1] if len(op.shape(1)) > 1 else n.Reshape(op.inputs[1], [-1, 1])
    return like(n, n.MatMul(left, right), n.MatMul(*op.inputs))


@REWRITES.of("Conv", "ConvTranspose")
def _explicit_convolution(op: Op, n: Nodes) -> str | None:
    """Spells out every attribute, for the gradient to read."""
    kernel = op.fixed(op.shape(1)[2:])
    rank = len(kernel)
    strides, dilations = op.get("strides", [1] * rank), op.get("dilations", [1] * rank)
    explicit = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "group": op.get("group", 1)}
    explicit["pads"] = op.get("pads", [0] * 2 * rank)
    extra = op.get("output_padding", [0] * rank)
    if op.type == "ConvTranspose":
        explicit["output_padding"] = extra
    mode = op.get("auto_pad", "NOTSET")
    if mode.startswith("SAME") or op.get("output_shape"):
        sizes = [op.fixed(shape[2:]) for shape in (op.shape(), op.output_shape)]
        large, small = map(np.array, sizes if op.type == "Conv" else reversed(sizes))
        total = np.maximum((small - 1) * strides + (np.array(kernel) - 1) * dilations + 1 + extra - large, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        explicit["pads"] = [*before.tolist(), *(total - before).tolist()]
    return None if explicit == op.attributes else getattr(n, op.type)(*op.inputs, **explicit)


@REWRITES.of("Einsum")
def _einsum(op: Op, n: Nodes) -> str:
    terms, wanted = _subscripts(op)
    sizes = {letter: size for slot, term in enumerate(terms) for letter, size in zip(term, op.shape(slot), strict=True)}
    if any(len(set(term)) < len(term) for term in terms):
        raise op.unsupported("takes a diagonal")

    def arranged(x: str, term: str, *groups: str) -> str:
        """Sums the letters that are in no group away, and makes one axis of each group."""
        order = "".join(groups)
        if summed := [axis for axis, letter in enumerate(term) if letter not in order]:
            x, term = n.ReduceSum(x, summed, keepdims=0), "".join(letter for letter in term if letter in order)
        x = x if term == order else n.Transpose(x, perm=[term.index(letter) for letter in order])
        return reshaped(n, x, [dims.product([sizes[letter] for letter in group]) for group in groups])

    result, term = op.x, terms[0]
    for slot, other in enumerate(terms[1:], 1):
        needed = wanted + "".join(terms[slot + 1 :])
        shared = "".join(letter for letter in term if letter in other and letter in needed)
        summed = "".join(letter for letter in term if letter in other and letter not in needed)
        left, right = ("".join(c for c in each if c in needed and c not in shared) for each in (term, other))
        product = n.MatMul(
            arranged(result, term, shared, left, summed), arranged(op.inputs[slot], other, shared, summed, right)
        )
        term = shared + left + right
        result = reshaped(n, product, [sizes[letter] for letter in term])
    return arranged(result, term, *wanted)


def _subscripts(op: Op) -> tuple[list[str], str]:
    """With digits in the place of each ellipsis."""
    given, arrow, wanted = op.get("equation").replace(" ", "").partition("->")
    widths = [len(op.shape(slot)) - len(term.replace("...", "")) for slot, term in enumerate(given.split(","))]
    digits = "0123456789"[: max(widths)]
    terms = [
        term.replace("...", digits[len(digits) - width :]) for term, width in zip(given.split(","), widths, strict=True)
    ]
    once = "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    return terms, wanted.replace("...", digits) if arrow else digits + once
