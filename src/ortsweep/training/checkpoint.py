"""A checkpoint on disk: a folder of named tensors and small files, with an index that holds their checksums."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from ortsweep.errors import UserError
from ortsweep.files import atomically, read_record, sha256_of, write_record

FORMAT_VERSION = 1
INDEX = "index.json"
_TENSORS = "tensors.safetensors"
_STATE = "state.json"


@dataclass(frozen=True, order=True)
class Checkpoint:
    update: int
    folder: Path

    @classmethod
    def at(cls, parent: Path, update: int) -> "Checkpoint":
        return cls(update, parent / f"checkpoint_{update}")

    @classmethod
    def all_in(cls, *parents: Path | None) -> list["Checkpoint"]:
        """Newest first. Only names are looked at, so some may be damaged, or not ours."""
        folders = {folder for parent in parents if parent for folder in parent.glob("checkpoint_*") if folder.is_dir()}
        named = ((re.fullmatch(r"checkpoint_([0-9]+)", folder.name), folder) for folder in folders)
        return sorted((cls(int(match[1]), folder) for match, folder in named if match), reverse=True)

    def write(self, trial: str, tensors: dict[str, np.ndarray], state: Mapping[str, Any], logs: Sequence[Path]) -> None:
        try:
            with atomically(self.folder) as partial:
                partial.mkdir()
                save_file(tensors, partial / _TENSORS)
                (partial / _STATE).write_text(json.dumps({"update": self.update, **state}, indent=2))
                for log in logs:
                    shutil.copyfile(log, partial / log.name)
                checksums = {path.name: sha256_of(path) for path in sorted(partial.iterdir())}
                write_record(partial / INDEX, FORMAT_VERSION, {"trial": trial, "sha256": checksums})
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"{self.folder} could not be written: {error}. Earlier checkpoints are intact; mend that and run again."
            ) from None

    def index(self) -> dict[str, Any] | None:
        try:
            index = read_record(self.folder / INDEX, FORMAT_VERSION)
            names = index["sha256"].keys()
            is_ours = "trial" in index and {_TENSORS, _STATE} <= names and all(Path(n).name == n for n in names)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return index if is_ours else None

    def damage(self) -> str | None:
        """Why the checkpoint is not whole, or None if it is."""
        index = self.index()
        if index is None:
            return f"its {INDEX} is missing or unreadable"
        for name, checksum in index["sha256"].items():
            if not (self.folder / name).is_file():
                return f"{name} is missing"
            if sha256_of(self.folder / name) != checksum:
                return f"{name} does not match its checksum"
        return None

    def state(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / _STATE).read_text()))

    def tensors(self) -> dict[str, np.ndarray]:
        return load_file(self.folder / _TENSORS)

    def remove(self) -> int:
        """Removes the files that the index lists, and no others. Returns the bytes freed."""
        index = self.index()
        assert index, "only checkpoints with an index are removed"
        freed = 0
        # The index goes last, so that a removal that is interrupted can be finished.
        for path in (self.folder / name for name in [*index["sha256"], INDEX]):
            if path.is_file():
                freed += path.stat().st_size
                path.unlink()
        if not any(self.folder.iterdir()):
            self.folder.rmdir()
        return freed

    def set_aside(self) -> Path:
        """Moves the folder to where neither resuming nor pruning looks."""
        parent = self.folder.parent / "set_aside"
        parent.mkdir(exist_ok=True)
        destination, copies = parent / self.folder.name, 1
        while destination.exists():
            copies += 1
            destination = parent / f"{self.folder.name}.{copies}"
        return self.folder.rename(destination)
