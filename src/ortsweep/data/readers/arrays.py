"""Sources that are arrays with one sample along their first axis: NPY, NPZ, IDX, and scikit-learn's digits."""

import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ortsweep.config.data import PARTS, Data
from ortsweep.config.values import show
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.array_files import StoredArray, arrays_in
from ortsweep.data.readers.names import find_features, find_labels, in_order, key_of, tidied, unknown_class
from ortsweep.data.readers.source import FEATURES, IMAGES, Files, SampleRange, Source, Workers, steps
from ortsweep.data.shards.pb import Batch
from ortsweep.errors import UserError

logger = logging.getLogger(__name__)

Arrays = dict[str, StoredArray]


def read_digits(files: Files, data: Data, workers: Workers) -> Source:
    """The reader of `sklearn:digits`: 8 x 8 images with values from 0 to 1."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    batch = {IMAGES: digits.images[:, np.newaxis] / 16, LABELS: digits.target.astype(np.int64)}
    sample_ranges = {"train": [SampleRange(len(digits.target), lambda: [batch])]}
    return Source(sample_ranges, strata=batch[LABELS], scalable={IMAGES: np.ones((1, 1, 1), bool)})


def read_arrays(files: Files, data: Data, workers: Workers) -> Source:
    """The reader of NPY, NPZ and IDX files. It checks that all hold the same arrays, and finds the classes."""
    pairs = {part: _with_labels(part, files) for part in PARTS if part in files}
    parts = workers.map("files opened", lambda pair: _opened(*pair, data), pairs)
    every, first = [arrays for each in parts.values() for arrays in each], parts["train"][0]
    for arrays in every:
        _require_alike(first, arrays)
    types = {name: _common_type([arrays[name] for arrays in every]) for name in first}
    classes, strata = [], None
    if LABELS not in first:
        remedy = "name them in `data.label`" if data.format == "npz" else "name their file in `data.train_labels`"
        logger.warning("%s has no labels. Unless the model needs none, %s.", files["train"][0], remedy)
    elif types[LABELS].kind == "U" or data.categorical:
        classes = in_order((name for arrays in parts["train"] for name in _class_names(arrays[LABELS])), "classes")
    if LABELS in first and math.prod(first[LABELS].shape[1:]) == 1:
        only_labels = (chunks_of({LABELS: arrays[LABELS]}, types, classes) for arrays in parts["train"])
        strata = np.concatenate([chunk[LABELS].ravel() for chunks in only_labels for chunk in chunks])
    sample_ranges = {
        part: [SampleRange(_length(arrays), functools.partial(chunks_of, arrays, types, classes)) for arrays in each]
        for part, each in parts.items()
    }
    scalable = {name: each for name, each in _scalable(first).items() if name != LABELS or not classes}
    return Source(sample_ranges, {"classes": classes} if classes else {}, strata, scalable=scalable)


def only_array(path: Path) -> Arrays:
    """Returns the one array of an NPY or IDX file, under the name of its tensor."""
    if (array := arrays_in(path).get("")) is None:
        raise UserError(f"{path} is an archive of several arrays. Set `data.format: npz`.")
    return {IMAGES if _is_picture(array) else FEATURES: array}


def _with_labels(part: str, files: Files) -> list[tuple[Path, Path | None]]:
    if (labels := files.get(f"{part}_labels")) is None:
        if "train_labels" in files:
            raise UserError(f"{files[part][0]} has no labels. Name their file in `data.{part}_labels`.")
        return [(path, None) for path in files[part]]
    if len(labels) != len(files[part]):
        raise UserError(
            f"`data.{part}` matches {len(files[part])} files, and `data.{part}_labels` {len(labels)}. "
            "Give each file its own labels; they are paired in sorted order."
        )
    return list(zip(files[part], labels, strict=True))


def _opened(path: Path, labels: Path | None, data: Data) -> Arrays:
    if data.format == "npz":
        return _in_archive(path, data)
    _check_categorical(path, [LABELS] if labels else [], data)
    return only_array(path) | ({LABELS: next(iter(only_array(labels).values()))} if labels else {})


def _in_archive(path: Path, data: Data) -> Arrays:
    arrays = arrays_in(path)
    if "" in arrays:
        raise UserError(f"{path} is a single array. Set `data.format: npy`.")
    labels = find_labels(list(arrays), data.label, path)
    features = find_features(list(arrays), labels, data, path)
    _check_categorical(path, labels and [*labels, LABELS], data)
    if len(labels) > 1 or (labels and LABELS in features):
        raise UserError(f"{path} has more than one array of labels. Leave the others out with `data.drop_columns`.")
    return {LABELS if name in labels else name: arrays[name] for name in arrays if name in (*features, *labels)}


def _check_categorical(path: Path, names_of_labels: Sequence[str], data: Data) -> None:
    for name in (name for name in data.categorical if key_of(name) not in map(key_of, names_of_labels)):
        raise UserError(
            f"{show('data.categorical', name)} is not the labels of {path}. Of arrays, only `labels` can be named."
        )


def _length(arrays: Arrays) -> int:
    first, *others = arrays.values()
    for other in others:
        if len(other) != len(first):
            raise UserError(
                f"{first.place} has {len(first)} entries, and {other.place} has {len(other)}. "
                "Every array must have one for each sample."
            )
    return len(first)


def _require_alike(first: Arrays, other: Arrays) -> None:
    def outline(arrays: Arrays) -> dict[str, object]:
        return {name: "text" if each.dtype.kind in "US" else list(each.shape[1:]) for name, each in arrays.items()}

    if outline(other) != outline(first):
        place = next(iter(other.values())).place
        raise UserError(f"{place}: the samples are {outline(other)}, but {outline(first)} in the first file.")


def _is_picture(array: StoredArray) -> bool:
    return array.is_idx and array.dtype == np.uint8 and len(array.shape) == 3


def _common_type(arrays: Sequence[StoredArray]) -> np.dtype:
    if all(array.dtype.kind in "biuf" for array in arrays):
        return np.result_type(*(array.dtype.newbyteorder("=") for array in arrays))
    return np.dtype(str)


def _class_names(labels: StoredArray) -> Iterator[str]:
    for chunk in labels.chunks(steps(len(labels), labels.dtype.itemsize)):
        yield from map(_name, np.unique(chunk).tolist())


def _name(label: str | bytes | float) -> str:
    if isinstance(label, int | float):
        return str(label).removesuffix(".0").lower() if math.isfinite(label) else ""
    return tidied(label.decode(errors="backslashreplace") if isinstance(label, bytes) else label)


def _scalable(arrays: Arrays) -> dict[str, np.ndarray]:
    """A vector's values each get a scale, and those of a larger tensor share one. Whole numbers may be tokens."""
    scalable = {}
    for name, array in arrays.items():
        shape = [1, *array.shape[1:]] if _is_picture(array) else list(array.shape[1:])
        is_only_feature = len(arrays.keys() - {LABELS}) == 1
        if array.dtype.kind in ("iuf" if name == LABELS or is_only_feature else "f") or array.dtype == np.uint8:
            scalable[name] = np.ones(shape if len(shape) == 1 else [1] * len(shape), bool)
    return scalable


def chunks_of(arrays: Arrays, types: Mapping[str, np.dtype], classes: Sequence[str]) -> Iterator[Batch]:
    """Yields the samples of one file's arrays, a chunk at a time, in the given types and with classes as numbers."""
    runs = functools.partial(steps, _length(arrays), sum(math.prod(each.shape[1:]) for each in arrays.values()))
    for run, *chunks in zip(runs(), *(array.chunks(runs()) for array in arrays.values()), strict=True):
        batch = {}
        for (name, array), values in zip(arrays.items(), chunks, strict=True):
            if name == LABELS and classes:
                batch[name] = _numbered(values, array, run.start, classes)
            elif name == IMAGES and _is_picture(array):
                batch[name] = values[:, np.newaxis] / np.float32(255)
            else:
                batch[name] = _checked(values, array, run.start).astype(types.get(name, values.dtype), copy=False)
        yield batch


def _numbered(values: np.ndarray, array: StoredArray, start: int, classes: Sequence[str]) -> np.ndarray:
    distinct, first, places = np.unique(values, return_index=True, return_inverse=True)
    numbers, names = {name: number for number, name in enumerate(classes)}, list(map(_name, distinct.tolist()))
    for name, index in zip(names, first, strict=True):
        if not name or name not in numbers:
            place = f"{array.place}, sample {start + index // values[0].size}"
            raise (
                unknown_class(place, name, classes) if name else UserError(f"{place}: the label is empty. Fill it in.")
            )
    return np.array([numbers[name] for name in names], np.int64)[places].reshape(values.shape)


def _checked(values: np.ndarray, array: StoredArray, start: int) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise UserError(f"{array.place} is {array.dtype} {list(array.shape)}. Turn it into numbers or remove it.")
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):
            finite = np.isfinite(values.astype(np.float32, copy=False))
        if not finite.all():
            sample = start + np.argwhere(~finite)[0, 0]
            raise UserError(f"{array.place} is not finite in sample {sample}. Fill it in or drop it.")
    return values
