"""Chooses what changes a trial's training samples at each visit, and who does that work."""

from ortsweep.config.settings import Settings
from ortsweep.data.loader.ahead import UpdatesAhead
from ortsweep.data.loader.augmentation.choosing import augmentation
from ortsweep.data.loader.transform import Transform
from ortsweep.data.loader.updates import Updates
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.program import Program
from ortsweep.objectives import objective_of
from ortsweep.runtime.device import Machine
from ortsweep.store.description import read_description
from ortsweep.store.paths import DataFolders
from ortsweep.tasks import task_that_made

_MOST_THREADS = 8  # each holds a micro-batch


def choose_transform(settings: Settings, data: DataFolders, shards: Shards, program: Program) -> Transform | None:
    """Returns None if the trial trains on its shards as they are. Raises UserError if the transform does not fit."""
    if not settings.data:
        return None
    description, samples = read_description(data.converted), int(settings.global_batch_size or 0)
    if (task := task_that_made(description)) and (own := task.transform(description, settings.seed)):
        return own
    mixed_labels = objective_of(program).mixed_labels
    return augmentation(
        settings.data.augment, shards, description, program.inputs, mixed_labels, samples, settings.seed
    )


def reading_ahead(updates: Updates, last_update: int, machine: Machine) -> UpdatesAhead:
    """On a CPU the model needs the cores, and one thread keeps up with it. Beside a GPU they are free."""
    return UpdatesAhead(updates, last_update, min(machine.threads, _MOST_THREADS) if machine.gpu else 1)
