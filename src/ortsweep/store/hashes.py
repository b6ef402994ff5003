"""Hashes of the files that a trial's results are made from. Its name stands for its settings."""

from collections.abc import Mapping
from pathlib import Path

from ortsweep.config.identity import digest_of
from ortsweep.errors import Damaged
from ortsweep.files import read_once, sha256_of
from ortsweep.store.compiled import PROGRAM, read_program
from ortsweep.store.description import read_description
from ortsweep.store.paths import CHECKPOINT_INDEX, DESCRIPTION, DataFolders, Inputs
from ortsweep.store.sources import shard_files

Hashes = dict[str, str]  # what was hashed, in a word for messages: its SHA-256
_LABEL_SCALE = "scale of the labels"


def of_weights(inputs: Inputs) -> Hashes:
    """Hashes all that the trained weights depend on."""
    if not (hashes := dict(read_program(inputs.artifacts).get("hashes", {}))):
        raise Damaged(f"{inputs.artifacts / PROGRAM} is missing or damaged. Run the sweep again, which repairs it.")
    if (start := inputs.starting_checkpoint) and (start / CHECKPOINT_INDEX).is_file():
        hashes["starting checkpoint"] = sha256_of(start / CHECKPOINT_INDEX)
    return hashes | (of_watched_data(inputs.data) if inputs.is_steered_by_validation else {})


def of_stop(inputs: Inputs) -> Hashes:
    """Hashes all that the figures at a stop of a search depend on."""
    return of_weights(inputs) | of_watched_data(inputs.data)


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
    scale = _of_label_scale(data).get(_LABEL_SCALE, "0") if with_scale else "0"
    return int(_of_shards(data, data.watched)[:8], 16) ^ int(scale[:8], 16) if data.watched else 0


def agree(current: Hashes, record: Mapping[str, Hashes]) -> bool:
    """Whether a stored record was made from the current files. It may name more, such as a checkpoint that is gone."""
    return not changes(current, record.get("hashes", {}))


def changes(current: Hashes, recorded: Hashes) -> list[str]:
    """Names what differs from the recorded hashes. The first release did not record the labels' scale."""
    differing = (what for what, digest in current.items() if recorded.get(what) != digest)
    return [what for what in differing if what != _LABEL_SCALE or what in recorded]


def _of_label_scale(data: DataFolders) -> Hashes:
    """Errors are reported in the labels' own units, of which standardized shards hold no trace."""
    if not data.converted or not (description := data.converted / DESCRIPTION).is_file():
        return {}
    scale = read_once(_read_label_scale, description)
    return {_LABEL_SCALE: digest_of(scale)} if scale else {}


def _read_label_scale(description: Path) -> object:
    return read_description(description.parent).get("scaling", {}).get("labels")


def _of_shards(data: DataFolders, folder: Path) -> str:
    return data.digests.of_content(*shard_files(folder))
