"""Image files in one folder for each class, as float32 [channels, height, width] from 0 to 1."""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ortsweep.config.data import IMAGE_ENDINGS, PARTS, Data
from ortsweep.data.image_processor import ImageProcessor
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.names import in_order, tidied, unknown_class
from ortsweep.data.readers.overlap import without_overlap
from ortsweep.data.readers.pixels import has_colour, load_images, sample_shape
from ortsweep.data.readers.source import IMAGES, Files, SampleRange, SampleSize, Source, Workers
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError, list_some
from ortsweep.store.sources import files_within

logger = logging.getLogger(__name__)

_CLUTTER = ("thumbs.db", "desktop.ini")
_FILES_IN_PIECE = 256


def find_images(source: str) -> dict[Path, Path]:
    """Each image, and the folder in which its class folder should be."""
    roots = {path: root for root, path in files_within(source) if path.name.lower() not in _CLUTTER}
    images = {path: root for path, root in roots.items() if path.suffix.lower() in IMAGE_ENDINGS}
    if not images:
        raise UserError(f"{source} holds no images. For files of another kind, give a glob such as {source}/*.csv.")
    if others := [str(path) for path in roots if path not in images]:
        logger.warning("%s: leaving out %d files that are not images: %s.", source, len(others), list_some(others, 3))
    return images


def read_images(files: Files, data: Data, workers: Workers, processor: ImageProcessor | None = None) -> Source:
    """The reader of image folders. An image's class is the name of its folder."""
    roots = {part: find_images(getattr(data, part)) for part in PARTS if part in files}
    apart = without_overlap({part: list(each) for part, each in roots.items()})
    names = {part: {path: _class_of(path, roots[part][path]) for path in each} for part, each in apart.items()}
    classes = in_order(names["train"].values(), "classes")
    if len(classes) < 2 or {"train", "test"} <= set(classes) or {"train", "val"} <= set(classes):
        raise UserError(
            f"{data.train} has the folders {list_some(classes)}. Name the folder that holds one for each class."
        )
    numbers, labels = {name: number for number, name in enumerate(classes)}, {}
    for part, by_path in names.items():
        for path, name in by_path.items():
            if name not in numbers:
                raise unknown_class(str(path), name, classes)
        labels[part] = np.array([numbers[name] for name in by_path.values()], np.int64)
    paths = {part: list(by_path) for part, by_path in names.items()}
    shape = _shape(paths["train"], data, workers)

    def chunks(part: str, first: int) -> Iterator[Batch]:
        some = paths[part][first : first + _FILES_IN_PIECE]
        for run, images in load_images(some, shape, data.image_size is not None, processor):
            yield {IMAGES: images, LABELS: labels[part][first:][run]}

    sample_ranges = {
        part: [
            SampleRange(min(_FILES_IN_PIECE, len(each) - first), functools.partial(chunks, part, first))
            for first in range(0, len(each), _FILES_IN_PIECE)
        ]
        for part, each in paths.items()
    }
    facts = {"classes": classes, "resize": data.image_size is not None}
    scalable, size = {IMAGES: np.ones((shape[0], 1, 1), bool)}, SampleSize.of_images(shape)
    return Source(sample_ranges, facts, labels["train"], scalable=scalable, size=size)


def _class_of(path: Path, root: Path) -> str:
    if path.parent == root:
        raise UserError(f"{path} is in no class's folder. Move it into one, such as {root / 'cat'}.")
    return tidied(path.relative_to(root).parts[0].encode(errors="backslashreplace").decode())


def _shape(paths: list[Path], data: Data, workers: Workers) -> tuple[int, ...]:
    def any_has_colour(first: int) -> bool:
        found = any(map(has_colour, some := paths[first : first + _FILES_IN_PIECE]))
        workers.advance(len(some))
        return found

    starts = {"train": () if data.image_channels else range(0, len(paths), _FILES_IN_PIECE)}
    return sample_shape(paths[0], any(workers.map("images checked", any_has_colour, starts, len(paths))["train"]), data)
