"""A number that the initial model gives each sample, such as DPO's reference score. All trials share them.

The samples are cut into a few runs, each with a file. Trials that start together share the work run by run, and each
computes only what it will read and no other has stored. A killed one loses only the run that it was in.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.config.identity import digest_of
from ortsweep.ir.program import Program
from ortsweep.machine import locking
from ortsweep.store import records
from ortsweep.store.paths import Inputs
from ortsweep.store.sources import shard_files

FOLDER = "reference"  # in the output folder
_MOST_RUNS, _SHORTEST_RUN = 32, 16  # groups
_SECONDS_BETWEEN_LOOKS = 0.1

Compute = Callable[[np.ndarray], np.ndarray]  # takes the numbers of whole groups of samples


class InitialOutputs:
    """Those of one folder of shards, with the rounding of training's `narrow_type` or in float32."""

    def __init__(self, inputs: Inputs, program: Program, shards: Path, samples: int, narrow_type: str | None) -> None:
        features = sorted((each.name, each.feature) for each in program.inputs if each.feature)
        key = [program.hashes["model"], features, inputs.data.digests.of_content(*shard_files(shards)), narrow_type]
        self._folder, self._samples, together = inputs.output_dir / FOLDER / digest_of(key), samples, program.together
        self._run = together * max(_SHORTEST_RUN, -(-samples // together // _MOST_RUNS))

    def complete(
        self,
        needed: np.ndarray,
        compute: Compute,
        while_waiting: Callable[[], None],
        is_first: bool,
        from_first: Callable[[Any], Any],
    ) -> np.ndarray:
        """Returns a value for each sample, of which those that are not `needed` may be NaN.

        All ranks call this. Only the first touches the files, and `from_first` hands its value to the others.
        """
        values = np.full(self._samples, np.nan, np.float32)
        waiting = np.unique(needed // self._run).tolist()
        while waiting:
            with ExitStack() as locks:
                claimed = self._claim(waiting, needed, locks) if is_first else None
                if (claimed := from_first(claimed)) is None:  # other trials are at all of them
                    while_waiting()
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
                    continue
                run, stored = claimed
                own = values[run * self._run :][: self._run]
                own[:] = np.frombuffer(bytes.fromhex(stored), np.float32)
                if len(lacking := self._lacking(run, own, needed)):
                    values[lacking] = compute(lacking)
                    if is_first:
                        records.write(self._file(run), _record_of(own.tobytes().hex()))
            waiting.remove(run)
        return values

    def _claim(self, waiting: list[int], needed: np.ndarray, locks: ExitStack) -> tuple[int, str] | None:
        """Returns a run that is complete, or else locked for this trial, with its stored values."""
        for run in waiting:
            if len(self._lacking(run, self._read(run), needed)):
                self._folder.mkdir(parents=True, exist_ok=True)
                try:
                    locks.enter_context(locking(self._folder / f".{run}.lock", waits=False))
                except BlockingIOError:
                    continue
            return run, self._read(run).tobytes().hex()
        return None

    def _lacking(self, run: int, own: np.ndarray, needed: np.ndarray) -> np.ndarray:
        return np.intersect1d(run * self._run + np.flatnonzero(np.isnan(own)), needed)

    def _read(self, run: int) -> np.ndarray:
        record = records.read_if_whole(self._file(run))
        if isinstance(stored := record.get("float32"), str) and record == _record_of(stored):
            return np.frombuffer(bytes.fromhex(stored), np.float32)
        return np.full(min(self._run, self._samples - run * self._run), np.nan, np.float32)

    def _file(self, run: int) -> Path:
        return self._folder / f"{run}.json"


def _record_of(in_hex: str) -> dict[str, str]:
    return {"float32": in_hex, "sha256": hashlib.sha256(in_hex.encode()).hexdigest()}
