"""Which of a trial's earlier results still hold when one of its jobs runs again.

Snakemake deletes a job's outputs whenever an input is newer, even if only the test data changed. A trial usually gets
them back from its checkpoint, but it has none for a stop that it has passed, nor after `retention.keep_trials`.
Snakemake also leaves the outputs of jobs that a search no longer asks for, however outdated they are.
"""

from pathlib import Path

from ortsweep.files import link, mirror, remove, sha256_of
from ortsweep.logs import terminal
from ortsweep.store import hashes, records
from ortsweep.store.paths import DESCRIPTION, TOKENIZER, DataFolders, Inputs, TrialPaths

_FINAL_RESULTS = (records.MODEL, records.PERFORMANCE, records.TRAINING)


def copy_data_description(paths: TrialPaths, data: DataFolders) -> None:
    """Copies `dataset.json` and the tokenizer into the trial's folder, so that it can predict by itself."""
    for name in (DESCRIPTION, TOKENIZER):
        mirror(data.converted and data.converted / name, paths.folder / name)


def keep(paths: TrialPaths, output: Path) -> None:
    """Gives an output a second name under `kept/`, which Snakemake does not delete. A hard link takes no space."""
    link(output, _kept(paths, output))


def keep_final_results(paths: TrialPaths) -> None:
    """Keeps the outputs of a finished training, before its checkpoints are pruned."""
    for output in filter(Path.is_file, _final_results(paths)):
        keep(paths, output)


def reuse_results(paths: TrialPaths, inputs: Inputs, stop: float | None) -> bool:
    """Puts back the outputs of training, or of training up to `stop`, if what they were made from is unchanged.

    Outdated results are removed. Returns whether the outputs are back, so that there is nothing to train.
    """
    _remove_outdated(paths, inputs)
    outputs = [paths.stop_record(stop)] if stop else _final_results(paths)
    if not all(_kept(paths, output).is_file() for output in outputs):
        return False
    if not stop:
        copy_data_description(paths, inputs.data)
    for output in outputs:
        link(_kept(paths, output), output)
    terminal.info("%s: nothing that it learns from has changed, so its result stands.", paths.name)
    return True


def _remove_outdated(paths: TrialPaths, inputs: Inputs) -> None:
    for kept in (paths.folder / records.KEPT / "stops").glob("[0-9]*.json"):
        if not hashes.agree(hashes.of_stop(inputs), records.read(kept)):
            remove(paths.stop_record(float(kept.stem)))
            remove(kept)
    provenance, kept_model = paths.folder / records.PROVENANCE, _kept(paths, paths.folder / records.MODEL)
    recorded = records.read(provenance) if provenance.is_file() else {}
    if recorded and not hashes.agree(hashes.of_weights(inputs), recorded):
        for path in (kept_model, paths.folder / records.EVALUATION, *_final_results(paths), provenance):
            remove(path)
    # Writing into `model.onnx` changes its other name too.
    if kept_model.is_file() and not hashes.agree({records.MODEL: sha256_of(kept_model)}, recorded):
        remove(kept_model)


def _final_results(paths: TrialPaths) -> list[Path]:
    return [paths.folder / name for name in _FINAL_RESULTS]


def _kept(paths: TrialPaths, output: Path) -> Path:
    return paths.folder / records.KEPT / output.relative_to(paths.folder)
