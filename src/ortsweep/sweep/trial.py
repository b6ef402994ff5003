"""A trial: one set of resolved settings, with what follows from them."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from ortsweep.config import keys
from ortsweep.config.identity import Identity, Shared
from ortsweep.config.parse import parse, read_yaml
from ortsweep.config.resolve import resolve
from ortsweep.config.settings import Settings
from ortsweep.errors import UserError
from ortsweep.files import write_text
from ortsweep.memory.capacity import Capacity
from ortsweep.memory.fitting import changes_to_fit, fitted
from ortsweep.memory.footprint import Footprint, read_footprint
from ortsweep.store import records
from ortsweep.store.compiled import read_program
from ortsweep.store.migrate import current_config
from ortsweep.store.paths import Inputs, TrialPaths

_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


@dataclass(frozen=True)
class Trial:
    """Ties together a trial's `settings`, `identity`, `paths` and `inputs`. Components take only the part they need."""

    settings: Settings
    chosen: tuple[str, ...] = field(default=(), compare=False)  # the keys that planning filled in for its model

    @classmethod
    def load(cls, frozen_config: str | Path) -> "Trial":
        """Reads the `config.yaml` in a trial's folder."""
        if not isinstance(config := read_yaml(Path(frozen_config)), dict):
            raise UserError(f"{frozen_config} holds no settings. Run the sweep again, which rewrites it.")
        return cls.from_config(current_config(config, is_frozen=True))

    @classmethod
    def from_config(cls, config: dict[str, Any], gpus_have_bfloat16: bool = False) -> "Trial":
        """Parses, checks and resolves the config of a single trial."""
        return cls(resolve(parse(config), gpus_have_bfloat16).settings)

    @classmethod
    def from_shared_settings(cls, shared: str) -> "Trial":
        """Makes a stand-in for the trials that share a result. It has that result's folder, but no name of use."""
        return cls(parse(keys.overridden({}, json.loads(shared))))

    @cached_property
    def identity(self) -> Identity:
        return Identity(self.settings)

    @cached_property
    def paths(self) -> TrialPaths:
        return TrialPaths.of(self.settings, self.name)

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs.of(self.settings, self.identity)

    @property
    def name(self) -> str:
        return self.identity.name

    @property
    def folder(self) -> Path:
        return self.paths.folder

    @cached_property
    def config(self) -> dict[str, Any]:
        """The settings as nested mappings, with every key."""
        return self.settings.model_dump()

    def shared_settings(self, kind: Shared) -> str:
        """Returns, as JSON, all that the job which makes a shared result may know. All who share it get the same."""
        values = self.identity.values_for(kind) | {"output_dir": self.settings.output_dir}
        if kind == "guards":  # these make the guard run again, and no trial
            values |= self.settings.model_dump(include={"device", "allow_mismatch"})
        return json.dumps(values, sort_keys=True, default=str)

    def moved(self, output_dir: Path) -> "Trial":
        """Returns the same trial with its results in another folder."""
        return Trial(self.settings.model_copy(update={"output_dir": str(output_dir)}))

    def freeze(self) -> None:
        """Writes the `config.yaml` that its jobs read, so that editing the user's file cannot change them."""
        self.write(self.paths.config)

    def write(self, path: Path) -> None:
        """Writes the settings as YAML. A file that already holds them keeps its time."""
        text = yaml.dump(self.config, Dumper=_DUMPER, sort_keys=False, allow_unicode=True)
        if not path.is_file() or path.read_bytes() != text.encode():
            write_text(path, text)

    @property
    def obstacle(self) -> str | None:
        """Why its model cannot have its layout, as far as the compiler has found out."""
        return read_program(self.inputs.artifacts).get("obstacle") if self.settings.is_partitioned else None

    def changes_to_fit(self, capacity: Capacity | None) -> dict[str, Any]:
        """Returns what `fit_memory` changes there. Its name stays, and so do its weights, to rounding."""
        if not self.settings.fit_memory:
            return {}
        mixes_samples = bool(records.read_if_whole(self.inputs.verdict).get("mixes_samples"))
        return changes_to_fit(self.settings, self.footprint, capacity, mixes_samples)

    def settings_on(self, capacity: Capacity | None) -> Settings:
        """Returns the settings with those changes."""
        return fitted(self.settings, self.changes_to_fit(capacity))

    @property
    def footprint(self) -> Footprint:
        """What the compiler has measured of its model. Until that has run, the model takes no memory."""
        return read_footprint(self.inputs.artifacts)
