"""Says which inputs a compiled region takes. Each size and stride is a number times some symbols."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

_MOST_FACTORS = 3  # as in the scores of attention
# Inductor tunes a kernel, and orders its sums, for one size. That must follow from the region alone, or a result would
# depend on which trial had filled the cache.
_TYPICAL_ELEMENTS, _LEAST_TYPICAL, _MOST_TYPICAL = 2**27, 8, 16384


class Term(NamedTuple):
    """A number that may vary."""

    factor: Any
    symbols: tuple[int, ...] = ()

    def at(self, values: Sequence[Any]) -> Any:
        return math.prod((values[each] for each in self.symbols), start=self.factor) if self.symbols else self.factor


class Form(NamedTuple):
    """One input: a tensor, a list of numbers, or a number."""

    kind: torch.dtype | type
    sizes: tuple[Term, ...]
    strides: tuple[Term, ...] = ()


class Signature(NamedTuple):
    """All inputs of a region."""

    forms: tuple[Form, ...]
    tried: tuple[int, ...]  # for each symbol, a value at which the region is known to run

    @classmethod
    def of(cls, first: Sequence[Any], second: Sequence[Any]) -> "Signature | None":
        """Takes the inputs for two batches, in which each size that can vary has two values without a common factor.

        Returns None if a number varies that is no size.
        """
        outlines = [_paired(*both) for both in zip(first, second, strict=True)]
        if any(a != b and not isinstance(a, int) for sizes, _ in outlines for a, b in sizes):
            return None
        terms, pairs = dict[tuple[Any, Any], Term](), list[tuple[int, int]]()
        for axis in (0, 1):  # sizes first, since a stride may not show
            varying = {(a, b) for each in outlines for a, b in each[axis] if a != b}
            for a, b in sorted(varying - terms.keys(), key=lambda pair: (abs(pair[0]) // math.gcd(*pair), pair)):
                terms[a, b] = _term(a, b, pairs)
        kinds = (x.dtype if isinstance(x, Tensor) else type(x) if isinstance(x, int | float) else list for x in first)
        forms = (
            Form(kind, *(tuple(terms.get(pair, Term(pair[0])) for pair in numbers) for numbers in each))
            for kind, each in zip(kinds, outlines, strict=True)
        )
        return cls(tuple(forms), tuple(first for first, _ in pairs))

    @classmethod
    def of_rows(cls, matrices: Sequence[Tensor]) -> "Signature":
        """Any contiguous matrices that differ from these only in their number of rows, which they share."""
        return cls(
            tuple(Form(x.dtype, (Term(1, (0,)), Term(x.shape[1])), (Term(x.shape[1]), Term(1))) for x in matrices),
            (_LEAST_TYPICAL,),
        )

    def typical_values(self) -> list[int]:
        """Returns different values for the symbols, with which the largest tensor is about as large as is usual."""
        value = _MOST_TYPICAL
        for sizes in (form.sizes for form in self.forms if isinstance(form.kind, torch.dtype)):
            if degree := sum(len(size.symbols) for size in sizes):
                fixed = max(math.prod(size.factor for size in sizes), 1)
                value = min(value, round((_TYPICAL_ELEMENTS / fixed) ** (1 / degree)))
        return [max(value, _LEAST_TYPICAL) + number for number in range(len(self.tried))]

    def values_for(self, inputs: Sequence[Any]) -> list[int] | None:
        """Returns the symbols' values, or None if no values give these inputs' sizes."""
        values: list[Any] = [None] * len(self.tried)
        for axis in (1, 0):  # sizes last, since a stride may not show
            for form, x in zip(self.forms, inputs, strict=True):
                for term, number in zip(form.strides if axis else form.sizes, outline(x)[axis], strict=False):
                    if len(term.symbols) == 1 and number:
                        values[term.symbols[0]] = number // term.factor
        if not all(values):
            return None
        sizes = (tuple(size.at(values) for size in form.sizes) for form in self.forms)
        return values if list(sizes) == [outline(x)[0] for x in inputs] else None

    def other_strides(self, inputs: Sequence[Any], values: Sequence[int]) -> dict[int, list[int]]:
        """Returns the strides that are needed, for each of the inputs that has others."""
        found = {}
        for place, (form, x) in enumerate(zip(self.forms, inputs, strict=True)):
            needed, (sizes, strides) = [stride.at(values) for stride in form.strides], outline(x)
            if any(size > 1 and own != other for size, own, other in zip(sizes, strides, needed, strict=False)):
                found[place] = needed
        return found

    def zeros(self, device: torch.device) -> list[Any]:
        """Returns inputs of the tried sizes."""
        forms = (form for form in self.forms if isinstance(form.kind, torch.dtype))
        tensors = (
            torch.zeros([size.at(self.tried) for size in x.sizes], dtype=cast(torch.dtype, x.kind), device=device)
            for x in forms
        )
        return list(self.arranged(self.tried, tensors))

    def arranged(self, values: Sequence[Any], tensors: Iterator[Tensor]) -> Iterator[Any]:
        """Yields the inputs, of which all but the tensors follow from the symbols' values."""
        for kind, sizes, _ in self.forms:
            numbers = [size.at(values) for size in sizes]
            yield next(tensors) if isinstance(kind, torch.dtype) else numbers if kind is list else numbers[0]


def outline(x: Any) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Returns an input's sizes and strides. Along an axis of one element the stride means nothing."""
    if isinstance(x, Tensor):
        return tuple(x.shape), tuple(
            1 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)
        )
    return (tuple(x) if isinstance(x, list | tuple) else (x,)), ()


def _paired(first: Any, second: Any) -> list[list[tuple[Any, Any]]]:
    return [list(zip(*both, strict=True)) for both in zip(outline(first), outline(second), strict=True)]


def _term(a: int, b: int, pairs: list[tuple[int, int]]) -> Term:
    """`pairs` has both values of each symbol, and gets a new one if need be."""
    for count in range(1, _MOST_FACTORS + 1):
        for chosen in itertools.combinations_with_replacement(range(len(pairs)), count):
            first, second = (math.prod(pairs[each][side] for each in chosen) for side in (0, 1))
            if a % first == 0 and a // first * second == b:
                return Term(a // first, chosen)
    factor = math.gcd(a, b) * (-1 if a < 0 else 1)
    pairs.append((a // factor or 1, b // factor))
    return Term(factor, (len(pairs) - 1,))
