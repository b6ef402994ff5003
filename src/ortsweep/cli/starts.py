"""For `ortsweep check`: what a trial would refuse when it starts to train, found by training's own functions."""

from collections.abc import Callable, Iterable, Sequence

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.checkpoint.initial_weights import InitialWeights
from ortsweep.checkpoint.resuming import check_starting_checkpoint, objection_to
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.program import Program
from ortsweep.parallel.backends.base import Alone
from ortsweep.store import hashes, records
from ortsweep.sweep.trial import Trial
from ortsweep.training.groups import per_weight
from ortsweep.training.length import checked_updates
from ortsweep.training.transforms import choose_transform
from ortsweep.training.validation import check_evaluation_data


def check_starts(trials: Sequence[Trial], prepared: Sequence[Trial], program: Program) -> None:
    """Raises UserError unless each trial can start. `prepared` has the same trials, where `program` was compiled."""
    shards = Shards(prepared[0].inputs.data.train)
    for trial in _one_for_each(prepared, lambda x: (x.inputs.data, x.inputs.metrics)):
        check_evaluation_data(trial.inputs, program)
    for trial in _one_for_each(prepared, lambda x: x.settings.data):
        choose_transform(trial.settings, trial.inputs.data, shards, program)
    starts = set[tuple[Checkpoint, int, int]]()  # a checkpoint is large, and many trials may start from it
    for real, trial in zip(trials, prepared, strict=True):
        per_weight(trial.settings.optimizer, program)
        total = checked_updates(trial.settings, len(shards) // program.together)
        if (folder := trial.inputs.starting_checkpoint) and not _is_under_way(real, trial):
            starts.add((Checkpoint(0, folder), trial.settings.lr_params.start_update, total))
    initial = InitialWeights(prepared[0].inputs.artifacts, program, Alone())
    for checkpoint, start_update, total in sorted(starts):
        check_starting_checkpoint(checkpoint, program, start_update, total)
        initial.find_others(checkpoint)


def _one_for_each(trials: Iterable[Trial], key: Callable[[Trial], object]) -> Iterable[Trial]:
    return {str(key(trial)): trial for trial in trials}.values()


def _is_under_way(real: Trial, prepared: Trial) -> bool:
    """Then it goes on from its own state, and its starting checkpoint may be gone."""
    made_from, own = hashes.of_weights(prepared.inputs), Checkpoint.all_in(*real.paths.checkpoint_folders)
    if not hashes.changes(made_from, records.read_if_whole(real.folder / records.PROVENANCE).get("hashes", {})):
        return True
    return any(objection_to(each, real.name, made_from) is None for each in own)
