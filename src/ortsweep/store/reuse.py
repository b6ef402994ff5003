"""Gets a trial's results back without training, where what they were made from is unchanged.

Snakemake deletes a job's outputs whenever a job above it runs, even if only the test data changed, and users delete
files too. So `kept/` holds a second copy of each result. A checkpoint is no substitute: a trial has none for a stop
that it has passed, nor after `retention.keep_trials`.
"""

from pathlib import Path

from ortsweep.files import data_of, link, mirror, remove
from ortsweep.store import hashes, migrate, products, records
from ortsweep.store.delivered import remove_own
from ortsweep.store.hashes import Hashes
from ortsweep.store.paths import DESCRIPTION, TOKENIZER, DataFolders, TrialPaths
from ortsweep.store.products import StoredTrial, final_results


def copy_data_description(paths: TrialPaths, data: DataFolders) -> None:
    """Copies `dataset.json` and the tokenizer into the trial's folder, so that it can predict by itself."""
    for name in (DESCRIPTION, TOKENIZER):
        mirror(data.converted and data.converted / name, paths.folder / name)


def keep_results(paths: TrialPaths, stop: float | None = None) -> None:
    """Puts the results of training, or of training up to `stop`, into `kept/`."""
    logs = [paths.folder / name for name in records.LOGS if stop and not products.is_past(paths, stop)]
    outputs = [*logs, paths.stop_record(stop)] if stop else final_results(paths)
    for output in filter(Path.is_file, outputs):
        duplicate(output, paths.kept(output))


def mend_kept_copies(trial: StoredTrial) -> None:
    """Replaces a lost or shortened second copy while the result itself is whole, before Snakemake may delete that."""
    paths, digests = trial.paths, trial.inputs.data.digests
    for stop in () if trial.settings.is_perf_test else (*products.stops_reached(paths), None):
        product = products.training(trial, stop)
        outputs = [paths.stop_record(stop)] if stop else final_results(paths)
        for output in filter(Path.is_file, outputs):
            if (kept := paths.kept(output)).is_file() and kept.stat().st_size == output.stat().st_size:
                continue
            if (receipt := product.receipt()) and digests.of_path(output) == receipt.outputs.get(
                product.name_of(output)
            ):
                duplicate(output, kept)


def duplicate(source: Path, destination: Path) -> None:
    """Copies a record, so that damage to one spares the other. A model gets a hard link, which takes no space."""
    (link if source.suffix == ".onnx" else mirror)(source, destination)


def reuse_results(trial: StoredTrial, stop: float | None) -> bool:
    """Puts back the results of training, or of training up to `stop`. Returns whether all of them are back."""
    current = products.hashes_at(trial, stop)
    if trial.settings.is_perf_test or not (found := whole_results(trial, stop, current)):
        return False
    if stop and lacks_stopped_model(trial, stop):
        return False
    for output, copy in found.items():
        if copy != output:
            duplicate(copy, output)
    if not stop:
        copy_data_description(trial.paths, trial.inputs.data)
    return True


def whole_results(trial: StoredTrial, stop: float | None, current: Hashes) -> dict[Path, Path] | None:
    """Finds an undamaged copy of each result. Returns None if one has none, or they were not made from `current`."""
    paths, product, digests = trial.paths, products.training(trial, stop), trial.inputs.data.digests
    origin = paths.stop_record(stop) if stop else paths.folder / records.PROVENANCE
    record = records.read_if_whole(paths.kept(origin)) or records.read_if_whole(origin)
    if not hashes.agree(current, record):
        return None
    receipt = product.receipt()
    expected = receipt.outputs if receipt and current.items() <= receipt.sources.items() else {}

    def is_whole(output: Path, copy: Path) -> bool:
        if digest := expected.get(product.name_of(output)) or migrate.hash_of_result(record, output):
            return digests.of_path(copy) == digest
        return bool(records.read_if_whole(copy)) if copy.suffix == ".json" else copy.is_file()

    found = {}
    for output in (each for each in product.outputs() if each == origin or each in final_results(paths)):
        if not (whole := next((x for x in (output, paths.kept(output)) if is_whole(output, x)), None)):
            return None
        found[output] = whole
    # Snakemake leaves this file alone, and onnx would refuse it if it had a second name.
    if not stop and (digest := record["hashes"].get((data := data_of(paths.weights)).name)):
        if digests.of_path(data) != digest:
            return None
        found[data] = data
    return found


def remove_outdated(trial: StoredTrial) -> None:
    """Removes the results that were made from other data or another model. A search may never ask for them again."""
    paths, inputs = trial.paths, trial.inputs
    for record in map(paths.stop_record, products.stops_reached(paths)):
        _remove_unless_made_from(hashes.of_stop(inputs), paths, record, [record])
    finals = [path for path in final_results(paths) if path.name not in records.LOGS]
    finals += [paths.folder / records.EVALUATION, data_of(paths.weights)]
    _remove_unless_made_from(hashes.of_weights(inputs), paths, paths.folder / records.PROVENANCE, finals)
    # The exports also hold the tokenizer and the classes' names, which can change while the weights stand.
    if (receipt := (training := products.training(trial)).receipt()) and receipt.sources != training.sources():
        for path in paths.exports_of(paths.weights):
            remove_own(path)


def _remove_unless_made_from(current: Hashes, paths: TrialPaths, origin: Path, outputs: list[Path]) -> None:
    copies = [copy for copy in (origin, paths.kept(origin)) if copy.exists()]
    if copies and not any(hashes.agree(current, records.read_if_whole(copy)) for copy in copies):
        for output in outputs:
            remove(paths.kept(output))
            remove(output)


def lacks_stopped_model(trial: StoredTrial, stop: float) -> bool:
    """Whether the trial got no further than this stop, and its model from there is missing or damaged."""
    product, model = products.training(trial, stop), trial.paths.stopped_weights
    if model not in product.outputs():
        return False
    recorded = receipt.outputs if (receipt := product.receipt()) else {}
    found = {product.name_of(x): trial.inputs.data.digests.of_path(x) for x in (model, data_of(model))}
    return not model.is_file() or any(digest != (recorded.get(name) or digest) for name, digest in found.items())
