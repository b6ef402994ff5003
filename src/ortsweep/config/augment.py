"""The section `data.augment`."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ortsweep.config.affects import GRAPH, WEIGHTS, setting
from ortsweep.config.losses import rules_of
from ortsweep.config.values import Section, show, typed
from ortsweep.errors import Impossible


def _switch(on: float, off: float) -> BeforeValidator:
    """Takes `true` for the usual strength, and `false` for none."""

    def strength(value: Any) -> Any:
        given = typed(value)
        return (on if given else off) if isinstance(given, bool) else given

    return BeforeValidator(strength)


class Augment(Section):
    """Random changes to each training image, drawn anew whenever it is read."""

    crop: Annotated[float, Field(gt=0, le=1), _switch(0.08, 1.0)] = setting(
        1.0, WEIGHTS, "A random crop keeps at least this share of the area, and is resized back. `true` is 0.08."
    )
    flip: bool = setting(False, WEIGHTS, "Mirror half of the images, left to right.")
    color_jitter: Annotated[float, Field(ge=0, le=1), _switch(0.4, 0.0)] = setting(
        0.0, WEIGHTS, "Brightness, contrast and saturation each change by up to this share. `true` is 0.4."
    )
    mixup: Annotated[float, Field(ge=0, allow_inf_nan=False), _switch(0.2, 0.0)] = setting(
        0.0, GRAPH, "Blend pairs of images and their labels, by a share from Beta(this, this). `true` is 0.2."
    )


def check_mixup(augment: Augment, loss: str, global_batch_size: int) -> None:
    """Refuses mixup where it would have no labels to blend, or no second image."""
    if not augment.mixup:
        return
    mixup = show("data.augment.mixup", augment.mixup)
    if not rules_of(loss).takes_mixup:
        raise Impossible(f"{mixup} needs a loss over two labels, which `loss: {loss}` is not. Remove one of them.")
    if global_batch_size == 1:
        raise Impossible(f"{mixup} blends the samples of one update, which has only one. Raise `global_batch_size`.")
