"""Numbers the classes as a pretrained classifier does, where the data has the same ones."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.names import key_of
from ortsweep.data.readers.source import Source
from ortsweep.errors import list_some
from ortsweep.store.pretrained import CONFIG

logger = logging.getLogger(__name__)


def pretrained_numbers(config: Mapping[str, Any], names: Sequence[str]) -> list[int] | None:
    """Returns the number that a model's config gives each of these classes, or None if it has other classes."""
    by_name = {name: number for number, name in (config.get("id2label") or {}).items()}
    # Some configs name their classes in only one of the two.
    for numbers in (by_name, config.get("label2id") or {}):
        known = {key_of(str(name)): str(number) for name, number in numbers.items()}
        found = [known.get(key_of(name)) for name in names]
        if names and len(known) == len(names) and set(found) == set(map(str, range(len(names)))):
            return [int(str(each)) for each in found]
    return None


def named_classes(config: Mapping[str, Any]) -> list[str]:
    """Returns the classes in a model's config, or none if they have only transformers' made-up names."""
    by_number = {int(number): str(name) for number, name in (config.get("id2label") or {}).items()}
    names = [by_number[number] for number in sorted(by_number)]
    return names if any(not name.startswith("LABEL_") for name in names) else []


def in_pretrained_order(names: list[str], folder: Path) -> list[str]:
    """Returns the classes as the model in `folder` numbers them, if it has a head for them, and else as they are."""
    file = folder / CONFIG
    if (numbers := pretrained_numbers(json.loads(file.read_bytes()), names) if file.is_file() else None) is None:
        return names
    classes = [name for _, name in sorted(zip(numbers, names, strict=True))]
    logger.info("The classes are numbered as the pretrained head has them: %s.", list_some(classes, most=100))
    return classes


def numbered_as_pretrained(source: Source, folder: Path) -> Source:
    """Renumbers the source's classes if the model in `folder` has a head for them. The split stays the same."""
    names = source.facts.get("classes", [])
    if (classes := in_pretrained_order(names, folder)) == names:
        return source
    numbers = np.array([classes.index(name) for name in names])
    renumbered = source.mapped(lambda chunk: chunk | {LABELS: numbers[chunk[LABELS]]})
    return replace(renumbered, facts=source.facts | {"classes": classes})
