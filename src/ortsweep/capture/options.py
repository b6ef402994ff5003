"""All that an export is told."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ortsweep.config.settings import Model
from ortsweep.store.pretrained import Pretrained


@dataclass(frozen=True)
class ExportOptions:
    """Which model to export, and how it meets the data. A field without a comment is the config key of that name."""

    model: Model
    pretrained: Pretrained | None  # where the files of `model.huggingface` are
    seed: int
    loss: str  # for the user's function, the built-in one that needs the same model
    input_name_map: Mapping[str, str]
    description: Mapping[str, Any]  # the data's dataset.json, which is empty for ready shards
    outputs: int | None = None  # of the model, if they have been counted already
