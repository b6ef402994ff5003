"""Takes the masks on attention's scores apart, for the native kernels and for attention within unpadded texts.

What leaves each query a run of keys, as a causal mask or a sliding window does, becomes the ends of that run. The rest,
such as padding, keeps its own shape. So neither needs an element for each query and key.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ortsweep.compiler.fusions.attention import positions
from ortsweep.compiler.fusions.attention.pattern import Attention, Mask
from ortsweep.compiler.fusions.fusion import ABSENT
from ortsweep.ir.attention import MASKING
from ortsweep.ir.dims import Shape, Size, fixed_sizes, is_fixed, product
from ortsweep.ir.edit import Nodes, attribute, optional_input
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links
from ortsweep.ir.sizes import are_at_hand, sizes_tensor

# Whether the second operand is an upper bound of the first, and whether it is a strict one.
_COMPARISONS = {
    "Less": (True, True),
    "LessOrEqual": (True, False),
    "Greater": (False, True),
    "GreaterOrEqual": (False, False),
}
_NO_END = 2**31 - 1
_Span = tuple[object, object]  # each query's first visible key, and the end of them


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

    def band(self, found: Attention, links: Links, is_padding: Callable[[str], bool]) -> tuple[int, int] | None:
        """Returns how many keys a query sees before and after its own, with -1 for all of its text.

        Returns None if the masks do anything else, apart from what `is_padding` says only hides the padding.
        """
        before = after = _NO_END
        for mask in found.masks:
            if mask.node.op_type == "Add" and is_padding(mask.node.input[1 - mask.slot]):
                continue
            if (hiding := self._hiding(links, mask)) is None:
                return None
            for tensor, shown in self._conditions(links, hiding.tensor, hiding.shown):
                if self._always_holds(links, tensor, shown) or is_padding(tensor):
                    continue
                if (own := self._band(links, tensor, shown, found.shape[-2:])) is None:
                    return None
                before, after = min(before, own[0]), min(after, own[1])
        if min(before, after) < 0:  # a query does not see itself, and so some see nothing
            return None
        return -1 if before == _NO_END else before, -1 if after == _NO_END else after

    def _band(self, links: Links, tensor: str, shown: bool | float, sizes: Shape) -> tuple[int, int] | None:
        if comparison := self._comparison(links, tensor, shown, sizes):
            bounds, step, is_upper = comparison
            if (first := positions.first_position(links, self._facts, bounds)) is None:
                return None
            return (_NO_END, first + step - 1) if is_upper else (-first - step, _NO_END)
        if triangle := self._triangle(links, tensor, shown, sizes):
            return (_NO_END, triangle[0] - 1) if triangle[1] else (-triangle[0], _NO_END)
        # The distance between a query and a key, in either direction, is at most a number.
        test = links.producer(tensor, "LessOrEqual", "Less") if shown is True else None
        distance = test and links.producer(test.input[0], "Abs")
        difference = distance and links.producer(distance.input[0], "Sub")
        if not test or not difference or (most := self._number(test.input[1])) is None:
            return None
        if {positions.first_position(links, self._facts, name) for name in difference.input} != {0}:
            return None
        is_of_pairs = self._facts[difference.output[0]].shape[-2:] == sizes
        return (reach := int(most) - (test.op_type == "Less"), reach) if is_of_pairs else None

    def _always_holds(self, links: Links, tensor: str, shown: bool | float) -> bool:
        return self._number(tensor) == shown or (
            shown is True and positions.holds_everywhere(links, self._facts, tensor)
        )

    def _build(self, found: Attention, links: Links, n: Nodes) -> MaskOperands | None:
        (queries, keys), masks = found.shape[-2:], list(found.masks)
        replacing = [number for number, mask in enumerate(masks) if mask.node.op_type == "Where"]
        if len(replacing) > 1 or any(0 < number < len(masks) - 1 for number in replacing):
            return None
        if not are_at_hand([queries, keys]):
            return None
        hidings = ((number, self._hiding(links, masks[number])) for number in replacing or range(len(masks)))
        place, hiding = next((each for each in hidings if each[1]), (None, None))
        biases = [node.input[1 - slot] for number, (node, slot) in enumerate(masks) if number != place]
        bias = biases[0] if biases else n.constant(ABSENT)
        for other in biases[1:]:
            bias = n.Add(bias, other)
        if biases and not self._spans_all_keys(biases, keys):
            bias = n.Add(bias, n.Expand(np.float32(0), sizes_tensor([keys])))
        spans, visible = self._apart(links, n, hiding, queries, keys) if hiding else ("", "")
        how = [hiding.filler if hiding else 0, not replacing, not replacing or place == 0, found.zeroes_empty_rows]
        return MaskOperands(bias, spans, visible, n.constant(np.array(how, np.float32)))

    def _spans_all_keys(self, tensors: list[str], keys: Size) -> bool:
        return any(name in self._facts and self._facts[name].shape[-1:] == (keys,) for name in tensors)

    def _value(self, tensor: str) -> np.ndarray | None:
        return self._facts[tensor].value if tensor in self._facts else None

    def _number(self, tensor: str) -> float | None:
        return positions.number(self._facts, tensor)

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

    def _apart(self, links: Links, n: Nodes, hiding: _Hiding, queries: Size, keys: Size) -> tuple[str, str]:
        column, others = sizes_tensor([queries, 1]), []
        first, end = n.Expand(0, column), n.Expand(sizes_tensor([keys]), column)
        for tensor, shown in self._conditions(links, hiding.tensor, hiding.shown):
            if self._always_holds(links, tensor, shown):
                continue
            finders = self._of_comparison, self._of_triangle, self._of_constant
            if own := next(filter(None, (find(links, n, tensor, shown, (queries, keys)) for find in finders)), None):
                first, end = n.Max(first, own[0]), n.Min(end, own[1])
            else:
                others.append((tensor, shown))
        visible = ""
        for tensor, shown in others:
            holds = tensor if shown is True else n.Not(tensor) if shown is False else n.Equal(tensor, np.float32(shown))
            visible = n.And(visible, holds) if visible else holds
        if visible and not self._spans_all_keys([tensor for tensor, _ in others], keys):
            visible = n.And(visible, n.Expand(np.True_, sizes_tensor([keys])))
        spans = n.Cast(n.Concat(first, end, axis=1), to=TensorProto.INT32)
        return spans, visible and n.Cast(visible, to=TensorProto.FLOAT)

    def _of_comparison(self, links: Links, n: Nodes, tensor: str, shown: bool | float, sizes: Shape) -> _Span | None:
        if (comparison := self._comparison(links, tensor, shown, sizes)) is None:
            return None
        bounds, step, is_upper = comparison
        edge = n.Add(n.Reshape(bounds, [-1, 1]), step)
        return (0, edge) if is_upper else (edge, _NO_END)

    def _comparison(self, links: Links, tensor: str, shown: bool | float, sizes: Shape) -> tuple[str, int, bool] | None:
        """The keys' numbers are compared with a bound for each query, as in a causal mask or a sliding window.

        Returns the bounds, what makes them an edge of the span, and whether that is its end.
        """
        if (node := links.producer(tensor, *_COMPARISONS)) is None:
            return None
        for (numbers, bounds), is_swapped in [(node.input, False), (node.input[::-1], True)]:
            start, known = self._first_number(links, numbers, sizes[1]), self._facts.get(bounds)
            if start is not None and known and known.shape[-2:] == (sizes[0], 1) == (product(known.shape), 1):
                is_upper, is_strict = _COMPARISONS[node.op_type]
                is_upper, is_strict = is_upper ^ is_swapped ^ (not shown), is_strict ^ (not shown)
                return bounds, (is_upper != is_strict) - start, is_upper
        return None

    def _first_number(self, links: Links, tensor: str, keys: Size) -> int | None:
        is_of_keys = tensor in self._facts and self._facts[tensor].shape[-1:] == (keys,)
        return positions.first_position(links, self._facts, tensor) if is_of_keys else None

    def _of_triangle(self, links: Links, n: Nodes, tensor: str, shown: bool | float, sizes: Shape) -> _Span | None:
        if (triangle := self._triangle(links, tensor, shown, sizes)) is None:
            return None
        edge = n.Add(n.Unsqueeze(n.Range(0, n.Squeeze(sizes_tensor(sizes[:1])), 1), [1]), triangle[0])
        return (0, edge) if triangle[1] else (edge, _NO_END)

    def _triangle(self, links: Links, tensor: str, shown: bool | float, sizes: Shape) -> tuple[int, bool] | None:
        """A triangle of ones, as PyTorch writes `is_causal`.

        Returns what makes a query's number an edge of its span, and whether that is its end.
        """
        if (test := links.producer(tensor, "Equal")) and self._number(test.input[1]) == 0:
            tensor, shown = test.input[0], not shown
        node = links.producer(tensor, "Trilu")
        if node is None or tensor not in self._facts or self._facts[tensor].shape != sizes:
            return None
        diagonal = self._number(node.input[1]) if optional_input(node, 1) else 0
        if diagonal is None or not self._number(self._unexpanded(links, node.input[0])):
            return None
        is_upper = bool(attribute(node, "upper", 1))
        return int(diagonal) + (not is_upper), is_upper != bool(shown)

    def _of_constant(self, links: Links, n: Nodes, tensor: str, shown: bool | float, sizes: Shape) -> _Span | None:
        """The visible keys of each query lie together."""
        values = self._value(tensor)
        if values is None or not is_fixed(sizes) or math.prod(values.shape[:-2]) != 1:
            return None
        visible = np.broadcast_to(values.reshape(values.shape[-2:]) == shown, fixed_sizes(sizes))
        first, count = visible.argmax(1), visible.sum(1)
        if np.any((count > 0) & (first + count != visible.shape[1] - visible[:, ::-1].argmax(1))):
            return None
        return first[:, np.newaxis], (first + count)[:, np.newaxis]
