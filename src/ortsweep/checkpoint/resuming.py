"""Chooses the checkpoint from which a trial goes on, and checks it. Rank 0 alone calls these."""

import logging
from pathlib import Path

from ortsweep import files
from ortsweep.adapters.starting import check_stored_adapters
from ortsweep.checkpoint.format import Checkpoint
from ortsweep.checkpoint.retention import remove_emptied
from ortsweep.config.values import show
from ortsweep.errors import UserError
from ortsweep.ir.program import Program
from ortsweep.store import records
from ortsweep.store.hashes import Hashes, changes
from ortsweep.store.paths import TrialPaths

logger = logging.getLogger(__name__)


def rewind_to_newest(paths: TrialPaths, hashes: Hashes) -> Checkpoint | None:
    """Returns the trial's newest usable checkpoint, and puts its logs back as they were then.

    Checkpoints that are damaged, or were made from other files than `hashes` stands for, are set aside.
    """
    paths.folder.mkdir(parents=True, exist_ok=True)
    newest = find_newest_usable(paths, hashes)
    for name in records.LOGS:
        (paths.folder / name).write_bytes((newest.folder / name).read_bytes() if newest else b"")
    if not newest:
        files.remove(paths.folder / records.BEST_WEIGHTS)
    return newest


def find_newest_usable(paths: TrialPaths, hashes: Hashes) -> Checkpoint | None:
    """Returns the trial's newest usable checkpoint, and sets newer ones aside."""
    parents = paths.checkpoint_folders
    for parent in parents:
        for unfinished in parent.glob(files.partial_path(Path("checkpoint_*")).name):
            files.remove(unfinished)
    remove_emptied(*parents)
    # At equal updates the trial's own folder goes first, so that a finished trial saves nothing again.
    found = sorted(Checkpoint.all_in(*parents), key=lambda c: (-c.update, c.folder.parent != paths.checkpoints))
    for checkpoint in found:
        if (objection := objection_to(checkpoint, paths.name, hashes)) is None:
            return checkpoint
        logger.warning("%s is not used: %s. It is now %s.", checkpoint.folder, objection, checkpoint.set_aside())
    if found:
        logger.warning("%s has no checkpoint to resume from, and restarts.", paths.name)
    return None


def objection_to(checkpoint: Checkpoint, trial_name: str, hashes: Hashes) -> str | None:
    """Says why that trial cannot go on from the checkpoint. Returns None if it can."""
    if damage := checkpoint.damage():
        return damage
    state = checkpoint.state()
    if (checkpoint.index() or {})["trial"] != trial_name or state["update"] != checkpoint.update:
        return "it was written for other settings, or under another name"
    changed = changes(hashes, state["hashes"])
    return f"the {' and the '.join(changed)} changed after it was written" if changed else None


def check_starting_checkpoint(checkpoint: Checkpoint, program: Program, start_update: int, total_updates: int) -> None:
    """Raises UserError unless `checkpoint_to_load_path` is whole, has these weights, and lies within the schedule."""
    setting = show("checkpoint_to_load_path", str(checkpoint.folder))
    if damage := checkpoint.damage():
        raise UserError(f"{setting} is not a whole checkpoint: {damage}. Name another.")
    tensors, update = checkpoint.tensors(), checkpoint.state()["update"]
    if update < start_update:
        raise UserError(
            f"{setting} is at update {update}, before {show('lr_params.start_update', start_update)}. Lower that."
        )
    if update > total_updates:
        raise UserError(
            f"{setting} is at update {update}, past this trial's {total_updates}. "
            "The count continues from the checkpoint, so raise `num_updates`."
        )
    referred_to = {name: each["shape"] for name, each in checkpoint.reference().get("weights", {}).items()}
    for name, shape in program.shapes.items():
        if referred_to.get(name, tensors.shape(f"weights/{name}")) != shape and 0 not in shape:
            raise UserError(f"{setting} has no '{name}' of shape {shape}. Name one of this model.")
    if (scale := checkpoint.state().get("adapter_scale")) is not None:
        stored = (key.removeprefix("weights/") for key in checkpoint.tensors() if key.startswith("weights/"))
        check_stored_adapters(stored, scale, program, setting)
