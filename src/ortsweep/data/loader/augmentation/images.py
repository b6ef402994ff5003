"""Finds the image among a model's inputs, and how its pixels are stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.source import IMAGES
from ortsweep.data.shards.pb import listing
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.ir.inputs import Input

_SAMPLES_LOOKED_AT = 64
_ROUNDING = 1e-3  # that standardizing may leave, as a share of white


@dataclass(frozen=True)
class ImageInput:
    """The input that takes the images, with the shape in which the shards hold one."""

    name: str
    feature: str
    shape: tuple[int, ...]

    def planes(self, sample: np.ndarray) -> np.ndarray:
        """Returns a view of one sample as [channels, height, width]. Of three axes, the shorter end is the channels."""
        stored = sample.reshape(self.shape)
        if stored.ndim == 2:
            return stored[np.newaxis]
        return stored if self.shape[0] <= self.shape[2] else stored.transpose(2, 0, 1)


def find_image_input(shards: Shards, inputs: Sequence[Input]) -> ImageInput:
    """Returns the input that is fed with the tensor `images`, or else the only one whose samples have 2 or 3 axes."""
    possible = [
        ImageInput(each.name, each.feature, tuple(shape))
        for each in inputs
        if each.feature and each.name != LABELS and len(shape := shards.features[each.feature].shape) in (2, 3)
        if np.dtype(each.dtype).kind == "f"
    ]
    found = [each for each in possible if each.feature == IMAGES] or possible
    if len(found) != 1:
        remedy = f"Name the array of images '{IMAGES}'" if found else "Give images of 2 or 3 axes to an input of floats"
        raise UserError(
            f"`data.augment` needs one tensor of images, but the data has {listing(shards.features)}. "
            f"{remedy}, or remove the key."
        )
    return found[0]


def black_and_white(image: ImageInput, shards: Shards, description: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the value that the shards hold for either, in each channel, as [channels, 1, 1]."""
    scaling = description.get("scaling", {}).get(image.feature, {"mean": 0.0, "std": 1.0})
    mean, deviation = np.array(scaling["mean"]), np.array(scaling["std"])
    indices = np.unique(np.linspace(0, len(shards) - 1, _SAMPLES_LOOKED_AT).astype(np.int64))
    original = (shards.read(index, [image.feature])[image.feature] * deviation + mean for index in indices[:, None])
    ranges = np.array([(each.min(), each.max()) for each in original])
    lowest, highest = ranges.min(), ranges.max()
    white = 1 if highest <= 1 + _ROUNDING else 255
    if lowest < -_ROUNDING * white or highest > (1 + _ROUNDING) * white:
        raise UserError(
            f"`data.augment.color_jitter` needs pixels from 0 to 1 or to 255, but '{image.feature}' has {lowest:.3g} "
            f"to {highest:.3g}. Save the images unscaled and set `data.standardize: true`, or remove the key."
        )

    def stored(value: int) -> np.ndarray:
        return image.planes(np.broadcast_to((value - mean) / deviation, image.shape))[:, :1, :1].astype(np.float32)

    return stored(0), stored(white)
