"""`program.json` for those who cannot import ONNX, such as the Snakefile."""

import functools
from pathlib import Path
from typing import Any

from ortsweep.files import read_record
from ortsweep.sweep.trial import Trial

FORMAT_VERSION = 1
PROGRAM = "program.json"


def compiled(trial: Trial) -> dict[str, Any]:
    """The fields of its `Program`, or none until the artifacts exist."""
    try:
        return _read(path := trial.artifacts_folder / PROGRAM, path.stat().st_mtime_ns)
    except FileNotFoundError:
        return {}


@functools.lru_cache(64)
def _read(path: Path, modified: int) -> dict[str, Any]:
    return read_record(path, FORMAT_VERSION)


def obstacle_of(trial: Trial) -> str | None:
    """Why its model cannot have its layout, as far as the artifacts rule has found out."""
    return compiled(trial).get("obstacle") if trial.is_partitioned else None
