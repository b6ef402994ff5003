"""A trial: its resolved settings, its name, and where its files live."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import yaml

from ortsweep.config import keys
from ortsweep.config.checks import has_test_data, has_validation_data, ranks_of
from ortsweep.config.metrics import OF_TRAINING, Metric, usual_direction
from ortsweep.config.parse import parse, read_yaml
from ortsweep.config.resolve import resolve
from ortsweep.config.settings import Settings
from ortsweep.errors import UserError
from ortsweep.files import write_text

Stage = Literal["data", "models", "artifacts"]  # whose results several trials can share

_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)

CONFIG = "config.yaml"
DESCRIPTION = "dataset.json"  # beside converted shards
TOKENIZER = "tokenizer"  # a folder there, if one made them

# The keys, or whole sections, on which each stage's result depends. Each stage includes those before it.
# A name hashes only values that differ from their defaults, so a new key renames nothing.
_DATA_KEYS = ("train_data_dir", "data")
_FEED_KEYS = (*_DATA_KEYS, "input_name_map")
_EXPORT_KEYS = (*_FEED_KEYS, "model", "seed", "loss")
_GRAPH_KEYS = ("model_path", "loss", "weights_to_train", "weights_not_to_train", "use_mixed_precision", "use_bfloat16")
_PARTITION_KEYS = ("horizontal_parallel_size", "pipeline_parallel_size", "pipeline_partition_cut_list")
_LAYOUT_KEYS = (*_PARTITION_KEYS, "data_parallel_size", "deepspeed_zero", "sharding")
_TRAINING_KEYS = (
    *_EXPORT_KEYS,
    *_GRAPH_KEYS,
    *_LAYOUT_KEYS,
    *("shuffle_data", "batch_size", "global_batch_size", "num_updates", "num_epochs"),
    *("training_optimizer_name", "optimizer", "lr_params", "loss_scale", "checkpoint_to_load_path"),
    *("executor", "torch_compile", "allow_tf32", "deterministic"),
    *("early_stopping", "export_best_weights", "perf_test_updates"),
    "is_perf_test",  # a speed test keeps no state, so it must not pass for the real run, nor replace it
)
_NOT_IN_NAME = {"lr_params.feed_name", "sharding.timeout", *(key for key in keys.DEFAULTS if key.endswith("sha256"))}


def digest_of(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Trial:
    settings: Settings
    scratch: Path | None = None
    """Stands in for its folder, for a run that must leave the real one alone."""

    @classmethod
    def load(cls, frozen_config: str | Path) -> "Trial":
        if not isinstance(config := read_yaml(Path(frozen_config)), dict):
            raise UserError(f"{frozen_config} holds no settings. Run the sweep again, which rewrites it.")
        return cls.from_config(config)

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

    def moved(self, output_dir: Path) -> "Trial":
        return Trial(self.settings.model_copy(update={"output_dir": str(output_dir)}))

    def freeze(self) -> None:
        self.write(self.config_file)

    def write(self, path: Path) -> None:
        text = yaml.dump(self.config, Dumper=_DUMPER, sort_keys=False, allow_unicode=True)
        if not path.is_file() or path.read_bytes() != text.encode():
            write_text(path, text)

    @cached_property
    def _changed(self) -> dict[str, Any]:
        values = keys.changed(self.config)
        unordered = ("weights_to_train", "weights_not_to_train", "optimizer.no_decay")
        return values | {key: sorted(set(values[key])) for key in unordered if key in values}

    def _among(self, sections: tuple[str, ...]) -> dict[str, Any]:
        return {key: value for key, value in self._changed.items() if key.partition(".")[0] in sections}

    @cached_property
    def _identity(self) -> dict[str, Any]:
        identity = {key: value for key, value in self._among(_TRAINING_KEYS).items() if key not in _NOT_IN_NAME}
        if self.is_steered_by_validation:
            identity |= self._among(("evaluation_period", "validation_data_dir")) | asdict(self.watched_metric)
        return identity

    @cached_property
    def point(self) -> str:
        """The same for trials that differ only in their seed."""
        return digest_of({key: value for key, value in self._identity.items() if key != "seed"})

    @cached_property
    def recipe(self) -> str:
        """The same for trials that differ only in their layout and micro-batch, and so should get the same weights."""
        ignored = (*_LAYOUT_KEYS, "batch_size")
        return digest_of({key: value for key, value in self._identity.items() if key.partition(".")[0] not in ignored})

    @cached_property
    def name(self) -> str:
        settings = self.settings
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
            digest_of(self._identity),
        ]
        return "-".join(words)

    @property
    def metric(self) -> Metric:
        sweep = self.settings.sweep
        return Metric(sweep.metric, sweep.direction or usual_direction(sweep.metric))

    @property
    def watched_metric(self) -> Metric:
        """Ranks the evaluations during training."""
        if self.metric.name not in OF_TRAINING:
            return self.metric
        return Metric("validation_loss" if has_validation_data(self.settings) else "test_loss", "min")

    @property
    def is_steered_by_validation(self) -> bool:
        return bool(self.settings.early_stopping.patience or self.settings.export_best_weights)

    @property
    def is_partitioned(self) -> bool:
        """Then only the graph can tell whether the layout is possible."""
        return self.ranks > self.settings.data_parallel_size

    @property
    def ranks(self) -> int:
        return ranks_of(self.settings)

    @property
    def backend(self) -> str:
        """The settings of a single rank name none."""
        return self.settings.sharding.communication_backend or "gloo"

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

    @cached_property
    def folder(self) -> Path:
        return self.scratch or self.output_dir / "trials" / self.name

    @property
    def config_file(self) -> Path:
        return self.folder / CONFIG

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
    def watched_folder(self) -> Path | None:
        """What evaluations during training read. The test data is spared where it can be."""
        return self.validation_folder or self.test_folder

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
        parent = self.settings.checkpoints_dir
        return Path(parent) / self.name if parent and not self.scratch else None

    def stop_record(self, stop: float) -> Path:
        """The figures after that share of the schedule."""
        return self.folder / "stops" / f"{stop}.json"
