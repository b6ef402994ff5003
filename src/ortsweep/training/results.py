"""What a trial leaves when its training has ended: its weights, and the records of how it went."""

from typing import Any

from ortsweep.files import data_of
from ortsweep.ir.model_file import copy_model
from ortsweep.parallel.exchange import all_gather_json
from ortsweep.store import records
from ortsweep.store.delivered import remove_own
from ortsweep.store.reuse import copy_data_description
from ortsweep.training.provenance import write_provenance
from ortsweep.training.trainer import Trainer


def read_outcome(trainer: Trainer) -> dict[str, Any]:
    """Returns the trial's status, its reason, the number of updates and the training loss."""
    divergence = trainer.position.divergence
    status, loss = ("diverged", None) if divergence else ("completed", records.training_loss(trainer.paths.folder))
    return {"status": status, "reason": divergence, "updates": trainer.position.update, "train_loss": loss}


def write_results(trainer: Trainer) -> None:
    """Writes the outputs of the training rule. All ranks call this."""
    learner, position, paths = trainer.learner, trainer.position, trainer.paths
    ranks, best = all_gather_json(trainer.world, learner.performance.of_rank()), trainer.validation.best_model
    if best is None:
        learner.write_model(paths.weights)
    if trainer.world.rank:
        return
    outcome = read_outcome(trainer)
    if best:
        copy_model(best, paths.weights)
        trainer.validation.forget_models()
    if position.update < trainer.last_update and not position.divergence:
        outcome["reason"] = f"it stopped early, after update {position.update}"
    copy_data_description(paths, trainer.inputs.data)
    machine = {"threads": learner.machine.threads, "optimizer_ops": learner.state.optimizer.backend}
    machine |= {"graph": learner.runner.target, "device": learner.state.device.type}
    machine |= {"executor": learner.machine.executor}
    machine = write_provenance(trainer.settings, paths, trainer.checkpointer.hashes, machine)
    for path in (stopped := paths.stopped_weights, data_of(stopped), *paths.exports_of(stopped)):
        remove_own(path)
    ranks[0]["peak_memory_mb"] = learner.performance.peak_memory_mb  # writing the model can be the peak
    speed = learner.performance.summary(int(trainer.settings.global_batch_size or 0), ranks)
    cut = trainer.settings.model_dump(include={"batch_size", "recompute_activations"})  # `fit_memory` may have set them
    records.write(paths.folder / records.PERFORMANCE, speed | machine | cut)
    exported = trainer.validation.best_update if best else position.update
    records.write(paths.folder / records.TRAINING, outcome | {"exported_update": exported})
