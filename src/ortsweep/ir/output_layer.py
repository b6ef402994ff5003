"""Finds the dense layer that makes a model's logits, and builds the nodes that every loss in chunks needs for it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from ortsweep.ir.edit import Nodes, attribute, optional_input
from ortsweep.ir.exported import stops_gradient
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links

Declare = Callable[[str], str]  # notes the shape of a tensor like the logits, and returns its name


class Shaping(NamedTuple):
    """Of a layer's result `z`, the logits are `scale * z`, or `cap * tanh(scale * z)` unless the cap is 0."""

    scale: float = 1.0
    cap: float = 0.0

    @property
    def slope(self) -> float:
        """The logits' derivative where `z` is 0."""
        return self.scale * (self.cap or 1)

    def apply(self, n: Nodes, z: str, declared: Declare = str) -> tuple[str, str]:
        """Adds the nodes, and returns the logits and the result of the tanh, or "" without one."""
        z = z if self.scale == 1 else declared(n.Mul(z, np.float32(self.scale)))
        return (declared(n.Mul(tanh := declared(n.Tanh(z)), np.float32(self.cap))), tanh) if self.cap else (z, "")

    def gradient(self, n: Nodes, errors: str, incoming: str, tanh: str, declared: Declare) -> str:
        """Returns that of `z`, from the probabilities less their targets, and the gradient of each row's result."""
        errors = declared(n.Mul(errors, n.Mul(incoming, np.float32(-self.slope))))
        return declared(n.Mul(errors, declared(n.Sub(np.float32(1), declared(n.Mul(tanh, tanh)))))) if tanh else errors


class OutputLayer(NamedTuple):
    """A product with a matrix, and the way from there to the logits."""

    product: NodeProto  # a Gemm or a MatMul, of the rows as they are
    weight: str  # before any copy or transposition
    class_axis: int  # of that
    bias: str  # or ""
    shaping: Shaping
    offsets: np.ndarray | None  # a constant that is added at the very end
    between: list[str]  # the tensors from the logits back to the product's result


def find_output_layer(links: Links, facts: Facts, logits: str) -> OutputLayer | None:
    """Returns None if the logits are made in any other way."""
    scale, cap, offsets, bias, between = 1.0, 0.0, None, "", [logits]
    while (node := links.producer(between[-1])) and node.op_type not in ("Gemm", "MatMul"):
        source, kind = node.input[0] if node.input else "", node.op_type
        if factor := factor_of(links, facts, node):
            source, scale = factor[0], scale * factor[1]
        elif kind == "Tanh" and not cap:
            scale, cap = 1.0, scale
        elif kind == "Add" and (term := _added_term(links, facts, node)):
            source, other = term
            if links.producer(_original(links, source), "Gemm", "MatMul") and not _is_constant(links, facts, other):
                bias = _original(links, other)
            elif (scale, cap) == (1, 0) and offsets is None and _is_constant(links, facts, other):
                offsets = _constant(links, facts, other)
            else:
                return None
        elif kind != "Reshape" and not _changes_nothing(node):
            return None
        between.append(source)
    if not node or attribute(node, "transA") or not attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1:
        return None
    if bias and optional_input(node, 2):
        return None
    weight, class_axis = _original(links, node.input[1]), 1 - attribute(node, "transB", 0)
    if (turned := links.producer(weight, "Transpose")) and attribute(turned, "perm", [1, 0]) == [1, 0]:
        weight, class_axis = _original(links, turned.input[0]), 1 - class_axis
    return OutputLayer(node, weight, class_axis, bias or optional_input(node, 2), Shaping(scale, cap), offsets, between)


def factor_of(links: Links, facts: Facts, node: NodeProto) -> tuple[str, float] | None:
    """Returns the other operand of a product or quotient with one constant number, and what it is multiplied by."""
    for slot in {"Mul": (1, 0), "Div": (1,)}.get(node.op_type, ()):
        if (value := _constant(links, facts, node.input[slot])) is not None and value.size == 1 and value.item():
            return node.input[1 - slot], float(value.item() if node.op_type == "Mul" else 1 / value.item())
    return None


def log_sum_exp(n: Nodes, logits: str) -> tuple[str, str, str]:
    """Returns that for each row, its highest logit, and where this is. LogSoftmax has the fastest kernel for it."""
    best = n.ArgMax(logits, axis=1)
    highest = n.GatherElements(logits, best, axis=1)
    return n.Sub(highest, n.GatherElements(n.LogSoftmax(logits, axis=1), best, axis=1)), highest, best


def _added_term(links: Links, facts: Facts, add: NodeProto) -> tuple[str, str] | None:
    """The computed operand, and the other one, if that is a weight or a constant."""
    for computed, other in (add.input, add.input[::-1]):
        if not links.producer(_original(links, other)) or _is_constant(links, facts, other):
            return computed, other
    return None


def _changes_nothing(node: NodeProto) -> bool:
    is_float = node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT
    return is_float or (node.op_type == "Identity" and not stops_gradient(node))


def _original(links: Links, tensor: str) -> str:
    while (node := links.producer(tensor)) and _changes_nothing(node):
        tensor = node.input[0]
    return tensor


def _is_constant(links: Links, facts: Facts, tensor: str) -> bool:
    return _constant(links, facts, tensor) is not None


def _constant(links: Links, facts: Facts, tensor: str) -> np.ndarray | None:
    if node := links.producer(tensor := _original(links, tensor), "Constant"):
        return None if (value := attribute(node, "value")) is None else numpy_helper.to_array(value)
    return facts[tensor].value if tensor in facts else None
