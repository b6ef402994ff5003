"""`program.json` for those who cannot import ONNX, such as the Snakefile."""

from pathlib import Path
from typing import Any

from ortsweep.errors import Damaged
from ortsweep.files import read_once, read_record

FORMAT_VERSION = 2
PROGRAM = "program.json"
SHORT = "short"  # a folder, for a model of long texts: the same artifacts for short ones, and some such samples
LAYOUT_CHECKED = "layout.checked"  # an empty file, by which Snakemake knows that `obstacle` can be read


def read_program(artifacts: Path) -> dict[str, Any]:
    """Returns the fields of the `Program` in that folder, or none while it is missing or damaged."""
    try:
        return read_once(_read, artifacts / PROGRAM)
    except (FileNotFoundError, Damaged):
        return {}


def _read(path: Path) -> dict[str, Any]:
    return read_record(path, FORMAT_VERSION)
