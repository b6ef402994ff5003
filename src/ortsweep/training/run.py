"""What one rank does in the training rule: train a trial to its end, or to a stop of successive halving."""

import logging
from typing import Any

import torch

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.config.settings import Settings
from ortsweep.files import remove
from ortsweep.ir.model_file import copy_model
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.exchange import all_gather_json
from ortsweep.parallel.mesh import Mesh
from ortsweep.store import hashes, records
from ortsweep.store.delivered import remove_own
from ortsweep.store.paths import Inputs, TrialPaths
from ortsweep.store.products import has_finished
from ortsweep.training.results import read_outcome, write_results
from ortsweep.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train_rank(
    backend: Backend | None,
    settings: Settings,
    paths: TrialPaths,
    inputs: Inputs,
    threads: int,
    stop: float | None,
    local_rank: int,
) -> None:
    """Trains and writes the results. All ranks call this; a single rank needs no backend."""
    torch.set_num_threads(threads)
    sizes = settings.data_parallel_size, settings.horizontal_parallel_size, settings.pipeline_parallel_size
    mesh = Mesh(backend, *sizes)
    if not stop:
        trainer = _load(settings, paths, inputs, mesh, threads, local_rank)
        if trainer.position.update <= trainer.last_update:
            trainer.train()
            write_results(trainer)
        return

    figures, replay, made_from = None, paths.for_replay(stop), hashes.of_metrics(inputs)
    is_pruned = has_finished(paths) and not Checkpoint.all_in(paths.checkpoints)
    if not all_gather_json(mesh.world, is_pruned)[0]:
        figures = _train_to_stop(_load(settings, paths, inputs, mesh, threads, local_rank, stop))
    if figures is None:
        # The trial has passed the stop, so a temporary copy trains that far again, to get its score there.
        quiet = settings.model_copy(update={"log_dir": None})
        figures = _train_to_stop(Trainer(quiet, replay, inputs, mesh, threads, local_rank, stop))
    if mesh.world.rank == 0:
        records.write(paths.stop_record(stop), (figures or {}) | {"hashes": hashes.of_stop(inputs) | made_from})
        remove(replay.folder)


def _load(
    settings: Settings,
    paths: TrialPaths,
    inputs: Inputs,
    mesh: Mesh,
    threads: int,
    rank: int,
    stop: float | None = None,
) -> Trainer:
    """Loads the trial. If its best weights are lost, it goes back to before them."""
    while True:
        trainer = Trainer(settings, paths, inputs, mesh, threads, rank, stop)
        validation = trainer.validation
        if not (settings.export_best_weights and all_gather_json(mesh.world, validation.has_lost_best_model())[0]):
            return trainer
        if mesh.world.rank == 0:
            logger.warning("%s is missing or damaged, so the trial goes back to before it.", validation.best_model)
            for checkpoint in Checkpoint.all_in(*paths.checkpoint_folders):
                if checkpoint.update >= int(validation.best_update or 0):
                    checkpoint.set_aside()
        del trainer, validation  # or two copies of the model would be in memory


def _train_to_stop(trainer: Trainer) -> dict[str, Any] | None:
    """Returns the figures at the stop, or None if the trial is past it."""
    validation, position, model = trainer.validation, trainer.position, trainer.paths.stopped_weights
    if position.update > trainer.last_update:
        return None
    trainer.train()
    figures = validation.measure() if trainer.inputs.data.watched and not position.divergence else {}
    for outdated in trainer.paths.exports_of(model) if trainer.world.rank == 0 else ():
        remove_own(outdated)
    trainer.learner.write_model(model)
    exported = {"exported_update": position.update, "has_ended": validation.is_out_of_patience}
    if trainer.world.rank == 0 and figures and validation.best_model and validation.best_beats(figures):
        copy_model(validation.best_model, model)
        figures, exported["exported_update"] = validation.best_figures, int(validation.best_update or 0)
    return read_outcome(trainer) | figures | exported
