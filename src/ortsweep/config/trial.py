"""A trial: its resolved settings, its name, and where its files live."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import yaml

from ortsweep.config import keys
from ortsweep.config.checks import has_test_data, has_validation_data, ranks_of
from ortsweep.config.parse import parse, read_yaml
from ortsweep.config.resolve import resolve
from ortsweep.config.settings import Settings
from ortsweep.files import write_text

Stage = Literal["data", "models", "artifacts"]  # whose results several trials can share

DESCRIPTION = "dataset.json"  # beside converted shards
TOKENIZER = "tokenizer"  # a folder there, if one made them

# The keys, or whole sections, on which each stage's result depends. Each stage includes those before it.
# A name hashes only values that differ from their defaults, so a new key renames nothing.
_DATA_KEYS = ("train_data_dir", "data")
_FEED_KEYS = (*_DATA_KEYS, "input_name_map")
_EXPORT_KEYS = (*_FEED_KEYS, "model", "seed")
_GRAPH_KEYS = ("model_path", "loss", "weights_to_train", "weights_not_to_train", "use_mixed_precision", "use_bfloat16")
_PARTITION_KEYS = ("horizontal_parallel_size", "pipeline_parallel_size", "pipeline_partition_cut_list")
_LAYOUT_KEYS = (*_PARTITION_KEYS, "data_parallel_size", "deepspeed_zero", "sharding")
_TRAINING_KEYS = (
    *_EXPORT_KEYS,
    *_GRAPH_KEYS,
    *_LAYOUT_KEYS,
    *("shuffle_data", "batch_size", "global_batch_size", "num_updates", "num_epochs"),
    *("training_optimizer_name", "optimizer", "lr_params", "loss_scale", "checkpoint_to_load_path"),
    "is_perf_test",  # a speed test keeps no state, so it must not pass for the real run, nor replace it
)
_NOT_IN_NAME = ("lr_params.feed_name", "data.sha256", "data.test_sha256", "data.validation_sha256", "sharding.timeout")


def digest_of(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Trial:
    settings: Settings

    @classmethod
    def load(cls, frozen_config: str | Path) -> "Trial":
        return cls.from_config(read_yaml(Path(frozen_config)))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Trial":
        return cls(resolve(parse(config)).settings)

    @classmethod
    def from_shared_settings(cls, shared: str) -> "Trial":
        """A stand-in for the trials that share a stage. It has their folders, but no name."""
        return cls(parse(keys.overridden({}, json.loads(shared))))

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.settings.model_dump()

    def freeze(self) -> None:
        text = yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)
        if not self.config_file.is_file() or self.config_file.read_bytes() != text.encode():
            write_text(self.config_file, text)

    @cached_property
    def _changed(self) -> dict[str, Any]:
        values = {key: keys.get(self.config, key) for key in keys.DEFAULTS}
        for key in ("weights_to_train", "weights_not_to_train", "optimizer.no_decay"):
            values[key] = values[key] and sorted(set(values[key]))
        return {key: value for key, value in values.items() if value != keys.DEFAULTS[key]}

    def _among(self, sections: tuple[str, ...]) -> dict[str, Any]:
        return {key: value for key, value in self._changed.items() if key.partition(".")[0] in sections}

    @cached_property
    def name(self) -> str:
        settings = self.settings
        identity = {key: value for key, value in self._among(_TRAINING_KEYS).items() if key not in _NOT_IN_NAME}
        sizes = {
            "dp": settings.data_parallel_size,
            "tp": settings.horizontal_parallel_size,
            "pp": settings.pipeline_parallel_size,
        }
        words = [
            *(["perf"] if settings.is_perf_test else []),
            settings.training_optimizer_name.lower(),
            f"lr{settings.lr_params.initial_lr:g}".replace("+", ""),
            f"b{settings.global_batch_size}",
            *(f"{word}{size}" for word, size in sizes.items() if size > 1),
            *([f"zero{settings.deepspeed_zero.stage}"] if settings.deepspeed_zero.stage else []),
            digest_of(identity),
        ]
        return "-".join(words)

    @property
    def ranks(self) -> int:
        return ranks_of(self.settings)

    @property
    def layout(self) -> dict[str, Any]:
        """The settings that decide which rank holds what, where they differ from their defaults."""
        of_transport = ("sharding.communication_backend", "sharding.timeout", "sharding.overlap")
        return {key: value for key, value in self._among(_LAYOUT_KEYS).items() if key not in of_transport}

    def _values_for(self, stage: Stage) -> dict[str, Any]:
        # The seed reaches an ONNX file only at run time, so all seeds share its artifacts.
        model_keys = _FEED_KEYS if self.settings.model_path else _EXPORT_KEYS
        graph_keys = model_keys + _GRAPH_KEYS + _PARTITION_KEYS
        return self._among({"data": _DATA_KEYS, "models": _EXPORT_KEYS, "artifacts": graph_keys}[stage])

    def shared_folder(self, stage: Stage) -> Path:
        return self.output_dir / stage / digest_of(self._values_for(stage))

    def shared_settings(self, stage: Stage) -> str:
        """All that a stage's job may know, as JSON. It is the same for all trials that share the stage's folder."""
        return json.dumps(
            self._values_for(stage) | {"output_dir": self.settings.output_dir}, sort_keys=True, default=str
        )

    @property
    def output_dir(self) -> Path:
        return Path(self.settings.output_dir)

    @property
    def folder(self) -> Path:
        return self.output_dir / "trials" / self.name

    @property
    def config_file(self) -> Path:
        return self.folder / "config.yaml"

    @cached_property
    def data_folder(self) -> Path | None:
        """Where the conversion rule writes. None for ready shards."""
        return self.shared_folder("data") if self.settings.data else None

    @property
    def train_folder(self) -> Path:
        return self.data_folder / "train" if self.data_folder else Path(str(self.settings.train_data_dir))

    @property
    def test_folder(self) -> Path | None:
        if not has_test_data(self.settings):
            return None
        return self.data_folder / "test" if self.data_folder else Path(str(self.settings.test_data_dir))

    @property
    def validation_folder(self) -> Path | None:
        if not has_validation_data(self.settings):
            return None
        return self.data_folder / "validation" if self.data_folder else Path(str(self.settings.validation_data_dir))

    @property
    def model_file(self) -> Path:
        return Path(self.settings.model_path or self.shared_folder("models") / "model.onnx")

    @cached_property
    def artifacts_folder(self) -> Path:
        return self.shared_folder("artifacts")

    @property
    def state_folder(self) -> Path:
        """Holds the checkpoint written at the end of training or on a signal."""
        return self.folder / "checkpoints"

    @property
    def periodic_folder(self) -> Path | None:
        return Path(self.settings.checkpoints_dir) / self.name if self.settings.checkpoints_dir else None
