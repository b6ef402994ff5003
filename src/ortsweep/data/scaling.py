"""Standardization and the means that fill gaps: fitted on the training part, kept in dataset.json, and applied."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortsweep.data.shards.pb import Batch

_DIGITS = 8  # of a deviation are kept: more than float32 has, and fewer than the cutting into chunks affects
_NOISE = 1e-13  # what rounding leaves as a constant's deviation, relative to its value


@dataclass(frozen=True)
class Moments:
    """The running count, mean and variance of a tensor's values, without those that are missing."""

    count: Any = 0
    mean: Any = 0.0
    squares: Any = 0.0  # of the distances from the mean, summed

    @classmethod
    def of(cls, values: np.ndarray, shape: tuple[int, ...]) -> "Moments":
        axes = (0, *(axis for axis, size in enumerate(shape, 1) if size == 1))
        known = ~np.isnan(values)
        count = known.sum(axes).reshape(shape)
        mean = values.sum(axes, np.float64, where=known).reshape(shape) / np.maximum(count, 1)
        return cls(count, mean, np.square(values - mean, dtype=np.float64).sum(axes, where=known).reshape(shape))

    def __add__(self, other: "Moments") -> "Moments":
        share, distance = other.count / np.maximum(self.count + other.count, 1), other.mean - self.mean
        squares = self.squares + other.squares + distance**2 * self.count * share
        return Moments(self.count + other.count, self.mean + distance * share, squares)

    def record(self, chosen: np.ndarray) -> dict[str, Any]:
        """Returns the mean and deviation to store. Values that are not chosen keep their scale, as do constant ones."""
        deviation = np.sqrt(self.squares / np.maximum(self.count, 1))
        deviation = np.where(chosen & (deviation > _NOISE * np.abs(self.mean)), deviation, 1)
        decimals = _DIGITS - np.floor(np.log10(deviation)).astype(int)
        rounded = np.vectorize(lambda value, places: round(float(value), int(places)) + 0.0)
        mean = np.where(chosen, self.mean, 0)
        return {"mean": rounded(mean, decimals).tolist(), "std": rounded(deviation, decimals).tolist()}


class Scaling:
    """Fills gaps and standardizes, with the means and deviations in a dataset's description."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self._fill = {name: np.array(means) for name, means in description.get("fill", {}).items()}
        self._scales = {
            name: (np.array(each["mean"]), np.array(each["std"]))
            for name, each in description.get("scaling", {}).items()
        }

    def apply(self, batch: Batch) -> Batch:
        """A reader's chunk as the shards hold it and the model takes it."""
        return {name: self._applied(name, values) for name, values in batch.items()}

    def _applied(self, name: str, values: np.ndarray) -> np.ndarray:
        if name in self._fill:
            values = np.where(np.isnan(values), self._fill[name], values)
        if name in self._scales:
            mean, deviation = self._scales[name]
            values = (values - mean) / deviation
        return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values

    def undo(self, name: str, values: np.ndarray) -> np.ndarray:
        """Returns standardized values of the tensor `name` on their original scale. They have a row for each sample."""
        if name not in self._scales:
            return values
        mean, deviation = self._scales[name]
        return values * deviation.ravel() + mean.ravel()
