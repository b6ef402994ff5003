"""dataset.json: what the conversion learnt. Training reads it from here, and so imports none of the readers."""

from pathlib import Path
from typing import Any

from ortsweep import files
from ortsweep.sweep.trial import DESCRIPTION, TOKENIZER, Trial  # noqa: F401

FORMAT_VERSION = 1


def write_description(folder: Path, description: dict[str, Any]) -> None:
    files.write_record(folder / DESCRIPTION, FORMAT_VERSION, description)


def description_in(folder: Path) -> dict[str, Any]:
    return files.read_record(folder / DESCRIPTION, FORMAT_VERSION)


def read_description(trial: Trial) -> dict[str, Any]:
    """Ready shards have none."""
    return description_in(trial.data_folder) if trial.data_folder else {}
