"""Hashes of the files that a trial's results are made from. Its name stands for its settings."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ortsweep.config.identity import digest_of
from ortsweep.config.metrics import on_validation_data
from ortsweep.errors import Damaged
from ortsweep.files import read_once, sha256_of
from ortsweep.store.compiled import PROGRAM, read_program
from ortsweep.store.description import read_description
from ortsweep.store.functions import digest_of_metric
from ortsweep.store.migrate import LABEL_SCALE, was_not_hashed
from ortsweep.store.paths import CHECKPOINT_INDEX, DESCRIPTION, DataFolders, Inputs
from ortsweep.store.sources import shard_files

Hashes = dict[str, str]  # what was hashed, in a word for messages: its SHA-256


def of_weights(inputs: Inputs) -> Hashes:
    """Hashes all that the trained weights depend on."""
    if not (hashes := dict(read_program(inputs.artifacts).get("hashes", {}))):
        raise Damaged(f"{inputs.artifacts / PROGRAM} is missing or damaged. Run the sweep again, which repairs it.")
    if (start := inputs.starting_checkpoint) and (start / CHECKPOINT_INDEX).is_file():
        hashes["starting checkpoint"] = sha256_of(start / CHECKPOINT_INDEX)
    return hashes | (_of_ranking(inputs) if inputs.is_steered_by_validation else {})


def of_stop(inputs: Inputs) -> Hashes:
    """Hashes all that the score at a stop of a search depends on."""
    return of_weights(inputs) | _of_ranking(inputs)


def _of_ranking(inputs: Inputs) -> Hashes:
    return of_watched_data(inputs.data) | of_metrics(inputs, filter(None, [inputs.ranking_function]))


def of_metrics(inputs: Inputs, names: Iterable[str] | None = None) -> Hashes:
    """Hashes the code of some functions under `metrics`, or of all."""
    chosen = inputs.metrics if names is None else names
    return {f"metric {name}": digest_of_metric(inputs, name) for name in chosen}


def metric_ids(inputs: Inputs) -> dict[str, int]:
    """Returns the same as numbers. They are stored beside the figures, and say which code measured each."""
    return {f"{name}_id": int(digest_of_metric(inputs, name), 16) for name in inputs.metrics}


def without_outdated_figures(row: Mapping[str, Any], ids: Mapping[str, int]) -> dict[str, Any]:
    """Leaves out of a record the figures that other code measured than that with these `metric_ids`."""
    outdated = [key.removesuffix("_id") for key, current in ids.items() if row.get(key) != current]
    return {key: value for key, value in row.items() if key not in (*outdated, *map(on_validation_data, outdated))}


def of_training_data(data: DataFolders) -> Hashes:
    """Hashes the shards that training reads."""
    return {"training data": _of_shards(data, data.train)}


def of_held_out_data(data: DataFolders) -> Hashes:
    """Hashes the shards that the final evaluation reads."""
    return of_watched_data(data) | ({"test data": _of_shards(data, data.test)} if data.test else {})


def of_watched_data(data: DataFolders) -> Hashes:
    """Hashes the shards that evaluations during training read."""
    name = "validation data" if data.validation else "test data"
    return {name: _of_shards(data, data.watched), **_of_label_scale(data)} if data.watched else {}


def watched_data_id(data: DataFolders, with_scale: bool = True) -> int:
    """Returns the start of the watched shards' hash as a number, which fits into `evaluations.csv`."""
    scale = _of_label_scale(data).get(LABEL_SCALE, "0") if with_scale else "0"
    return int(_of_shards(data, data.watched)[:8], 16) ^ int(scale[:8], 16) if data.watched else 0


def agree(current: Hashes, record: Mapping[str, Hashes]) -> bool:
    """Whether a stored record was made from the current files. It may name more, such as a checkpoint that is gone."""
    return not changes(current, record.get("hashes", {}))


def changes(current: Hashes, recorded: Hashes) -> list[str]:
    """Names what differs from the recorded hashes."""
    differing = (what for what, digest in current.items() if recorded.get(what) != digest)
    return [what for what in differing if not was_not_hashed(what, recorded)]


def _of_label_scale(data: DataFolders) -> Hashes:
    """Errors are reported in the labels' own units, of which standardized shards hold no trace."""
    if not data.converted or not (description := data.converted / DESCRIPTION).is_file():
        return {}
    scale = read_once(_read_label_scale, description)
    return {LABEL_SCALE: digest_of(scale)} if scale else {}


def _read_label_scale(description: Path) -> object:
    return read_description(description.parent).get("scaling", {}).get("labels")


def _of_shards(data: DataFolders, folder: Path) -> str:
    return data.digests.of_content(*shard_files(folder))
