"""Pairs the shards' tensors with a model's inputs, and makes batches in the model's names, types and shapes."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from ortsweep.config.values import show
from ortsweep.data.shards.pb import Batch, Feature, listing
from ortsweep.data.shards.reader import Shards
from ortsweep.data.shifting import are_unshifted, shifted
from ortsweep.errors import UserError, suggest
from ortsweep.ir.inputs import Input

LABELS = "labels"
IGNORED_LABEL = -100


def pair_names(inputs: Sequence[str], features: Mapping[str, Feature], name_map: Mapping[str, str]) -> dict[str, str]:
    """The feature for each input: by the map, else by name. A lone unpaired input takes a lone unpaired feature."""
    for feature, name in name_map.items():
        entry = show("input_name_map", {feature: name})
        if feature not in features:
            raise UserError(f"{entry}: the shards have no tensor '{feature}'. {suggest(feature, features)}")
        if name not in inputs:
            raise UserError(f"{entry}: the model has no input '{name}'. {suggest(name, inputs)}")
    pairs = {name: name for name in inputs if name in features and name not in name_map}
    pairs |= {name: feature for feature, name in name_map.items()}

    unpaired = [name for name in inputs if name not in pairs]
    spare = [feature for feature in features if feature not in pairs.values() and feature != LABELS]
    if len(unpaired) == len(spare) == 1 and unpaired != [LABELS]:
        pairs[unpaired.pop()] = spare[0]
    if unpaired:
        raise UserError(
            f"The data has no tensor for the input '{unpaired[0]}'; it has {listing(features)}. "
            f"Name the right one in `input_name_map: {{NAME: {unpaired[0]}}}`."
        )
    return {name: pairs[name] for name in inputs}


def fitted_shape(wanted: Input, feature: Feature) -> tuple[int, ...] | None:
    """The shape in which the feature feeds the input: its own, or another where no order of axes is in doubt."""
    given, shape = feature.shape, list(wanted.shape)
    if len(shape) == len(given) and all(size in (None, actual) for size, actual in zip(shape, given, strict=True)):
        return given
    if shape == [None] and math.prod(given) == 1:
        return (1,)
    sizes = tuple(size for size in shape if size is not None)
    if len(sizes) < len(shape) or math.prod(sizes) != math.prod(given):
        return None
    long_axes = [[size for size in each if size > 1] for each in (sizes, given)]
    return sizes if long_axes[0] == long_axes[1] or min(map(len, long_axes)) <= 1 else None


class Feed:
    """Reads batches from shards as the inputs of a model. Making one checks that the shards fit those inputs.

    An input without a feature gets what is `given` under its name: one number, or one for each sample.
    """

    def __init__(
        self, shards: Shards, inputs: Collection[Input], given: Mapping[str, float | np.ndarray] | None = None
    ) -> None:
        self._shards, self.given = shards, dict(given or {})
        self._inputs = [(wanted, self._shape_for(wanted)) for wanted in inputs if wanted.feature]
        self._computed = [wanted for wanted in inputs if not wanted.feature]
        self._features = tuple(wanted.feature for wanted, _ in self._inputs)
        self.shifts_labels = any(x.continues and are_unshifted(shards, x.feature, x.continues) for x in inputs)

    def __len__(self) -> int:
        return len(self._shards)

    def _shape_for(self, wanted: Input) -> tuple[int, ...]:
        feature = self._shards.features.get(wanted.feature)
        if feature is None:
            raise UserError(
                f"{self._shards.folder} has no tensor '{wanted.feature}', only {listing(self._shards.features)}. "
                "Give the training and test data the same tensors."
            )
        shape = fitted_shape(wanted, feature)
        if shape is None or feature.dtype.kind not in "biuf":
            sizes = ", ".join("any" if size is None else str(size) for size in wanted.shape)
            raise UserError(
                f"{self._shards.folder}: '{wanted.feature}' is {feature} for each sample, but the model needs "
                f"{wanted.dtype} [{sizes}] as '{wanted.name}'. Change the data, the model or `loss`."
            )
        return shape

    def batch(self, indices: np.ndarray) -> Batch:
        stored = self._shards.read(indices, self._features)
        return {
            wanted.name: self._converted(stored[wanted.feature], wanted, indices).reshape(len(indices), *shape)
            for wanted, shape in self._inputs
        } | {wanted.name: self._without_feature(wanted, indices) for wanted in self._computed}

    def _without_feature(self, wanted: Input, indices: np.ndarray) -> np.ndarray:
        if (values := self.given.get(wanted.name, wanted.stand_in)) is None:
            return _stand_in(wanted, indices)
        return np.asarray(np.broadcast_to(values, len(self))[indices], wanted.dtype)

    def check_groups(self, together: int) -> None:
        """Refuses shards that do not hold whole groups of that many samples."""
        if len(self) % together:
            raise UserError(
                f"{self._shards.folder} has {len(self):,} samples, but the loss takes groups of {together}. "
                "Complete the last group, or remove it."
            )

    def check_whole_numbers(self) -> None:
        """Reads every class, yes-or-no label and token, and refuses one that is out of range."""
        if bounded := [each for each, _ in self._inputs if np.dtype(each.dtype).kind != "f" or each.is_probability]:
            feed = Feed(self._shards, bounded)
            for indices, _ in cut_micro_batches(len(self), 1024, None):
                feed.batch(indices)

    def labelled_samples(self, ignores_labels: bool, first: int = 0) -> Iterator[int]:
        """Yields the samples that have a label which is not ignored, from sample `first` on and wrapping around."""
        labels = Feed(self._shards, [each for each, _ in self._inputs if each.name == LABELS])
        for places, _ in cut_micro_batches(len(self), 256, None):
            indices = (places + first) % len(self)
            if ignores_labels:
                indices = indices[(labels.batch(indices)[LABELS].reshape(len(indices), -1) != IGNORED_LABEL).any(1)]
            yield from indices.tolist()

    def _converted(self, stored: np.ndarray, wanted: Input, indices: np.ndarray) -> np.ndarray:
        values = stored
        if stored.dtype != wanted.dtype:
            with np.errstate(invalid="ignore"):
                values = stored.astype(wanted.dtype)
            if values.dtype.kind != "f":
                self._refuse(values != stored, stored, wanted, indices, f"whole numbers ({wanted.dtype})")
        if wanted.ignores_minus_one:
            values = np.where(values == -1, IGNORED_LABEL, values)
        # Seen without their sign, negative numbers are too large as well.
        if wanted.choices is not None and values.view(f"u{values.itemsize}").max() >= min(
            wanted.choices, 1 << 8 * values.itemsize - 1
        ):
            outside = (values < 0) | (values >= wanted.choices)
            if wanted.name == LABELS:
                outside &= values != IGNORED_LABEL
            self._refuse(outside, stored, wanted, indices, f"0 to {wanted.choices - 1}")
        if wanted.is_probability:
            self._refuse(
                ~((values >= 0) & (values <= 1)) & (values != IGNORED_LABEL), stored, wanted, indices, "0 to 1"
            )
        return shifted(values, IGNORED_LABEL) if wanted.continues and self.shifts_labels else values

    def _refuse(self, wrong: np.ndarray, stored: np.ndarray, wanted: Input, indices: np.ndarray, allowed: str) -> None:
        if wrong.any():
            place = tuple(np.argwhere(wrong)[0])
            hints = [" The labels are numbered from 0 if `data.categorical` names them."] * (wanted.name == LABELS)
            if hints and stored[place] == -1 and not wanted.ignores_minus_one:
                hints.append(
                    f' If -1 means "no label", set `data.missing: drop` for a table, or write {IGNORED_LABEL}.'
                )
            raise UserError(
                f"{self._shards.folder}: '{wanted.feature}' holds {stored[place]} in sample {indices[place[0]]}, "
                f"but the model takes {allowed} as '{wanted.name}'. Change the data, the model or `loss`."
                + "".join(hints)
            )


def _stand_in(wanted: Input, indices: np.ndarray) -> np.ndarray:
    """Its values differ from place to place, so that the guard notices one that is read for another."""
    size = math.prod(shape := [size or 1 for size in wanted.shape])
    return np.cos(indices[:, np.newaxis] * size + np.arange(size)).astype(wanted.dtype).reshape(len(indices), *shape)


def cut_micro_batches(samples: int, batch_size: int, fixed_size: int | None) -> Iterator[tuple[np.ndarray, float]]:
    """Yields the samples of each run of a model, and the factor with which that run's results count.

    A model with a fixed batch size takes each sample that is left over as a whole batch of copies.
    """
    size = fixed_size or batch_size
    whole = samples - samples % size if fixed_size else samples
    for first in range(0, whole, size):
        yield np.arange(first, min(first + size, whole)), 1.0
    for position in range(whole, samples):
        yield np.full(size, position), 1 / size
