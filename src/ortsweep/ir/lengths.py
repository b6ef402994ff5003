"""The lengths at which a model of texts can run, and how much of each sample is padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_Batch = dict[str, np.ndarray]


@dataclass(frozen=True)
class Lengths:
    """The samples' full length, from which a micro-batch may be cut to any shorter one."""

    full: int
    inputs: Sequence[str]  # whose second axis is the text
    padding: Mapping[str, int]  # the inputs that show where a text ends, with the value that each has after that
    step: int = 16  # of which the shorter ones are multiples
    has_gaps: bool = True  # a training text's mask may have other values than 1 before its padding

    def of_texts(self, batch: _Batch) -> np.ndarray:
        """Returns each sample's length without the padding at its end."""
        is_text = np.logical_or.reduce([batch[name] != value for name, value in self.padding.items()])
        for mask in (batch[name] for name, value in self.padding.items() if value == 0):
            is_text[~mask.any(1)] = True  # where all is masked, attention spreads over the whole row
        return np.asarray((is_text * np.arange(1, is_text.shape[1] + 1)).max(1).clip(min=1))

    def needed_by(self, batch: _Batch) -> np.ndarray:
        """Returns, for each sample, the shortest length that holds its text."""
        return np.asarray(np.minimum(-(-self.of_texts(batch) // self.step) * self.step, self.full))

    def if_short(self, length: int) -> int | None:
        """Returns None for the full length, to which nothing need be cut."""
        return int(length) if length < self.full else None

    def cut(self, batch: _Batch, length: int) -> _Batch:
        """Returns the first `length` positions of each sample. One that has fewer gets padding."""

        def fitted(name: str) -> np.ndarray:
            if (lacking := length - (x := batch[name]).shape[1]) <= 0:
                return np.ascontiguousarray(x[:, :length])
            return np.pad(
                x, [(0, 0), (0, lacking), *[(0, 0)] * (x.ndim - 2)], constant_values=self.padding.get(name, 0)
            )

        return batch | {name: fitted(name) for name in self.inputs}


def cut_if_short(lengths: Lengths | None, batch: _Batch, length: int | None) -> _Batch:
    """Returns the batch as it is for a model without lengths, or for the full length, which is None."""
    return lengths.cut(batch, length) if lengths and length else batch
