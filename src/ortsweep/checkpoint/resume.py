"""Saving a trial's whole state, and starting from the right one."""

import logging
from collections import ChainMap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortsweep import files
from ortsweep.checkpoint.format import Checkpoint, StoredTensors
from ortsweep.checkpoint.pieces import Piece, exchanged
from ortsweep.checkpoint.places import Place
from ortsweep.checkpoint.retention import rotate
from ortsweep.config.values import show
from ortsweep.errors import UserError, list_some
from ortsweep.logs import terminal
from ortsweep.store import hashes, records
from ortsweep.sweep.trial import Trial
from ortsweep.training.holdings import Kind
from ortsweep.training.learner import Learner
from ortsweep.training.performance import Performance

logger = logging.getLogger(__name__)

# A checkpoint carries the logs up to its update, so a resume can neither repeat nor miss a row.
_LOGS = (records.METRICS, records.EVALUATIONS, records.TRUST_RATIOS)
_KINDS: tuple[Kind, ...] = ("weights", "first_moments", "second_moments")


@dataclass
class Position:
    update: int = 0  # the last that was made
    divergence: str | None = None


class Checkpointer:
    """All ranks make each call. Rank 0 alone decides, and touches the folders and logs."""

    def __init__(self, trial: Trial, learner: Learner, performance: Performance, threads: int) -> None:
        self._trial, self._learner, self._performance, self._threads = trial, learner, performance, threads
        self.hashes, self._world = hashes.of_weights(trial), learner.mesh.world
        self.first_update = 0
        """That of `checkpoint_to_load_path`."""
        self._on_disk: Checkpoint | None = None

    def _of_this_rank(self) -> dict[str, Piece]:
        """State in which replicas differ. It has no meaning in another layout."""
        held, tensors = self._learner.held, dict(self._learner.held.replicas.state)
        if self._learner.mesh.d > 0 and not self._trial.settings.sharding.auto_sync_gradients:
            tensors |= {f"{kind}/{name}": piece.values for kind in _KINDS for name, piece in held.local(kind).items()}
        return {
            f"rank{self._world.rank}/{key}": Piece(Place(tuple(tensor.shape), 0, tensor.numel()), tensor.view(-1))
            for key, tensor in tensors.items()
        }

    def save(self, position: Position, parent: Path, keep_last: int) -> None:
        checkpoint, leads = Checkpoint.at(parent, position.update), self._world.rank == 0
        if checkpoint != self._on_disk:
            if leads:
                if checkpoint.folder.exists():
                    logger.warning("%s was in the way, and is now %s.", checkpoint.folder, checkpoint.set_aside())
                checkpoint.begin()
            self._world.barrier()
            held = self._learner.held
            pieces = {f"{kind}/{name}": piece for kind in _KINDS for name, piece in held.own(kind).items()}
            arrays = {key: (each.place, each.array()) for key, each in (pieces | self._of_this_rank()).items()}
            written = checkpoint.write_part(self._world.rank, arrays)
            parts, performances = zip(*exchanged(self._world, (written, self._performance.state_dict())), strict=True)
            state = {
                "first_update": self.first_update,
                "divergence": position.divergence,
                "hashes": self.hashes,
                "threads": self._threads,
                "layout": self._trial.layout,
                "applied_updates": held.optimizer.applied_updates.item(),
                "loss_scale": self._learner.loss_scale.state_dict(),
                "performance": performances,
            }
            if leads:
                logs = [self._trial.folder / name for name in _LOGS]
                checkpoint.finish(self._trial.name, dict(ChainMap(*parts)), state, logs)
            self._on_disk = checkpoint
        if leads:
            rotate(self._trial, parent, keep_last)

    def start(self) -> Position:
        """From the trial's newest whole checkpoint, else from `checkpoint_to_load_path`, else from the beginning."""
        given = self._trial.settings.checkpoint_to_load_path
        own = self._prepare_folder() if self._world.rank == 0 else None
        if chosen := exchanged(self._world, own and (own.update, str(own.folder)))[0]:
            return self._resume(Checkpoint(chosen[0], Path(chosen[1])))
        return self._continue_from(Checkpoint(0, Path(given))) if given else Position()

    def _prepare_folder(self) -> Checkpoint | None:
        trial = self._trial
        trial.folder.mkdir(parents=True, exist_ok=True)
        own = self._newest_whole()
        for name in _LOGS:
            (trial.folder / name).write_bytes((own.folder / name).read_bytes() if own else b"")
        if not own:
            files.remove(trial.folder / records.BEST_WEIGHTS)
        if not own and (given := trial.settings.checkpoint_to_load_path):
            self._check_given(Checkpoint(0, Path(given)))
        return own

    def _newest_whole(self) -> Checkpoint | None:
        trial = self._trial
        parents = [parent for parent in (trial.state_folder, trial.periodic_folder) if parent]
        for parent in parents:
            for unfinished in parent.glob(files.partial_path(Path("checkpoint_*")).name):
                files.remove(unfinished)
        for emptied in (each for each in Checkpoint.all_in(*parents) if not any(each.folder.iterdir())):
            emptied.folder.rmdir()  # by a removal that was cut short
        # At equal updates the trial's own folder goes first, so that a finished trial saves nothing again.
        found = sorted(Checkpoint.all_in(*parents), key=lambda c: (-c.update, c.folder.parent != trial.state_folder))
        for checkpoint in found:
            if (objection := self._objection(checkpoint)) is None:
                return checkpoint
            logger.warning("%s is not used: %s. It is now %s.", checkpoint.folder, objection, checkpoint.set_aside())
        if found:
            logger.warning("%s has no checkpoint to resume from, and restarts.", trial.name)
        return None

    def _objection(self, checkpoint: Checkpoint) -> str | None:
        if damage := checkpoint.damage():
            return damage
        state = checkpoint.state()
        if (checkpoint.index() or {})["trial"] != self._trial.name or state["update"] != checkpoint.update:
            return "it was written for other settings, or under another name"
        changed = [what for what, digest in self.hashes.items() if state["hashes"].get(what) != digest]
        return f"the {' and the '.join(changed)} changed after it was written" if changed else None

    def _check_given(self, checkpoint: Checkpoint) -> None:
        setting = show("checkpoint_to_load_path", str(checkpoint.folder))
        if damage := checkpoint.damage():
            raise UserError(f"{setting} is not a whole checkpoint: {damage}. Name another.")
        tensors, update = checkpoint.tensors(), checkpoint.state()["update"]
        if update < (start := self._trial.settings.lr_params.start_update):
            raise UserError(
                f"{setting} is at update {update}, before {show('lr_params.start_update', start)}. Lower that."
            )
        if update > self._learner.total_updates:
            raise UserError(
                f"{setting} is at update {update}, past this trial's {self._learner.total_updates}. "
                "The count continues from the checkpoint, so raise `num_updates`."
            )
        for name, shape in self._learner.program.shapes.items():
            if tensors.shape(f"weights/{name}") != shape and 0 not in shape:
                raise UserError(f"{setting} has no '{name}' of shape {shape}. Name one of this model.")

    def _resume(self, checkpoint: Checkpoint) -> Position:
        state = checkpoint.state()
        self._restore(checkpoint.tensors(), state)
        self._performance.load_state_dict(state["performance"][self._world.rank])
        self.hashes, self.first_update, self._on_disk = state["hashes"], state["first_update"], checkpoint
        terminal.info("%s: resuming after update %d, from %s", self._trial.name, checkpoint.update, checkpoint.folder)
        if state["threads"] != self._threads and checkpoint.update < self._learner.total_updates:
            logger.warning(
                "%s ran on %d threads and now has %d. Its weights may differ by rounding from an undisturbed run's.",
                *(self._trial.name, state["threads"], self._threads),
            )
        return Position(checkpoint.update, state["divergence"])

    def _continue_from(self, checkpoint: Checkpoint) -> Position:
        state = checkpoint.state()
        self._restore(checkpoint.tensors(), state)
        terminal.info("%s: continuing after update %d of %s", self._trial.name, state["update"], checkpoint.folder)
        if state["hashes"]["data"] != self.hashes["data"]:
            logger.warning("%s was trained on other data than %s is.", checkpoint.folder, self._trial.name)
        self.first_update = state["update"]
        return Position(state["update"])

    def _restore(self, stored: StoredTensors, state: dict[str, Any]) -> None:
        held, trainable = self._learner.held, self._learner.program.trainable
        for kind in _KINDS:
            for name, piece in held.local(kind).items():
                if f"{kind}/{name}" in stored:
                    piece.load(stored[f"{kind}/{name}"])
        if state["layout"] == self._trial.layout:
            for key, piece in self._of_this_rank().items():
                if stored.shape(key) == list(piece.place.shape):
                    piece.load(stored[key])
        elif any(key.startswith("rank") for key in stored):
            logger.warning(
                "The checkpoint's state of single replicas (compression errors, or weights between averages) belongs "
                "to another layout, and is left out."
            )
        held.refresh_half_weights()
        absent = [name for name in trainable if f"first_moments/{name}" not in stored] if held.optimizer.moments else []
        if absent:
            logger.warning("The checkpoint has no moments for %s. They start at zero.", list_some(sorted(absent)))
        # Moments that all start at zero need the bias correction of a first update.
        held.optimizer.applied_updates.fill_(0 if len(absent) == len(trainable) else state["applied_updates"])
        self._learner.loss_scale.load_state_dict(state["loss_scale"])
