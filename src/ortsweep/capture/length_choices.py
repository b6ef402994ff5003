"""Finds the lengths of text at which a module's Python code would decide otherwise than it did in the trace.

Under the tracer each size is a tensor. So what the code computes from sizes can be recorded, and be computed again for
any length without running the model.
"""

import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from ortsweep.capture.watching import READING, Visit, caller
from ortsweep.data.readers.text import POSITION_IDS

_LONGEST = 2**21  # tokens, up to which a change is sought
_NEIGHBOURS = 16


@dataclass(frozen=True)
class Formula:
    """A value as a function of the length. Equal formulas have the same `text`."""

    at: Callable[[int], Any]
    text: str
    numbers: frozenset[int] = frozenset()  # that it names, and so may single out

    def outcome(self, length: int) -> str:
        try:
            return repr(self.at(length))
        except Exception:  # the module itself then fails at this length
            return ""

    def nearest_change(self, start: int, upwards: bool) -> int | None:
        """Returns the first length on that side of `start` at which the value is another."""
        usual, sign = self.outcome(start), 1 if upwards else -1
        steps = {*range(1, _NEIGHBOURS), *(2**power for power in range(_LONGEST.bit_length())), start - 1}
        steps |= {sign * (number + near - start) for number in self.numbers for near in (-1, 0, 1)}

        def differs(step: int) -> bool:
            return self.outcome(start + sign * step) not in (usual, "")

        last = 0
        for step in sorted(step for step in steps if step > 0 and 0 < start + sign * step <= _LONGEST):
            if differs(step):
                return start + sign * bisect.bisect_left(range(step), True, last + 1, key=differs)
            last = step
        return None


class SizeWatcher(TorchFunctionMode):
    """Records each value that Python reads and that follows from the length alone.

    `earlier` has watched a run at another length, which tells the sizes that change with it from those that equal it
    by chance. The reads in `answers` get those values instead of their own.
    """

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        weights: Iterable[Tensor],
        length: int,
        earlier: "SizeWatcher | None" = None,
        answers: Mapping[Visit, Any] | None = None,
    ) -> None:
        super().__init__()
        self.length, self._earlier, self._answers = length, earlier, answers or {}
        self._most_elements = len(next(iter(inputs.values()))) * (length + 1)
        self._formulas = WeakIdKeyDictionary(dict.fromkeys([*inputs.values(), *weights]))  # None for the data
        if POSITION_IDS in inputs:
            self._formulas[inputs[POSITION_IDS]] = Formula(lambda length: torch.arange(length)[None], POSITION_IDS)
        self._visits = Counter[str]()
        self.sizes: dict[Visit, list[int]] = {}
        self.reads: dict[Visit, Formula] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name in ("size", "numel") or func == Tensor.shape.__get__:  # type: ignore[attr-defined]
            self._note_sizes(result if isinstance(result, tuple) else (result,))
            return result
        given = tree_leaves((args, kwargs))
        formulas = [self._formulas[x] for x in given if isinstance(x, Tensor) and x in self._formulas]
        if name in READING and formulas and all(formulas):
            self.reads[visit := self._visit()] = self._call(func, args, kwargs or {})
            return self._answers.get(visit, result)
        if formulas and isinstance(made := args[0] if name == "__setitem__" else result, Tensor | tuple | list):
            is_followed = all(formulas) and isinstance(result, Tensor) and self._is_small(result)
            formula = self._call(func, args, kwargs or {}) if is_followed else None
            self._formulas.update({x: formula for x in tree_leaves(made) if isinstance(x, Tensor)})
        return result

    def _visit(self) -> Visit:
        place = caller()[0]
        self._visits[place] += 1
        return place, self._visits[place]

    def _is_small(self, x: Tensor) -> bool:
        """A mask of all pairs of tokens would fill the memory at other lengths."""
        return int(x.numel()) <= self._most_elements and [*map(int, x.shape)].count(self.length) <= 1

    def _note_sizes(self, sizes: tuple[Any, ...]) -> None:
        self.sizes[visit := self._visit()] = values = [*map(int, sizes)]
        if not self._earlier:
            return
        length, other = self.length, self._earlier.length
        before = self._earlier.sizes.get(visit, [])
        before = before if len(before) == len(values) else [other if x == length else x for x in values]
        for size, now, then in zip(sizes, values, before, strict=True):
            if isinstance(size, Tensor) and now != then:
                self._formulas[size] = _line_through(length, now, Fraction(now - then, length - other))

    def _call(self, func: Any, args: Any, kwargs: Any) -> Formula:
        bound = tree_map(lambda x: self._formulas.get(x, x) if isinstance(x, Tensor) else x, (args, kwargs))
        parts = [x.tolist() if isinstance(x, Tensor) else x for x in tree_leaves(bound)]

        def value(x: Any, length: int) -> Any:
            return x.at(length) if isinstance(x, Formula) else x.clone() if isinstance(x, Tensor) else x

        def at(length: int) -> Any:
            positional, named = tree_map(lambda x: value(x, length), bound)
            return func(*positional, **named)

        numbers = (x.numbers if isinstance(x, Formula) else {x} if type(x) is int else () for x in parts)
        text = str(hash((func, *(x.text if isinstance(x, Formula) else repr(x) for x in parts))))
        return Formula(at, text, frozenset().union(*numbers))


def _line_through(length: int, size: int, slope: Fraction) -> Formula:
    start = size - slope * length
    return Formula(lambda other: torch.tensor(int(start + slope * other)), f"{start} + {slope} x")
