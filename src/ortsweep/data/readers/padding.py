"""Pads a reader's texts to the length of the samples, which under `data.context: auto` is that of the longest."""

import functools
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ortsweep.config.data import Data
from ortsweep.data.context import length_to_hold
from ortsweep.data.readers.source import SampleRange, Source, Workers, length_of, steps
from ortsweep.data.shards.pb import Batch


def filled_out(source: Source, data: Data, workers: Workers) -> Source:
    """Returns the source with nothing left to pad. Its facts have the lengths that were automatic."""
    if not source.fillers:
        return source
    keys = {name: "target_context" if name in source.targets else "context" for name in source.fillers}
    found: dict[str, int] = {}
    if automatic := {name: key for name, key in keys.items() if data.is_limit(key)}:
        source, lengths = _measured(source, automatic, workers)
        found = {key: length_to_hold(each, data, key) for key, each in lengths.items()}
    widths = {name: found.get(key) or getattr(data, key) or data.context for name, key in keys.items()}

    def chunks(sample_range: SampleRange) -> Iterator[Batch]:
        for chunk in sample_range.chunks():
            for run in steps(length_of(chunk), source.together * max(widths.values())):
                yield {
                    name: _at_width(x[run], widths[name], source.fillers[name]) if name in widths else x[run]
                    for name, x in chunk.items()
                }

    sample_ranges = {
        part: [SampleRange(x.samples, functools.partial(chunks, x)) for x in each]
        for part, each in source.sample_ranges.items()
    }
    return replace(source, sample_ranges=sample_ranges, fillers={}, facts=source.facts | found)


def _at_width(values: np.ndarray, width: int, filler: int) -> np.ndarray:
    result = np.full((*values.shape[:-1], width), filler, values.dtype)
    result[..., : values.shape[-1]] = values
    return result


def _measured(source: Source, keys: Mapping[str, str], workers: Workers) -> tuple[Source, dict[str, np.ndarray]]:
    """Reads the source into scratch files, so that no text is tokenized twice. Returns each key's lengths too."""
    lengths: dict[str, list[np.ndarray]] = {key: [np.zeros(0, np.int32)] for key in keys.values()}

    def spooled(sample_range: SampleRange) -> SampleRange:
        names = []
        with tempfile.NamedTemporaryFile(dir=workers.scratch, delete=False) as file:
            for chunk in sample_range.chunks():
                for key in lengths:
                    texts = {name: x for name, x in chunk.items() if keys.get(name) == key}
                    own = np.max([_lengths(x, source.fillers[name]) for name, x in texts.items()], 0)
                    chunk = chunk | {name: x[..., : own.max(initial=0)] for name, x in texts.items()}
                    lengths[key].append(own.ravel())
                for values in chunk.values():
                    np.save(file, values, allow_pickle=False)
                names.append(list(chunk))
                workers.advance(length_of(chunk))
        return SampleRange(sample_range.samples, functools.partial(_stored, Path(file.name), names))

    total = sum(x.samples for each in source.sample_ranges.values() for x in each)
    sample_ranges = workers.map("samples tokenized", spooled, source.sample_ranges, total)
    return replace(source, sample_ranges=sample_ranges), {key: np.concatenate(each) for key, each in lengths.items()}


def _lengths(values: np.ndarray, filler: int) -> np.ndarray:
    return np.where(values != filler, np.arange(1, values.shape[-1] + 1, dtype=np.int32), 0).max(-1, initial=0)


def _stored(path: Path, names: list[list[str]]) -> Iterator[Batch]:
    with path.open("rb") as file:
        yield from ({name: np.load(file) for name in of_chunk} for of_chunk in names)
