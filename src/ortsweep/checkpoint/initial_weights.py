"""How a checkpoint refers to frozen weights that still have their initial values, and how they are found again."""

import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.compiler.fingerprints import digest_of_values
from ortsweep.config.values import show
from ortsweep.errors import UserError, list_some
from ortsweep.ir import teacher
from ortsweep.ir.model_file import initializers_in, read_weight
from ortsweep.ir.program import INFERENCE_MODEL, Program
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.exchange import all_gather_json
from ortsweep.store.programs import load_program


class InitialWeights:
    """The weights among a folder of artifacts. The ranks of `world` share the work of hashing them."""

    def __init__(self, artifacts: Path, program: Program, world: Backend) -> None:
        self._artifacts, self._program, self._world = artifacts, program, world
        self._digests: dict[str, str | None] = {}

    def read(self, name: str) -> np.ndarray:
        """Returns one weight, whole and in float32."""
        return read_weight(self._artifacts / INFERENCE_MODEL, self._program, name)

    def tensor(self, name: str) -> TensorProto:
        """Returns the initializer that holds it, or says where it is."""
        if name in self._program.teacher:
            return initializers_in(self._artifacts / teacher.FOLDER / INFERENCE_MODEL)[
                name.removeprefix(teacher.PREFIX)
            ]
        return initializers_in(self._artifacts / INFERENCE_MODEL)[name]

    def reference(self, names: Collection[str], checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns what a checkpoint records in place of these weights. All ranks call this.

        The first path to the artifacts survives moving both together, and the second copying the checkpoint alone.
        """
        if not names:
            return {}
        folder, digests = self._artifacts.resolve(), self._hash(names)
        if lost := [name for name in names if digests[name] is None]:
            raise UserError(
                f"{self._artifacts} has lost the frozen weights {list_some(lost)}, to which a checkpoint must refer. "
                "Run the sweep again, which repairs it."
            )
        return {
            "artifacts": [os.path.relpath(folder, checkpoint.folder.resolve()), str(folder)],
            "weights": {name: {"shape": self._program.shapes[name], "sha256": digests[name]} for name in sorted(names)},
        }

    def find_others(self, checkpoint: Checkpoint) -> dict[str, "InitialWeights"]:
        """Returns where to read each weight that the checkpoint refers to and that differs here. All ranks call this.

        Raises UserError if the checkpoint's artifacts no longer have it.
        """
        reference = checkpoint.reference()
        wanted = {name: each for name, each in reference.get("weights", {}).items() if name in self._program.shapes}
        if not (differing := {name: wanted[name] for name in self._lacking(wanted)}):
            return {}
        for folder in (checkpoint.folder.resolve() / path for path in reference["artifacts"]):
            try:
                origin = InitialWeights(folder, load_program(folder), self._world)
            except (OSError, UserError):
                origin = None
            if all(all_gather_json(self._world, bool(origin))) and origin and not origin._lacking(differing):
                return dict.fromkeys(differing, origin)
        raise UserError(
            f"{show('checkpoint_to_load_path', str(checkpoint.folder))} refers to the frozen weights "
            f"{list_some(sorted(differing))}. This trial's model starts with other values, and "
            f"{reference['artifacts'][-1]} no longer has them. Use the `model` and `seed` of the trial that wrote the "
            "checkpoint, or run that trial's config again, which restores that folder."
        )

    def _lacking(self, wanted: Mapping[str, Mapping[str, Any]]) -> list[str]:
        shapes = self._program.shapes
        digests = self._hash([name for name, each in wanted.items() if shapes.get(name) == each["shape"]])

        def has(name: str, digest: str) -> bool:
            """A checkpoint may know a weight that is stored in fewer bits by its float32 values."""
            is_widened = ":" in (digests.get(name) or "") and ":" not in digest
            return digest == (hashlib.sha256(self.read(name).data).hexdigest() if is_widened else digests.get(name))

        return [name for name, each in wanted.items() if not has(name, each["sha256"])]

    def _hash(self, names: Collection[str]) -> dict[str, str | None]:
        if new := sorted(set(names) - self._digests.keys()):
            own = {name: self._digest(name) for name in new[self._world.rank :: self._world.size]}
            for each in all_gather_json(self._world, own):
                self._digests |= each
        return {name: self._digests[name] for name in names}

    def _digest(self, name: str) -> str | None:
        try:
            return digest_of_values(self.tensor(name))
        except (OSError, ValueError, UserError):  # the file is gone, or cut short
            return None
