"""Conversion: data files become `train/*.pb`, `validation/*.pb`, `test/*.pb` and `dataset.json`."""

import logging
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ortsweep import files
from ortsweep.config.data import ARRAYS, MOST_SAMPLE_BYTES, PARTS, TABLES, Data, held_share
from ortsweep.data.context import limit_key
from ortsweep.data.loader.feed import LABELS
from ortsweep.data.readers.arrays import read_arrays, read_digits
from ortsweep.data.readers.images import read_images
from ortsweep.data.readers.opening import reading_as
from ortsweep.data.readers.overlap import without_overlap
from ortsweep.data.readers.padding import filled_out
from ortsweep.data.readers.source import Files, Source, Workers, length_of
from ortsweep.data.readers.tables.survey import read_tables
from ortsweep.data.readers.text import read_text
from ortsweep.data.readers.tokenized import read_tokenized
from ortsweep.data.scaling import Moments, Scaling
from ortsweep.data.shards.pb import Batch, ShardWriter, listing
from ortsweep.data.split import Assignment, assign_samples
from ortsweep.errors import UserError, first_line
from ortsweep.machine import require_disk, require_memory
from ortsweep.store.description import write_description
from ortsweep.store.paths import DESCRIPTION, TOKENIZER
from ortsweep.store.pretrained import Pretrained
from ortsweep.store.template_days import USUAL_DAY

logger = logging.getLogger(__name__)

_COPIES_OF_A_SAMPLE = 4  # that are in memory on its way from the reader to a shard


class Conversion(NamedTuple):
    """All that a reader may need."""

    files: Files
    data: Data
    workers: Workers
    folder: Path  # for files that are to lie beside the shards
    tokenizer: Pretrained | None
    model: Pretrained | None
    day: date  # that a chat template takes for today


def read_by_format(conversion: Conversion) -> Source:
    """Reads the files with the usual reader for their format."""
    paths, data, workers, folder, tokenizer, _, day = conversion
    readers: dict[str, Callable[[Files, Data, Workers], Source]] = {
        **dict.fromkeys(TABLES, read_tables),
        **dict.fromkeys(ARRAYS, read_arrays),
        "images": read_images,
        "text": read_text,
        "digits": read_digits,
    }
    if tokenizer is None:
        return readers[str(data.format)](paths, data, workers)
    return read_tokenized(paths, data, workers, tokenizer, folder / TOKENIZER, day)


def convert(
    data: Data,
    paths: Files,
    folder: Path,
    tokenizer: Pretrained | None = None,
    threads: int = 1,
    model: Pretrained | None = None,
    read: Callable[[Conversion], Source] = read_by_format,
    day: date = USUAL_DAY,
) -> None:
    """Reads the local files of each source, splits and scales the samples, and writes them into `folder` as shards.

    The description is written last, so a folder that has one is complete.
    """
    if data.format != "images":  # whose reader lists its files itself
        paths = without_overlap(paths)

    staging = files.partial_path(folder)
    files.remove(staging)
    try:
        (scratch := staging / "scratch").mkdir(parents=True)
        workers = Workers(data.train, threads, scratch)
        with reading_as(data.encoding):
            source = read(Conversion(paths, data, workers, staging, tokenizer, model, day))
            description = _write(source, data, workers, staging)
        files.remove(scratch)
        folder.mkdir(exist_ok=True)
        files.remove(folder / DESCRIPTION)  # it vouches for the shards
        for written in list(staging.iterdir()):
            files.remove(folder / written.name)
            written.rename(folder / written.name)
    except OSError as error:
        raise UserError(
            f"Converting {data.train} to {folder} failed ({first_line(error)}). Check the space and permissions."
        ) from None
    finally:
        files.remove(staging)
    write_description(folder, description)


def _write(source: Source, data: Data, workers: Workers, staging: Path) -> dict[str, Any]:
    source = filled_out(source, data, workers)
    _require_room(source, data, staging)
    assignments = assign_samples(source, data)
    for number, part in enumerate(PARTS):
        is_wanted = getattr(data, part) or held_share(data, part)
        if is_wanted and not any((assignment.owners == number).any() for assignment in assignments):
            key = f"`data.{'test' if part == 'train' else part}_fraction`"
            raise UserError(
                f"{getattr(data, part) or data.train} leaves no {part} samples. Give more data, or change {key}."
            )
    facts = source.facts | _fitted(source, assignments, data, workers)
    scaling, writers = Scaling(facts), {part: ShardWriter(staging / part) for part in PARTS}

    def write(assignment: Assignment) -> None:
        positions = dict(assignment.starts)
        for part, chunk in assignment.chunks(workers):
            samples = _as_stored(scaling.apply(dict(sorted(chunk.items(), key=_labels_last))), source)
            writers[part].write(samples, positions[part] * source.together)
            positions[part] += length_of(chunk)

    workers.map(
        "samples written", write, {"": assignments}, sum(assignment.sample_range.samples for assignment in assignments)
    )
    for part, writer in writers.items():
        if writer.samples:
            logger.info("%s: %d samples of %s", part, writer.samples, listing(writer.features))
    return {
        "format": data.format,
        **({"encoding": data.encoding} if data.encoding else {}),
        "samples": {part: writer.samples // source.together for part, writer in writers.items()},
        **({"together": source.together} if source.together > 1 else {}),
        "shapes": {name: feature.shape for name, feature in writers["train"].features.items()},
        **{limit_key(key): getattr(data, key) for key in facts if data.is_limit(key)},
        **facts,
    }


def _as_stored(chunk: Batch, source: Source) -> Batch:
    """Makes a sample of each member of a group."""
    return chunk if source.together == 1 else {name: x.reshape(-1, *x.shape[2:]) for name, x in chunk.items()}


def _require_room(source: Source, data: Data, folder: Path) -> None:
    if source.size is None:
        return
    size, remedy = source.size
    if data.is_limit():  # which is all that the reader knew
        size = size * source.facts.get("context", data.context) // data.context
    if size >= MOST_SAMPLE_BYTES:
        raise UserError(f"Each sample of {data.train} would be larger than 2 GB, which is the limit. {remedy}")
    require_memory(_COPIES_OF_A_SAMPLE * size, f"Converting a sample of {data.train}", remedy)
    samples = source.together * sum(each.samples for part in source.sample_ranges.values() for each in part)
    require_disk(samples * size, folder, f"The {samples:,} samples of {data.train}", f"{remedy} Or free some space.")


def _labels_last(item: tuple[str, np.ndarray]) -> tuple[bool, str]:
    """Archives may hold their arrays in different orders."""
    return item[0] == LABELS, item[0]


def _fitted(source: Source, assignments: list[Assignment], data: Data, workers: Workers) -> dict[str, Any]:
    """The facts `scaling` and `fill`, from the training part alone."""
    features = [name for name in source.scalable if name != LABELS]
    if data.standardize and not any(source.scalable[name].any() for name in features):
        raise UserError(f"`data.standardize: true` finds no numeric features in {data.train}. Remove it.")
    if data.standardize_labels and LABELS not in source.scalable:
        raise UserError(f"`data.standardize_labels: true` finds no numeric labels in {data.train}. Remove it.")
    wanted = {
        "scaling": features * data.standardize + [LABELS] * data.standardize_labels,
        "fill": features * (data.missing == "mean"),
    }
    if not (names := set().union(*wanted.values())):
        return {}

    def measure(assignment: Assignment) -> dict[str, Moments]:
        sums = dict.fromkeys(names, Moments())
        for chunk in (chunk for part, chunk in assignment.chunks(workers) if part == "train"):
            sums = {name: sums[name] + Moments.of(chunk[name], source.scalable[name].shape) for name in names}
        return sums

    training = [assignment for assignment in assignments if not assignment.owners.all()]
    found = workers.map(
        "samples measured", measure, {"": training}, sum(each.sample_range.samples for each in training)
    )[""]
    records = {name: sum((each[name] for each in found), Moments()).record(source.scalable[name]) for name in names}
    facts = {
        "scaling": source.facts.get("scaling", {}) | {name: records[name] for name in wanted["scaling"]},
        "fill": {name: records[name]["mean"] for name in wanted["fill"]},
    }
    return {key: value for key, value in facts.items() if value}
