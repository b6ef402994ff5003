"""What the source readers have in common."""

import codecs
import logging
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.config.data import PARTS, Data, held_share
from ortsweep.config.values import show
from ortsweep.data.pb import Batch
from ortsweep.data.randomness import Stream, hashed
from ortsweep.errors import UserError, list_some, suggest

logger = logging.getLogger(__name__)

CHUNK_VALUES = 1 << 18
_USUAL_LABEL_NAMES = ("labels", "label", "target", "y")


@dataclass
class Source:
    """Samples on their way into shards, as chunks for the part `train` or `test`."""

    chunks: Iterable[tuple[str, Batch]]
    facts: dict[str, Any] = field(default_factory=dict)  # what a user of the model needs: classes, columns, vocabulary


def find_label(names: Sequence[str], label: str | None, path: Path) -> str | None:
    if label in names:
        return label
    wanted = [label.strip().casefold()] if label else _USUAL_LABEL_NAMES
    found = [name for name in names if name.casefold() in wanted]
    if len(found) > 1:
        raise UserError(f"{path}: both '{found[0]}' and '{found[1]}' may be the label. Name one in `data.label`.")
    if label and not found:
        raise UserError(f"{show('data.label', label)} is not in {path}. {suggest(label, names)}")
    return found[0] if found else None


def number_classes(names: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Numbers each part's text labels by their alphabetical place among the training part's."""
    names = {part: _normalized(labels) for part, labels in names.items()}
    classes = np.unique(names["train"])
    logger.info("Classes: %s", list_some(map(repr, classes.tolist()), most=100))
    spellings: dict[str, str] = {}
    for name in classes.tolist():
        if (other := spellings.setdefault(name.casefold().strip(" .,;"), name)) != name:
            logger.warning(
                "The labels %r and %r are two classes. If they mean the same, spell them alike.", other, name
            )
    for part, labels in names.items():
        if len(unknown := np.setdiff1d(labels, classes)):
            raise UserError(
                f"The label '{unknown[0]}' is in `data.{part}` but not in `data.train`. Correct or remove it."
            )
    return {part: np.searchsorted(classes, labels).astype(np.int64) for part, labels in names.items()}, classes.tolist()


def _normalized(labels: np.ndarray) -> np.ndarray:
    """Unicode has several ways to write one letter."""
    distinct, places = np.unique(labels, return_inverse=True)
    return np.array([unicodedata.normalize("NFKC", name) for name in distinct])[places]


def held_out(samples: int, labels: np.ndarray | None, data: Data) -> np.ndarray:
    """Each sample's place in PARTS. Held-out ones are evenly spaced, in an order by label and otherwise random."""
    order = np.argsort(hashed(Stream.SPLIT, data.split_seed, np.arange(samples)))
    if labels is not None and labels.size == samples:
        order = order[np.argsort(labels.ravel()[order], kind="stable")]
    marks = np.zeros(samples, np.uint8)
    for part in ("test", "validation"):  # so that the test set is the same with and without the other
        count = min(round(samples * held_share(data, part)), len(order))
        offset = int(hashed(Stream.SPLIT, data.split_seed)[0] % np.uint64(max(len(order), 1)))
        places = (np.arange(count) * len(order) + offset) // max(count, 1)
        marks[order[places]] = PARTS.index(part)
        order = np.delete(order, places)
    return marks


def divided(chunks: dict[str, Iterable[Batch]], owners: np.ndarray) -> Iterator[tuple[str, Batch]]:
    done = 0
    for chunk in chunks["train"]:
        marks = owners[done : done + len(next(iter(chunk.values())))]
        done += len(marks)
        for number, part in enumerate(PARTS):
            yield part, {name: values[marks == number] for name, values in chunk.items()}
    yield from ((part, chunk) for part in chunks if part != "train" for chunk in chunks[part])


def stretches(length: int, data: Data) -> dict[str, tuple[int, int]]:
    """The start and end of each part within a training text."""
    test, validation = held_share(data, "test"), held_share(data, "validation")
    cuts = [0, int(length * (1 - test - validation)), int(length * (1 - test)), length]
    return {part: (cuts[i], cuts[i + 1]) for i, part in enumerate(PARTS) if i == 0 or held_share(data, part)}


def encoding_of(path: Path) -> str:
    """UTF-16 or UTF-32 by its byte-order mark, else UTF-8, else what Windows writes in Western Europe."""
    with path.open("rb") as stream:
        start = stream.read(4)
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        candidates = ["utf-32"]
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        candidates = ["utf-16"]
    else:
        candidates = ["utf-8-sig", "cp1252"]
    for encoding in candidates:
        try:
            with path.open(encoding=encoding) as text:
                if not any("\0" in block for block in iter(lambda: text.read(1 << 20), "")):
                    return encoding
        except UnicodeError:
            continue
    raise UserError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8, uncompressed.")


def encoding_of_text(path: Path) -> str:
    """In prose, unlike in numbers, a wrong guess would pass unnoticed."""
    if (encoding := encoding_of(path)) == "cp1252":
        logger.warning("%s is not UTF-8, and is read as Windows-1252.", path)
    return encoding
