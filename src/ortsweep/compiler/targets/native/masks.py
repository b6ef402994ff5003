"""Turns the masks on attention's scores into the operands of the native kernels.

A mask that hides keys is taken apart. What is constant and leaves each query a run of keys, as a causal mask or a
sliding window does, becomes the ends of that run. The rest, such as padding, keeps its own shape. So neither needs an
element for each query and key.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from ortsweep.compiler.targets.attention_pattern import Attention, Mask
from ortsweep.compiler.targets.native.operators import ABSENT
from ortsweep.ir.attention import MASKING
from ortsweep.ir.edit import Nodes
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links

_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
_QUERIES_AT_ONCE = 256


class MaskOperands(NamedTuple):
    """Names of tensors, which csrc/attention.h describes. `spans` and `visible` may be ""."""

    bias: str
    spans: str
    visible: str
    hiding: str


class _Hiding(NamedTuple):
    """A key is visible where `tensor` is `shown`. Elsewhere its score becomes, or is added to, the filler."""

    tensor: str
    shown: bool | float
    filler: float


class Masks:
    """Builds the operands once for all attentions that have the same masks."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._made: dict[object, MaskOperands | None] = {}

    def operands(self, found: Attention, links: Links, n: Nodes) -> MaskOperands | None:
        """Returns None for masks that the kernels cannot apply."""
        masks = ((*node.input[:slot], "", *node.input[slot + 1 :]) for node, slot in found.masks)
        if (key := (found.shape, found.zeroes_empty_rows, *masks)) not in self._made:
            self._made[key] = self._build(found, links, n)
        return self._made[key]

    def _build(self, found: Attention, links: Links, n: Nodes) -> MaskOperands | None:
        (queries, keys), masks = found.shape[-2:], list(found.masks)
        replacing = [number for number, mask in enumerate(masks) if mask.node.op_type == "Where"]
        if len(replacing) > 1 or any(0 < number < len(masks) - 1 for number in replacing):
            return None
        if not isinstance(queries, int) or not isinstance(keys, int):
            return None
        hidings = ((number, self._hiding(links, masks[number])) for number in replacing or range(len(masks)))
        place, hiding = next((each for each in hidings if each[1]), (None, None))
        biases = [node.input[1 - slot] for number, (node, slot) in enumerate(masks) if number != place]
        bias = biases[0] if biases else n.constant(ABSENT)
        for other in biases[1:]:
            bias = n.Add(bias, other)
        if biases and not self._spans_all_keys(biases, keys):
            bias = n.Add(bias, np.zeros(keys, np.float32))
        spans, visible = self._apart(links, n, hiding, queries, keys) if hiding else ("", "")
        how = [hiding.filler if hiding else 0, not replacing, not replacing or place == 0, found.zeroes_empty_rows]
        return MaskOperands(bias, spans, visible, n.constant(np.array(how, np.float32)))

    def _spans_all_keys(self, tensors: list[str], keys: int) -> bool:
        return any(name in self._facts and self._facts[name].shape[-1:] == (keys,) for name in tensors)

    def _value(self, tensor: str) -> np.ndarray | None:
        return self._facts[tensor].value if tensor in self._facts else None

    def _number(self, tensor: str) -> float | None:
        return float(value.item()) if (value := self._value(tensor)) is not None and value.size == 1 else None

    def _hiding(self, links: Links, mask: Mask) -> _Hiding | None:
        node, slot = mask
        if node.op_type == "Where":
            filler = self._number(node.input[3 - slot])
            assert filler is not None, "the pattern takes no other Where"
            return _Hiding(node.input[0], slot == 1, filler)
        bias = self._unexpanded(links, node.input[1 - slot])
        if (values := self._value(bias)) is not None:
            filler = float(values.min())
            return _Hiding(bias, 0.0, filler) if filler <= MASKING and np.isin(values, [0, filler]).all() else None
        if choice := links.producer(bias, "Where"):
            for own in (1, 2):
                filler = self._number(choice.input[3 - own]) or 0
                if self._number(choice.input[own]) == 0 and filler <= MASKING:
                    return _Hiding(choice.input[0], own == 1, filler)
        return None

    def _unexpanded(self, links: Links, tensor: str) -> str:
        """The kernels broadcast by themselves."""
        while node := links.producer(tensor, "Expand", "Identity"):
            tensor = node.input[0]
        return tensor

    def _conditions(self, links: Links, tensor: str, shown: bool | float) -> Iterator[tuple[str, bool | float]]:
        """Tensors that must each have its value, for `tensor` to be `shown`."""
        node = links.producer(tensor := self._unexpanded(links, tensor), "Not", "And" if shown else "Or")
        if node is None:
            yield tensor, shown
            return
        for name in node.input:
            yield from self._conditions(links, name, not shown if node.op_type == "Not" else shown)

    def _apart(self, links: Links, n: Nodes, hiding: _Hiding, queries: int, keys: int) -> tuple[str, str]:
        first, end, others = np.zeros(queries, int), np.full(queries, keys), []
        for tensor, shown in self._conditions(links, hiding.tensor, hiding.shown):
            if (own := self._spans(links, tensor, shown, queries, keys)) is None:
                others.append((tensor, shown))
            else:
                first, end = np.maximum(first, own[0]), np.minimum(end, own[1])
        visible = ""
        for tensor, shown in others:
            holds = tensor if shown is True else n.Not(tensor) if shown is False else n.Equal(tensor, np.float32(shown))
            visible = n.And(visible, holds) if visible else holds
        if visible and not self._spans_all_keys([tensor for tensor, _ in others], keys):
            visible = n.And(visible, np.ones(keys, bool))
        spans = n.constant(np.stack([first, end], 1).astype(np.int32))
        return spans, visible and n.Cast(visible, to=TensorProto.FLOAT)

    def _spans(self, links: Links, tensor: str, shown: bool | float, queries: int, keys: int) -> np.ndarray | None:
        """Each query's first visible key and the end of them, if they are constant and lie together."""
        # A large mask is not folded, and is still the comparison of two small constants.
        comparison = links.producer(tensor, *_COMPARISONS)
        operands = [self._value(name) for name in (comparison.input if comparison else [tensor])]
        known = [each for each in operands if each is not None and all(size == 1 for size in each.shape[:-2])]
        if len(known) != len(operands):
            return None
        matrices = [np.broadcast_to(each.reshape(each.shape[-2:]), (queries, keys)) for each in known]
        parts = []
        for start in range(0, queries, _QUERIES_AT_ONCE):
            rows = [each[start : start + _QUERIES_AT_ONCE] for each in matrices]
            visible = (_COMPARISONS[comparison.op_type](*rows) if comparison else rows[0]) == shown
            first, count = visible.argmax(1), visible.sum(1)
            if np.any((count > 0) & (first + count != keys - visible[:, ::-1].argmax(1))):
                return None
            parts.append([first, first + count])
        return np.concatenate(parts, 1)
