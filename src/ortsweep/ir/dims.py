"""The sizes of a tensor's axes. Only this module reads or writes the text that ONNX stores for one that varies."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import TensorShapeProto

# What a program leaves open until it runs.
BATCH_SIZE = "batch"
LENGTH = "length"  # of a micro-batch's rows of text
CONTEXT = "context"  # of the stored rows, with all of their padding
RANK = "rank"  # of LoRA
TOKENS = "tokens"  # of a micro-batch, without padding
COUNTED = "counted"  # the rows that the output layer takes
Sizes = Mapping[str, int]

# For choices of the compiler that change only the speed.
_TYPICAL = {BATCH_SIZE: 1, LENGTH: 256, CONTEXT: 256, RANK: 8, TOKENS: 256, COUNTED: 256}
_SYMBOL = "|".join(_TYPICAL)
_TEXT = re.compile(rf"(?P<symbols>(?:(?:{_SYMBOL})\*?)*)(?P<factor>[\d.]+)?(?:~(?P<name>.+))?")


@dataclass(frozen=True)
class Dim:
    """The size of an axis that varies: `factor` times some symbols. ONNX stores it as text, such as `batch*length*12`.

    One with a `name` is irregular. That product is then only an estimate of it, and the name tells it from others.
    """

    symbols: tuple[str, ...]  # sorted
    factor: float = 1
    name: str = ""

    @classmethod
    def of_batch(cls, factor: int) -> "Dim":
        """The size of an axis that has `factor` elements for each sample."""
        return cls((BATCH_SIZE,), factor)

    @classmethod
    @functools.cache
    def parse(cls, text: str) -> "Dim":
        """The inverse of `str`. Any other text names an irregular size."""
        if not (match := _TEXT.fullmatch(text)) or not (match["symbols"] or match["name"]):
            return cls((BATCH_SIZE,), 1, text or "?")
        factor = float(match["factor"] or 1)
        symbols = tuple(sorted(re.findall(_SYMBOL, match["symbols"])))
        return cls(symbols, int(factor) if factor.is_integer() else factor, match["name"] or "")

    @property
    def is_multiple_of_batch(self) -> bool:
        return self.symbols == (BATCH_SIZE,) and not self.name

    def __str__(self) -> str:
        terms = [*self.symbols, *[f"{self.factor:.15g}"] * (self.factor != 1)]
        return "*".join(terms) + f"~{self.name}" * bool(self.name)

    def __repr__(self) -> str:
        return repr(str(self))  # shapes appear in error messages


BATCH = Dim.of_batch(1)
Size = int | Dim
Shape = tuple[Size, ...]


def symbol(name: str) -> Dim:
    """Returns the size that is just this symbol."""
    return Dim((name,))


def size_of(axis: TensorShapeProto.Dimension) -> Size:
    """Reads the size of one axis of a declared tensor."""
    return axis.dim_value if axis.HasField("dim_value") else Dim.parse(axis.dim_param)


def symbols_in(shape: Iterable[Size]) -> list[str]:
    """Lists the symbols of all sizes, each as often as it occurs."""
    return [each for size in shape if isinstance(size, Dim) for each in size.symbols]


def product(sizes: Sequence[Size]) -> Size:
    """Multiplies sizes."""
    factor = math.prod(size.factor if isinstance(size, Dim) else size for size in sizes)
    name = "x".join(size.name for size in sizes if isinstance(size, Dim) and size.name)
    symbols = tuple(sorted(symbols_in(sizes)))
    return Dim(symbols, factor, name) if factor and (symbols or name) else int(factor)


def bound(size: Size, values: Mapping[str, Size]) -> Size:
    """Returns the size with some of its symbols replaced."""
    if isinstance(size, int):
        return size
    return product([Dim((), size.factor, size.name), *(values.get(each, symbol(each)) for each in size.symbols)])


def is_regular(shape: Iterable[Size]) -> bool:
    """Whether each size is fixed, or exactly a product of symbols."""
    return not any(isinstance(size, Dim) and size.name for size in shape)


def is_fixed(shape: Iterable[Size]) -> bool:
    """Whether no size varies."""
    return all(isinstance(size, int) for size in shape)


def fixed_sizes(shape: Sequence[Size]) -> list[int]:
    """Returns the sizes as numbers. Raises ValueError if one varies."""
    if not is_fixed(shape):
        raise ValueError(f"the shape {list(shape)} is not fixed")
    return [size for size in shape if isinstance(size, int)]


def sizes_at(shape: Iterable[Size], values: Sizes) -> list[int]:
    """Returns the sizes for these values of all their symbols. An irregular one is estimated."""
    return [
        size if isinstance(size, int) else math.ceil(size.factor * math.prod(map(values.__getitem__, size.symbols)))
        for size in shape
    ]


def elements_per_sample(shape: Shape) -> int:
    """Counts the elements that a tensor has for a batch of one sample. Any other symbol gets a typical value."""
    return math.prod(sizes_at(shape, _TYPICAL))
