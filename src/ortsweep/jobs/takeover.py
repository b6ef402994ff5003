"""Spares a trial its training if an earlier one differs only in how `data` is written, and learnt from the same."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.checkpoint.resuming import find_newest_usable, objection_to
from ortsweep.config.data import Data
from ortsweep.errors import UserError
from ortsweep.files import data_of, link, mirror, remove
from ortsweep.jobs.attempts import is_running
from ortsweep.jobs.leftovers import trials_by_data
from ortsweep.logs import terminal
from ortsweep.store import hashes, products, records
from ortsweep.store.attempts import attempts_of
from ortsweep.store.paths import CONFIG
from ortsweep.store.reuse import duplicate, lacks_stopped_model, whole_results
from ortsweep.sweep.trial import Trial


def take_over_from_twin(trial: Trial) -> bool:
    """Gives the trial a twin's checkpoint and kept results, and returns whether there were any. The twin is untouched.

    A new `data.test` is the usual cause: it renames the trial, and leaves its training shards as they were.
    """
    if not trial.settings.data or trial.settings.is_perf_test:
        return False
    for twin in _twins(trial):
        if any([_take_checkpoint(twin, trial), _take_results(twin, trial)]):
            terminal.info("%s takes over from %s, which learnt from the same samples.", trial.name, twin.name)
            return True
    return False


def _twins(trial: Trial) -> Iterator[Trial]:
    """The trials on disk with the same settings outside `data`, and the same `data.augment`, which no shard shows."""
    assert trial.settings.data
    augment = {"augment": trial.settings.data.augment}
    for data in _other_data(Path(trial.settings.output_dir), trial.identity.id_of("data")):
        twin = Trial(trial.settings.model_copy(update={"data": data and data.model_copy(update=augment)}))
        if twin.name != trial.name and twin.folder.is_dir() and not any(map(is_running, attempts_of(twin.paths))):
            yield twin


def _other_data(output_dir: Path, own_id: str) -> Iterator[Data | None]:
    """The sections `data` of earlier sweeps. A plan names a trial for each, whose folder may since have gone."""
    candidates = trials_by_data(output_dir)
    candidates.pop(own_id, None)
    for data_id, names in candidates.items():
        for name in names:
            with suppress(UserError):
                if (example := Trial.load(output_dir / "trials" / name / CONFIG)).identity.id_of("data") == data_id:
                    yield example.settings.data
                    break


def _take_checkpoint(twin: Trial, trial: Trial) -> bool:
    current = hashes.of_weights(trial.inputs)
    usable = (x for x in Checkpoint.all_in(twin.paths.checkpoints) if not objection_to(x, twin.name, current))
    if not (theirs := next(usable, None)):
        return False
    if (own := find_newest_usable(trial.paths, current)) and own.update >= theirs.update:
        return False
    for model in (twin.folder / records.BEST_WEIGHTS).glob("[0-9]*.onnx*"):
        link(model, trial.folder / records.BEST_WEIGHTS / model.name)
    theirs.copy_for(trial.name, trial.paths.checkpoints)
    return True


def _take_results(twin: Trial, trial: Trial) -> bool:
    has_taken = False
    for stop in [*products.stops_reached(twin.paths), None]:
        current = hashes.of_stop(trial.inputs) if stop else hashes.of_weights(trial.inputs)
        if whole_results(trial, stop, current) or not (found := whole_results(twin, stop, current)):
            continue
        remove(products.training(trial, stop).file)
        for output, copy in found.items():
            own = trial.folder / output.relative_to(twin.folder)
            remove(own)
            if output.name == records.PROVENANCE:
                renamed = {"trial": trial.name, "config": trial.config, "taken_over_from": twin.name}
                records.write(trial.paths.kept(own), records.read(copy) | renamed)
            elif output == data_of(twin.paths.weights):
                mirror(copy, own)
            else:
                duplicate(copy, trial.paths.kept(own))
        model = twin.paths.stopped_weights
        if stop and model in products.training(twin, stop).outputs() and not lacks_stopped_model(twin, stop):
            link(model, own := trial.paths.stopped_weights)
            mirror(data_of(model), data_of(own))
        has_taken = True
    return has_taken
