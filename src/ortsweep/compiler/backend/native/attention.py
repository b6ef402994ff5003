"""Puts two native kernels in the place of attention, forwards and backwards."""

from functools import partial

import numpy as np
from onnx import ModelProto

from ortsweep.compiler.backend.attention_pattern import Attention, replace_attention
from ortsweep.compiler.backend.native.operators import ABSENT, kernel
from ortsweep.ir.edit import Nodes
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links

_NO_MASK = [*3 * [np.zeros(0, np.int32)], ABSENT]


def fuse_attention(model: ModelProto, facts: Facts) -> None:
    """Replaces each attention that is recognized by the native kernels. Changes the model."""
    replace_attention(model, facts, partial(_fuse, facts))


def _fuse(facts: Facts, found: Attention, links: Links, n: Nodes) -> list[str]:
    """The kernels take one bias that is added, and compute all three gradients."""
    biases = [mask.node.input[1 - mask.slot] for mask in found.masks if mask.node.op_type == "Add"]
    fitting = [name for name in biases if name in facts and facts[name].shape[-1:] == found.shape[-1:]]
    if not found.gradients or found.zeroes_empty_rows or not len(fitting) == len(found.masks) < 2:
        return []
    q, k, v, y, (dy, dq, dk, dv) = found.query, found.key, found.value, found.result, found.gradients
    if not (dq and dk and dv):
        return []
    factors = np.array([q.factor * k.factor, k.factor * dq.factor, q.factor * dk.factor], np.float32) * found.scale
    shared = [q.tensor, k.tensor, v.tensor, *(biases or [ABSENT]), *(found.dropout or _NO_MASK)]
    made = kernel(n, "Attention", 1, *shared, [each.axes for each in (q, k, v, y)], factors)
    layouts = [each.axes for each in (q, k, v, dy, dq, dk, dv)]
    made += kernel(n, "AttentionGrad", 3, *shared, layouts, factors, dy.tensor)
    for new, old in zip(made, (y, dq, dk, dv), strict=True):
        n.rename(new, old.tensor)
    return [each.tensor for each in (y, dq, dk, dv)]
