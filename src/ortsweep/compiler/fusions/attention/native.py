"""Puts two native kernels in the place of attention, forwards and backwards."""

from functools import partial

import numpy as np
from onnx import ModelProto

from ortsweep.compiler.fusions.attention.masks import Masks
from ortsweep.compiler.fusions.attention.pattern import Attention, View, before_repeating, replace_attention
from ortsweep.compiler.fusions.fusion import ABSENT, kernel
from ortsweep.ir.edit import Nodes, attribute
from ortsweep.ir.facts import Fact, Facts
from ortsweep.ir.links import Links

_NO_DROPOUT = [*3 * [np.zeros(0, np.int32)], ABSENT]


def fuse_attention(model: ModelProto, facts: Facts) -> None:
    """Replaces each attention that is recognized by the native kernels. Changes the model."""
    replace_attention(model, facts, partial(_fuse, facts, Masks(facts)))


def _fuse(facts: Facts, masks: Masks, found: Attention, links: Links, n: Nodes) -> list[str]:
    known = facts.get(found.result.tensor)
    if (known and known.dtype != np.float32) or (mask := masks.operands(found, links, n)) is None:
        return []
    q, k, v, y = found.query, found.key, found.value, found.result
    dy, dq, dk, dv = found.gradients or (None, None, None, None)
    keys, values = _of_groups(links, facts, k, dk), _of_groups(links, facts, v, dv)
    is_grouped = False
    if keys and values and keys[0] == values[0]:
        is_grouped, (_, k, dk), (_, v, dv) = True, keys, values
    of_query, of_key = (each.factor if each else 0 for each in (dq, dk))
    factors = np.array([q.factor * k.factor, k.factor * of_query, q.factor * of_key], np.float32) * found.scale
    shared = [q.tensor, k.tensor, v.tensor, mask.bias, *(found.dropout or _NO_DROPOUT)]
    hiding = mask.spans, mask.visible, mask.hiding
    made = kernel(n, "Attention", 1, *shared, [each.axes for each in (q, k, v, y)], factors, *hiding)
    if dy:
        layouts = [each.axes for each in (q, k, v, dy, dq or q, dk or k, dv or v)]
        wanted = [int(each is not None) for each in (dq, dk, dv)]
        made += kernel(n, "AttentionGrad", 3 + is_grouped, *shared, layouts, factors, dy.tensor, *hiding, wanted)
    facts |= {
        name: Fact(np.dtype(np.float32), (0,)) for name, old in zip(made, (y, dq, dk, dv), strict=False) if not old
    }
    renamed = {new: old.tensor for new, old in zip(made, (y, dq, dk, dv), strict=False) if old}
    for new, old in renamed.items():
        n.rename(new, old)
    return list(renamed.values())


def _of_groups(
    links: Links, facts: Facts, view: View, gradient: View | None
) -> tuple[object, View, View | None] | None:
    """The number of groups, and the keys or values with their gradient, before their heads are repeated."""
    if (found := before_repeating(links, facts, view, gradient)) is None:
        return None
    widened, total = found
    batch, groups, _, *rest = facts[widened].shape
    source = links.producer(widened, "Reshape", "Unsqueeze")
    known = facts.get(source.input[0]) if source else None
    if not source or not known or known.shape != (batch, groups, *rest) or facts[view.tensor].shape[1] == groups:
        return None
    view = view._replace(tensor=source.input[0])
    if transpose := links.producer(view.tensor, "Transpose"):
        view = View(transpose.input[0], attribute(transpose, "perm", [3, 2, 1, 0]), view.factor)
    if not gradient or not total:
        return groups, view, None
    narrowing = links.only_consumer(total, "Reshape", "Squeeze")
    if not narrowing or narrowing.output[0] not in facts or facts[narrowing.output[0]].shape != known.shape:
        return None
    gradient = gradient._replace(tensor=narrowing.output[0])
    if transpose := links.only_consumer(gradient.tensor, "Transpose"):
        axes = np.argsort(attribute(transpose, "perm", [3, 2, 1, 0])).tolist()
        gradient = View(transpose.output[0], axes, gradient.factor)
    return groups, view, gradient
