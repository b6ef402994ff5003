"""Image files in one folder for each class, as float32 [channels, height, width] from 0 to 1."""

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ortsweep.config.data import IMAGE_ENDINGS, PARTS, Data
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.names import in_order, tidied, unknown_class
from ortsweep.data.readers.source import IMAGES, Files, SampleRange, Source, Workers, steps
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError, first_line, list_some
from ortsweep.store.sources import files_within

logger = logging.getLogger(__name__)

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # some of Pillow's others start programs
_CLUTTER = ("thumbs.db", "desktop.ini")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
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


def read_images(files: Files, data: Data, workers: Workers) -> Source:
    """The reader of image folders. An image's class is the name of its folder."""
    names = {
        part: {path: _class_of(path, root) for path, root in find_images(getattr(data, part)).items()}
        for part in PARTS
        if part in files
    }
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
        for run, images in load_images(some, shape, data.image_size is not None):
            yield {IMAGES: images, LABELS: labels[part][first:][run]}

    sample_ranges = {
        part: [
            SampleRange(min(_FILES_IN_PIECE, len(each) - first), functools.partial(chunks, part, first))
            for first in range(0, len(each), _FILES_IN_PIECE)
        ]
        for part, each in paths.items()
    }
    facts = {"classes": classes, "resize": data.image_size is not None}
    return Source(sample_ranges, facts, labels["train"], scalable={IMAGES: np.ones((shape[0], 1, 1), bool)})


def _class_of(path: Path, root: Path) -> str:
    if path.parent == root:
        raise UserError(f"{path} is in no class's folder. Move it into one, such as {root / 'cat'}.")
    return tidied(path.relative_to(root).parts[0].encode(errors="backslashreplace").decode())


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read as an image ({first_line(error)}). Replace or remove it.") from None


def _shape(paths: list[Path], data: Data, workers: Workers) -> tuple[int, ...]:
    def has_colour(first: int) -> bool:
        for path in paths[first : first + _FILES_IN_PIECE]:
            with _opened(path) as image:
                workers.advance(1)
                palette = np.reshape(image.getpalette() or [], (-1, 3)) if image.mode == "P" else None
                if image.mode not in _GREY_MODES and (palette is None or np.ptp(palette, axis=1).any()):
                    return True
        return False

    channels: int | None = data.image_channels
    if channels is None:
        starts = {"train": range(0, len(paths), _FILES_IN_PIECE)}
        channels = 3 if any(workers.map("images checked", has_colour, starts, len(paths))["train"]) else 1
    with _opened(paths[0]) as image:
        width, height = _upright(image).size
    return channels, *(data.image_size or (height, width))


def _upright(image: Image.Image) -> Image.Image:
    """A camera stores the sensor's rows, and notes how it was held."""
    return ImageOps.exif_transpose(image) if ExifTags.Base.Orientation in image.getexif() else image


def load_images(paths: Sequence[Path], shape: Sequence[int], resize: bool) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields the images a chunk at a time, each chunk with its range within `paths`."""
    for run in steps(len(paths), int(np.prod(shape))):
        yield run, np.stack([_load(path, shape, resize) for path in paths[run]])


def _load(path: Path, shape: Sequence[int], resize: bool) -> np.ndarray:
    channels, height, width = shape
    with _opened(path) as stored:
        if stored.format != "MPO" and getattr(stored, "n_frames", 1) > 1:  # a phone's JPEG may carry a preview
            raise ValueError("it has several frames")
        image, white = _upright(stored), 255
        if image.size != (width, height) and not resize:
            raise UserError(
                f"{path} is {image.height} high and {image.width} wide, but the first training image {height} and "
                f"{width}. Set `data.image_size`."
            )
        if image.mode.startswith("I;16") or (image.mode, stored.format) == ("I", "PPM"):
            image, white = Image.fromarray(np.asarray(image, np.float32)), 65535
        elif image.mode in ("I", "F"):
            raise ValueError("it has 32 bits for each pixel, and so no known white")
        else:
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("L" if channels == 1 else "RGB")
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.float32) / np.float32(white)
    return np.broadcast_to(np.atleast_3d(pixels).transpose(2, 0, 1), shape)
