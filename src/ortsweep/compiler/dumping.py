"""Runs passes, and for a developer writes each graph that one has made or changed."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from ortsweep.compiler.compilation import Compilation

DUMP_VARIABLE = "ORTSWEEP_DUMP_GRAPHS"

State = TypeVar("State", bound=Compilation)


class Passes:
    """Numbers the passes of one folder of artifacts as they run."""

    def __init__(self, artifacts: Path) -> None:
        self.dump = Path(folder, artifacts.name) if (folder := os.environ.get(DUMP_VARIABLE)) else None
        self._count, self._digests = 0, dict[str, bytes]()

    def run(self, passes: Iterable[Callable[[State], None]], c: State) -> None:
        for run_pass in passes:
            run_pass(c)
            self._count += 1
            if self.dump:
                self._write_changed(c, self.dump / f"{self._count:02}_{run_pass.__name__}")

    def _write_changed(self, c: Compilation, stem: Path) -> None:
        stem.parent.mkdir(parents=True, exist_ok=True)
        for name, graph in c.graphs().items():
            content = graph.SerializeToString(deterministic=True)
            if (digest := hashlib.sha256(content).digest()) != self._digests.get(name):
                self._digests[name] = digest
                Path(f"{stem}.{name}.onnx").write_bytes(content)
