"""dataset.json: what the conversion learnt. Training reads it from here, and so imports none of the readers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ortsweep import files
from ortsweep.store.paths import DESCRIPTION

FORMAT_VERSION = 1


def write_description(folder: Path, description: dict[str, Any]) -> None:
    """Writes the description of the shards that were converted into `folder`."""
    files.write_record(folder / DESCRIPTION, FORMAT_VERSION, description)


def read_description(folder: Path | None) -> dict[str, Any]:
    """Reads the description in a folder of converted data, or of a trial. Ready shards have no folder, and get none."""
    return files.read_record(folder / DESCRIPTION, FORMAT_VERSION) if folder else {}


def is_for_chat(description: Mapping[str, Any]) -> bool:
    """Whether the data teaches a language model to answer."""
    return "conversations" in description and "packed" in description
