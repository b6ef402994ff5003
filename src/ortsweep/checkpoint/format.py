"""A checkpoint on disk: a folder of named tensors and small files, with an index that holds their checksums."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ortsweep.checkpoint.extent import Extent, assemble
from ortsweep.errors import UserError
from ortsweep.files import link, partial_path, read_record, remove, sha256_of, sync, write_record
from ortsweep.store.paths import CHECKPOINT_INDEX

FORMAT_VERSION = 2  # the first held all frozen weights, and referred to none
_STATE = "state.json"


def _part(rank: int) -> str:
    return f"rank{rank}.safetensors"


class StoredTensors(Mapping[str, np.ndarray]):
    """Whole tensors, whichever layout wrote their parts. Each is read when it is asked for."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._parts: dict[str, list[tuple[Extent, Path]]] = defaultdict(list)
        for path in files:
            with safe_open(path, "numpy") as file:
                for key, extent in json.loads(file.metadata()["places"]).items():
                    self._parts[key].append((Extent(**extent), path))

    def shape(self, key: str) -> list[int] | None:
        return list(self._parts[key][0][0].shape) if key in self else None

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self:
            raise KeyError(key)
        parts = []
        for extent, path in self._parts[key]:
            with safe_open(path, "numpy") as file:  # anew each time, so that the pages read before are released
                parts.append((extent, file.get_tensor(key)))
        return assemble(parts)

    def __contains__(self, key: object) -> bool:
        return key in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


@dataclass(frozen=True, order=True)
class Checkpoint:
    """A folder `checkpoint_<update>`, which need not exist yet."""

    update: int
    folder: Path

    @classmethod
    def at(cls, parent: Path, update: int) -> "Checkpoint":
        return cls(update, parent / f"checkpoint_{update}")

    @classmethod
    def all_in(cls, *parents: Path | None) -> list["Checkpoint"]:
        """Lists the checkpoints in some folders by name alone, newest first. Some may be damaged, or not ours."""
        folders = {folder for parent in parents if parent for folder in parent.glob("checkpoint_*") if folder.is_dir()}
        named = ((re.fullmatch(r"checkpoint_([0-9]+)", folder.name), folder) for folder in folders)
        return sorted((cls(int(match[1]), folder) for match, folder in named if match), reverse=True)

    def begin(self) -> None:
        """Makes an empty folder under a temporary name. Every rank then calls `write_part`, and one calls `finish`."""
        with self._writing() as partial:
            remove(partial)
            partial.mkdir(parents=True)

    def write_part(self, rank: int, fragments: Mapping[str, tuple[Extent, np.ndarray]]) -> dict[str, str]:
        """Writes one rank's fragments. Returns the file's name with its checksum."""
        with self._writing() as partial:
            path = partial / _part(rank)
            extents = {key: extent._asdict() for key, (extent, _) in fragments.items()}
            tensors = {key: extent.shaped(values) for key, (extent, values) in fragments.items()}
            save_file(tensors, path, {"places": json.dumps(extents)})
            sync(path)
            return {path.name: sha256_of(path)}

    def finish(self, trial: str, parts: Mapping[str, str], state: Mapping[str, Any], logs: Sequence[Path]) -> None:
        """Adds the state, copies of the logs and the index, syncs them, and gives the folder its real name."""
        with self._writing() as partial:
            (partial / _STATE).write_text(json.dumps({"update": self.update, **state}, indent=2))
            small = [partial / _STATE, *(shutil.copyfile(log, partial / log.name) for log in logs)]
            checksums = {**parts, **{path.name: sha256_of(path) for path in small}}
            for path in small:
                sync(path)
            write_record(partial / CHECKPOINT_INDEX, FORMAT_VERSION, {"trial": trial, "sha256": checksums})
            partial.replace(self.folder)
            sync(self.folder.parent)

    def copy_for(self, trial: str, parent: Path) -> None:
        """Makes this whole checkpoint another trial's too. Its files are hard links, which take no space."""
        copy, index = Checkpoint.at(parent, self.update), self.index() or {}
        copy.begin()
        with copy._writing() as partial:
            for name in index["sha256"]:
                link(self.folder / name, partial / name)
            write_record(partial / CHECKPOINT_INDEX, FORMAT_VERSION, index | {"trial": trial})
            partial.replace(copy.folder)

    @contextmanager
    def _writing(self) -> Iterator[Path]:
        try:
            yield partial_path(self.folder)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(partial_path(self.folder), ignore_errors=True)
            raise UserError(
                f"{self.folder} could not be written: {error}. Earlier checkpoints are intact; mend that and run again."
            ) from None

    def index(self) -> dict[str, Any] | None:
        """Reads the index. Returns None if it is missing, damaged or not ours."""
        try:
            index = read_record(self.folder / CHECKPOINT_INDEX, FORMAT_VERSION)
            names = index["sha256"].keys()
            is_ours = "trial" in index and {_part(0), _STATE} <= names and all(Path(n).name == n for n in names)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return index if is_ours else None

    def damage(self) -> str | None:
        """Checks every checksum. Returns why the checkpoint is not whole, or None if it is."""
        index = self.index()
        if index is None:
            return f"its {CHECKPOINT_INDEX} is missing or unreadable"
        for name, checksum in index["sha256"].items():
            if not (self.folder / name).is_file():
                return f"{name} is missing"
            if sha256_of(self.folder / name) != checksum:
                return f"{name} does not match its checksum"
        return None

    def state(self) -> dict[str, Any]:
        """Reads what is not a tensor: the update, the hashes, the loss scale and so on."""
        return dict(json.loads((self.folder / _STATE).read_text()))

    def reference(self) -> dict[str, Any]:
        """Reads what stands for the frozen weights that it does not hold. `initial_weights.py` writes that."""
        return dict(self.state().get("frozen", {}))

    def tensors(self) -> "StoredTensors":
        names = (self.index() or {}).get("sha256", ())
        return StoredTensors([self.folder / name for name in names if name.endswith(".safetensors")])

    def _files(self) -> list[Path]:
        """Those that the index lists, and the index last, so that a removal that is interrupted can be finished."""
        index = self.index()
        assert index, "only for checkpoints with an index"
        return [path for name in [*index["sha256"], CHECKPOINT_INDEX] if (path := self.folder / name).is_file()]

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._files())

    def remove(self) -> None:
        for path in self._files():
            path.unlink()
        if not any(self.folder.iterdir()):
            self.folder.rmdir()

    def set_aside(self) -> Path:
        """Moves the folder to where neither resuming nor pruning looks."""
        parent = self.folder.parent / "set_aside"
        parent.mkdir(exist_ok=True)
        destination, copies = parent / self.folder.name, 1
        while destination.exists():
            copies += 1
            destination = parent / f"{self.folder.name}.{copies}"
        return self.folder.rename(destination)
