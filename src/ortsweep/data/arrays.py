"""Sources that are arrays with one sample along their first axis: NPZ files and scikit-learn's digits."""

import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ortsweep.config.data import Data
from ortsweep.data.feed import LABELS
from ortsweep.data.pb import Batch
from ortsweep.data.source import CHUNK_VALUES, Source, divided, find_label, held_out, number_classes
from ortsweep.errors import UserError


def read_digits(files: dict[str, list[Path]], data: Data) -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images[:, np.newaxis] / 16).astype(np.float32)
    return _source({"train": {"images": images, LABELS: digits.target.astype(np.int64)}}, data)


def read_npz(files: dict[str, list[Path]], data: Data) -> Source:
    parts = {part: _joined(paths, data.label) for part, paths in files.items()}
    for part, arrays in parts.items():
        _require_alike(parts["train"], arrays, files[part][0])
    if LABELS not in parts["train"] or parts["train"][LABELS].dtype.kind != "U":
        return _source(parts, data)
    numbers, classes = number_classes({part: arrays[LABELS] for part, arrays in parts.items()})
    numbered = {part: arrays | {LABELS: numbers[part]} for part, arrays in parts.items()}
    return Source(_source(numbered, data).chunks, {"classes": classes})


def _joined(paths: list[Path], label: str | None) -> Batch:
    loaded = [_load(path, label) for path in paths]
    for path, arrays in zip(paths, loaded, strict=True):
        _require_alike(loaded[0], arrays, path)
    return (
        loaded[0] if len(loaded) == 1 else {name: np.concatenate([one[name] for one in loaded]) for name in loaded[0]}
    )


def _require_alike(first: Batch, other: Batch, path: Path) -> None:
    def outline(arrays: Batch) -> dict[str, object]:
        return {name: "text" if each.dtype.kind == "U" else list(each.shape[1:]) for name, each in arrays.items()}

    if outline(other) != outline(first):
        raise UserError(
            f"{path} has samples of {outline(other)}, but the first file {outline(first)}. Make them alike."
        )


def _load(path: Path, label: str | None) -> Batch:
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a whole zip archive")
        with np.load(path, allow_pickle=False) as archive:
            arrays = {name: np.asarray(values) for name, values in archive.items()}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}. Save plain arrays with numpy.savez.") from None

    label = find_label(list(arrays), label, path)
    if label not in (None, LABELS) and LABELS in arrays:
        raise UserError(f"{path} has an array '{LABELS}' besides the label '{label}'. Rename or remove one.")
    lengths = {name: len(values) if values.ndim else 0 for name, values in arrays.items()}
    if len(set(lengths.values())) != 1 or 0 in lengths.values():
        raise UserError(f"{path}: every array must have one entry per sample, but their lengths are {lengths}.")
    return {LABELS if name == label else name: _storable(arrays[name], name, label, path) for name in arrays}


def _storable(values: np.ndarray, name: str, label: str | None, path: Path) -> np.ndarray:
    if name == label and values.dtype.kind in "US":
        return values.astype(str)
    if values.dtype.kind not in "biuf" or values.size == 0:
        raise UserError(f"{path}: '{name}' is {values.dtype} {list(values.shape)}. Turn it into numbers or remove it.")
    with np.errstate(over="ignore"):
        values = values.astype(np.float32 if values.dtype.kind == "f" else values.dtype.newbyteorder("="), copy=False)
    if not (finite := np.isfinite(values)).all():
        raise UserError(
            f"{path}: '{name}' is not finite in sample {np.argwhere(~finite)[0, 0]}. Fill it in or drop it."
        )
    return values


def _source(parts: dict[str, Batch], data: Data) -> Source:
    train = parts["train"]
    owners = held_out(len(next(iter(train.values()))), train.get(LABELS), data)
    return Source(divided({part: _chunks(arrays) for part, arrays in parts.items()}, owners))


def _chunks(arrays: Batch) -> Iterator[Batch]:
    step = max(1, CHUNK_VALUES // sum(values[0].size for values in arrays.values()))
    for first in range(0, len(next(iter(arrays.values()))), step):
        yield {name: values[first : first + step] for name, values in arrays.items()}
