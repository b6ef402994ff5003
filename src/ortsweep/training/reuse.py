"""Results that outlive a rerun of their job.

Snakemake deletes a job's outputs whenever an input is newer, even if only the test data changed. A trial usually gets
them back from its checkpoint, but it has none for a stop that it has passed, nor after `retention.keep_trials`.
"""

from pathlib import Path

from ortsweep.config.sources import shard_files
from ortsweep.config.trial import DESCRIPTION, TOKENIZER, Trial
from ortsweep.files import atomically, link, mirror, remove, sha256_of
from ortsweep.graph.verdict import compiled
from ortsweep.job import terminal
from ortsweep.training import records
from ortsweep.training.checkpoint import INDEX

_FINAL_RESULTS = (records.MODEL, records.PERFORMANCE, records.TRAINING)


def input_hashes(trial: Trial) -> dict[str, str]:
    """Of the files that decide the weights. The trial's name stands for its settings."""
    hashes = dict(compiled(trial)["hashes"])
    if (start := trial.settings.checkpoint_to_load_path) and Path(start, INDEX).is_file():
        hashes["starting checkpoint"] = sha256_of(Path(start, INDEX))
    if trial.is_steered_by_validation and trial.validation_folder:
        hashes["validation data"] = sha256_of(*shard_files(trial.validation_folder))
    return hashes


def copy_data_description(trial: Trial) -> None:
    for name in (DESCRIPTION, TOKENIZER):
        mirror(trial.data_folder and trial.data_folder / name, trial.folder / name)


def keep_stop(trial: Trial, stop: float) -> None:
    record = {"hashes": _hashes_at_stop(trial), "figures": records.read(trial.stop_record(stop))}
    records.write(_kept_stop(trial, stop), record)


def keep_final_results(trial: Trial) -> None:
    """As hard links, which take no space."""
    if all((trial.folder / name).is_file() for name in _FINAL_RESULTS):
        remove(_kept_final(trial))
        with atomically(_kept_final(trial)) as partial:
            partial.mkdir()
            for name in _FINAL_RESULTS:
                link(trial.folder / name, partial / name)


def restore(trial: Trial, stop: float | None) -> bool:
    """Returns whether the job's outputs are back, so that it has nothing to train."""
    is_restored = _restore_stop(trial, stop) if stop else _restore_final(trial)
    if is_restored:
        terminal.info("%s: nothing that it learns from has changed, so its result stands.", trial.name)
    return is_restored


def _restore_stop(trial: Trial, stop: float) -> bool:
    if not (path := _kept_stop(trial, stop)).is_file():
        return False
    kept = records.read(path)
    if is_current := _hashes_at_stop(trial).items() <= kept["hashes"].items():
        records.write(trial.stop_record(stop), kept["figures"])
    return is_current


def _restore_final(trial: Trial) -> bool:
    folder, provenance = _kept_final(trial), trial.folder / records.PROVENANCE
    if not all(path.is_file() for path in (provenance, *(folder / name for name in _FINAL_RESULTS))):
        return False
    hashes = input_hashes(trial) | {records.MODEL: sha256_of(folder / records.MODEL)}
    if not hashes.items() <= records.read(provenance)["hashes"].items():
        remove(folder)
        return False
    copy_data_description(trial)
    for name in _FINAL_RESULTS:
        link(folder / name, trial.folder / name)
    return True


def _hashes_at_stop(trial: Trial) -> dict[str, str]:
    watched = {"evaluated data": sha256_of(*shard_files(trial.watched_folder))} if trial.watched_folder else {}
    return input_hashes(trial) | watched


def _kept_stop(trial: Trial, stop: float) -> Path:
    return trial.folder / records.KEPT / f"{stop}.json"


def _kept_final(trial: Trial) -> Path:
    return trial.folder / records.KEPT / "final"
