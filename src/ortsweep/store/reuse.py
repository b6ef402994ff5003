"""Which of a trial's earlier results still hold when one of its jobs runs again.

Snakemake deletes a job's outputs whenever an input is newer, even if only the test data changed. A trial usually gets
them back from its checkpoint, but it has none for a stop that it has passed, nor after `retention.keep_trials`.
Snakemake also leaves the outputs of jobs that a search no longer asks for, however outdated they are.
"""

from pathlib import Path

from ortsweep.files import link, mirror, remove, sha256_of
from ortsweep.logs import terminal
from ortsweep.store import hashes, records
from ortsweep.sweep.trial import DESCRIPTION, TOKENIZER, Trial

_FINAL_RESULTS = (records.MODEL, records.PERFORMANCE, records.TRAINING)


def copy_data_description(trial: Trial) -> None:
    for name in (DESCRIPTION, TOKENIZER):
        mirror(trial.data_folder and trial.data_folder / name, trial.folder / name)


def keep(trial: Trial, output: Path) -> None:
    """As a hard link, which takes no space."""
    link(output, _kept(trial, output))


def keep_final_results(trial: Trial) -> None:
    for output in filter(Path.is_file, _final_results(trial)):
        keep(trial, output)


def reuse_results(trial: Trial, stop: float | None) -> bool:
    """Removes those that are outdated. Returns whether the job's outputs are back, so that it has nothing to train."""
    _remove_outdated(trial)
    outputs = [trial.stop_record(stop)] if stop else _final_results(trial)
    if not all(_kept(trial, output).is_file() for output in outputs):
        return False
    if not stop:
        copy_data_description(trial)
    for output in outputs:
        link(_kept(trial, output), output)
    terminal.info("%s: nothing that it learns from has changed, so its result stands.", trial.name)
    return True


def _remove_outdated(trial: Trial) -> None:
    for kept in (trial.folder / records.KEPT / "stops").glob("[0-9]*.json"):
        if not hashes.agree(hashes.of_stop(trial), records.read(kept)):
            remove(trial.stop_record(float(kept.stem)))
            remove(kept)
    provenance, kept_model = trial.folder / records.PROVENANCE, _kept(trial, trial.folder / records.MODEL)
    recorded = records.read(provenance) if provenance.is_file() else {}
    if recorded and not hashes.agree(hashes.of_weights(trial), recorded):
        for path in (kept_model, trial.folder / records.EVALUATION, *_final_results(trial), provenance):
            remove(path)
    # Writing into `model.onnx` changes its other name too.
    if kept_model.is_file() and not hashes.agree({records.MODEL: sha256_of(kept_model)}, recorded):
        remove(kept_model)


def _final_results(trial: Trial) -> list[Path]:
    return [trial.folder / name for name in _FINAL_RESULTS]


def _kept(trial: Trial, output: Path) -> Path:
    return trial.folder / records.KEPT / output.relative_to(trial.folder)
