"""Where results live: a trial's own files, and the shared ones that it learns from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ortsweep.config.identity import Identity, Shared
from ortsweep.config.settings import Settings
from ortsweep.ir import teacher
from ortsweep.store import records
from ortsweep.store.blueprint import BLUEPRINT
from ortsweep.store.digests import Digests

CONFIG = "config.yaml"  # in a trial's folder
KEPT = "kept"  # a folder there
DESCRIPTION = "dataset.json"  # beside converted shards
TOKENIZER = "tokenizer"  # a folder there, if one made them
CHECKPOINT_INDEX = "index.json"
RECEIPTS = "receipts"  # in the output folder


def digests_in(output_dir: Path) -> Digests:
    """Returns what hashes files for the results in that folder."""
    return Digests(output_dir / RECEIPTS / "hashes")


@dataclass(frozen=True)
class TrialPaths:
    """Where one trial writes. records.py names the small files in its folder."""

    name: str
    folder: Path
    periodic_checkpoints: Path | None
    has_adapters: bool

    @classmethod
    def of(cls, settings: Settings, name: str) -> "TrialPaths":
        periodic = Path(settings.checkpoints_dir, name) if settings.checkpoints_dir else None
        return cls(name, Path(settings.output_dir, "trials", name), periodic, settings.lora is not None)

    @property
    def weights(self) -> Path:
        """The file with the weights at the end of training."""
        return self.folder / (records.ADAPTERS if self.has_adapters else records.MODEL)

    @property
    def stopped_weights(self) -> Path:
        """The same at the last stop of a search that the trial has reached, until it finishes."""
        return self.folder / "stops" / self.weights.name

    def exports_of(self, weights: Path) -> list[Path]:
        """Returns what is made on demand beside one of those two files, and is outdated when that is."""
        merged = [records.MODEL, records.MODEL_DATA] * self.has_adapters
        return [weights.with_name(name) for name in (*merged, records.HUGGINGFACE, records.PEFT_ADAPTER)]

    @property
    def config(self) -> Path:
        return self.folder / CONFIG

    @property
    def checkpoints(self) -> Path:
        """The folder of the checkpoint that is written at the end of training, or on a signal."""
        return self.folder / "checkpoints"

    @property
    def checkpoint_folders(self) -> list[Path]:
        return [self.checkpoints, *filter(None, [self.periodic_checkpoints])]

    @property
    def attempts(self) -> Path:
        return self.folder / "attempts"

    @property
    def full_gpu_mark(self) -> Path:
        """Exists if a full GPU failed the last evaluation, so that the retry asks for no more of the host's memory."""
        return self.folder / "evaluation.gpu_was_full"

    @property
    def removal_mark(self) -> Path:
        """Exists from when the trial is taken out of a running sweep, until a sweep has it again."""
        return self.folder / "removed"

    def kept(self, result: Path) -> Path:
        """Returns where the second copy of one of the trial's results is."""
        return self.folder / KEPT / result.relative_to(self.folder)

    def stop_record(self, stop: float) -> Path:
        """Returns the file with the trial's figures after that share of its schedule."""
        return self.folder / "stops" / f"{stop}.json"

    def for_replay(self, stop: float) -> "TrialPaths":
        """Returns the paths of a temporary copy, which trains up to the stop and leaves the trial itself untouched."""
        return replace(self, folder=self.stop_record(stop).with_suffix(".replay"), periodic_checkpoints=None)


@dataclass(frozen=True)
class DataFolders:
    """The folders of a trial's shards."""

    converted: Path | None  # holds the other three and the description. None for the user's ready shards
    train: Path
    validation: Path | None
    test: Path | None
    digests: Digests

    @property
    def watched(self) -> Path | None:
        """What evaluations during training read. The test data is spared where it can be."""
        return self.validation or self.test


@dataclass(frozen=True)
class Inputs:
    """The files that a trial's results are made from."""

    data: DataFolders
    model: Path
    artifacts: Path
    verdict: Path  # the guard's record
    starting_checkpoint: Path | None
    is_steered_by_validation: bool  # then its weights depend on the watched data too
    metrics: Mapping[str, str]  # the function for each name
    ranking_function: str | None  # the one of those names that ranks trials and evaluations
    output_dir: Path
    loss_args: Mapping[str, Any]

    @property
    def blueprint(self) -> Path:
        """The folder that the export of a Hugging Face model writes beside it."""
        return self.model.with_name(BLUEPRINT)

    @property
    def teacher(self) -> Path:
        """The export of the teacher, if the loss takes one."""
        return self.model.parent / teacher.FOLDER / self.model.name

    @classmethod
    def of(cls, settings: Settings, identity: Identity) -> "Inputs":
        def shared(kind: Shared) -> Path:
            return Path(settings.output_dir, kind, identity.id_of(kind))

        converted, start = shared("data") if settings.data else None, settings.checkpoint_to_load_path

        def shards(part: str) -> Path:
            return converted / part if converted else Path(getattr(settings, f"{part}_data_dir"))

        validation = shards("validation") if settings.has_validation_data else None
        test = shards("test") if settings.has_test_data else None
        return cls(
            DataFolders(converted, shards("train"), validation, test, digests_in(Path(settings.output_dir))),
            Path(settings.model_path or shared("models") / "model.onnx"),
            shared("artifacts"),
            shared("guards").with_suffix(".json"),
            Path(start) if start else None,
            settings.is_steered_by_validation,
            settings.metric_functions,
            settings.ranking_function,
            Path(settings.output_dir),
            settings.loss_args,
        )
