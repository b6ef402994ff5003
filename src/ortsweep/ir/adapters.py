"""LoRA's adapters in a compiled model: their names, and the weights that they stand for once they are merged."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

Read = Callable[[str], np.ndarray]  # returns a weight by its name

_ENDINGS = (".lora_A.weight", ".lora_B.weight")  # PEFT's


def adapter_of(weight: str) -> tuple[str, str]:
    """Returns the names of a weight's adapter: A of shape [rank, inputs], and B of shape [outputs, rank].

    Those of a mixture's experts have a first axis more, as their weight has.
    """
    a, b = (weight.removesuffix(".weight") + ending for ending in _ENDINGS)
    return a, b


def rows_of(table: str) -> str:
    """Returns the name of what is added to a table's rows for `Adapters.tokens`, of shape [tokens, width]."""
    return f"{table.removesuffix('.weight')}.token_rows"


def is_adapter(name: str) -> bool:
    """Whether a tensor is named as the A or the B of an adapter."""
    return name.endswith(_ENDINGS)


@dataclass(frozen=True)
class Adapters:
    """Each adapted layer adds `((dropout(x) A^T) * scale) B^T` to its result. Without LoRA there are no layers."""

    layers: dict[str, bool] = field(default_factory=dict)  # whether each weight is [outputs, inputs], or its transpose
    scale: float = 1.0
    dropout: float = 0.0
    tokens: list[int] = field(default_factory=list)  # whose rows train too
    tables: list[str] = field(default_factory=list)  # the embedding and the output layer that have those rows

    def __bool__(self) -> bool:
        return bool(self.layers)

    @property
    def matrices(self) -> list[str]:
        """The A and the B of each layer."""
        return [name for weight in self.layers for name in adapter_of(weight)]

    @property
    def names(self) -> list[str]:
        """Those, and the change in each table's rows."""
        return [*self.matrices, *map(rows_of, self.tables)]

    def merged(self, name: str, read: Read) -> np.ndarray:
        """Returns a weight of the user's model, with its adapter added to it if it has one."""
        if name in self.tables:
            table = np.array(read(name))
            table[self.tokens] += read(rows_of(name))
            return table
        if name not in self.layers:
            return read(name)
        a, b = map(read, adapter_of(name))
        a = a * np.float32(self.scale)
        change = b @ a if self.layers[name] else a.swapaxes(-1, -2) @ b.swapaxes(-1, -2)
        return np.asarray(np.add(change, read(name), out=change))
