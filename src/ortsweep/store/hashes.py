"""Hashes of the files that a trial's results come from. Its name stands for its settings."""

import functools
from collections.abc import Mapping
from pathlib import Path

from ortsweep.checkpoint.format import INDEX
from ortsweep.files import sha256_of
from ortsweep.store.compiled import compiled
from ortsweep.store.sources import shard_files
from ortsweep.sweep.trial import Trial

Hashes = dict[str, str]


def of_weights(trial: Trial) -> Hashes:
    hashes = dict(compiled(trial)["hashes"])
    if (start := trial.settings.checkpoint_to_load_path) and Path(start, INDEX).is_file():
        hashes["starting checkpoint"] = sha256_of(Path(start, INDEX))
    return hashes | (of_watched_data(trial) if trial.is_steered_by_validation else {})


def of_stop(trial: Trial) -> Hashes:
    return of_weights(trial) | of_watched_data(trial)


def of_held_out_data(trial: Trial) -> Hashes:
    return of_watched_data(trial) | ({"test data": _of_shards(trial.test_folder)} if trial.test_folder else {})


def watched_data_id(trial: Trial) -> int:
    """The start of its hash, for a table of numbers."""
    return int(_of_shards(trial.watched_folder)[:8], 16) if trial.watched_folder else 0


def agree(current: Hashes, record: Mapping[str, Hashes]) -> bool:
    """The record may know more, such as a starting checkpoint that is gone by now."""
    return current.items() <= record.get("hashes", {}).items()


def of_watched_data(trial: Trial) -> Hashes:
    name = "validation data" if trial.validation_folder else "test data"
    return {name: _of_shards(trial.watched_folder)} if trial.watched_folder else {}


def _of_shards(folder: Path) -> str:
    found = ((path.absolute(), path.stat()) for path in shard_files(folder))
    return _remembered(*((path, state.st_ctime_ns, state.st_size) for path, state in found))


@functools.lru_cache(64)
def _remembered(*files: tuple[Path, int, int]) -> str:
    return sha256_of(*(path for path, *_ in files))
