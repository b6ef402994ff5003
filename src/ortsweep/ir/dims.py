"""The sizes of a tensor's axes. Only this module reads or writes the text that ONNX stores for one that varies."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from onnx import TensorShapeProto

_BATCH = "batch"


@dataclass(frozen=True)
class Dim:
    """The size of an axis that varies: `factor` times a symbol. ONNX stores it as text, such as `batch*12`.

    Only the batch size has multiples. Any other symbol is a name of which nothing more is known.
    """

    symbol: str
    factor: int = 1

    @classmethod
    def of_batch(cls, factor: int) -> "Dim":
        """The size of an axis that has `factor` elements for each sample."""
        return cls(_BATCH, factor)

    @classmethod
    def parse(cls, text: str) -> "Dim":
        """The inverse of `str`."""
        symbol, _, factor = text.partition("*")
        return cls(symbol, int(factor)) if symbol == _BATCH and factor.isdecimal() else cls(text)

    @property
    def is_multiple_of_batch(self) -> bool:
        return self.symbol == _BATCH

    def __str__(self) -> str:
        return self.symbol if self.factor == 1 else f"{self.symbol}*{self.factor}"

    def __repr__(self) -> str:
        return repr(str(self))  # shapes appear in error messages


BATCH = Dim.of_batch(1)

Size = int | Dim
Shape = tuple[Size, ...]


def size_of(axis: TensorShapeProto.Dimension) -> Size:
    """Reads the size of one axis of a declared tensor."""
    return axis.dim_value if axis.HasField("dim_value") else Dim.parse(axis.dim_param)


def is_regular(shape: Iterable[Size]) -> bool:
    """Whether each size is fixed, or a multiple of the batch size."""
    return all(isinstance(size, int) or size.is_multiple_of_batch for size in shape)


def is_fixed(shape: Iterable[Size]) -> bool:
    """Whether no size varies."""
    return all(isinstance(size, int) for size in shape)


def fixed_sizes(shape: Sequence[Size]) -> list[int]:
    """Returns the sizes as numbers. Raises ValueError if one varies."""
    if not is_fixed(shape):
        raise ValueError(f"the shape {list(shape)} is not fixed")
    return [size for size in shape if isinstance(size, int)]


def sizes_at(shape: Shape, batch_size: int) -> list[int]:
    """Returns the sizes for a batch of this size. One that varies in any other way counts as the batch size."""
    return [size if isinstance(size, int) else size.factor * batch_size for size in shape]


def elements_per_sample(shape: Shape) -> int:
    """Counts the elements that a tensor has for a batch of one sample."""
    return math.prod(sizes_at(shape, 1))
