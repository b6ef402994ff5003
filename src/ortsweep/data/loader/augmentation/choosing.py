"""Makes the transform that `data.augment` asks for, and refuses one that does not fit the data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortsweep.config.augment import Augment
from ortsweep.data.loader.augmentation.effects import ColourJitter, Crop, Effect, Effects, Flip
from ortsweep.data.loader.augmentation.images import ImageInput, black_and_white, find_image_input
from ortsweep.data.loader.augmentation.mixup import MixedLabels, Mixup
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.loader.transform import Transform
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.ir.inputs import Input


def augmentation(
    augment: Augment,
    shards: Shards,
    description: Mapping[str, Any],
    inputs: Sequence[Input],
    mixed_labels: MixedLabels,
    global_batch_size: int,
    seed: int,
) -> Transform | None:
    """Returns None if nothing is asked for. `description` is the shards' dataset.json."""
    if augment.model_dump() == Augment().model_dump():
        return None
    image, effects = find_image_input(shards, inputs), list[Effect]()
    if augment.crop < 1:
        effects.append(Crop(augment.crop))
    if augment.flip:
        effects.append(Flip())
    if effects:
        _refuse_maps("crop" if augment.crop < 1 else "flip", image, shards, inputs)
    if augment.color_jitter:
        effects.append(ColourJitter(augment.color_jitter, *black_and_white(image, shards, description)))
    each_alone = Effects(effects, image, seed)
    if not augment.mixup:
        return each_alone
    for each in (each for each in inputs if each.name != LABELS and np.dtype(each.dtype).kind != "f"):
        raise UserError(f"`data.augment.mixup` cannot blend the input '{each.name}', which is {each.dtype}. Remove it.")
    return Mixup(each_alone, augment.mixup, mixed_labels, global_batch_size, seed)


def _refuse_maps(key: str, image: ImageInput, shards: Shards, inputs: Sequence[Input]) -> None:
    """A segmentation's labels, for one, would no longer lie over their pixels."""
    for each in (each for each in inputs if each.feature):
        feature = shards.features[each.feature]
        if each.name != image.name and sum(size > 1 for size in feature.shape) > 1:
            raise UserError(
                f"`data.augment.{key}` would move the pixels of '{image.feature}', but not those of '{each.feature}', "
                f"which is {feature}. Use only `color_jitter` and `mixup`."
            )
