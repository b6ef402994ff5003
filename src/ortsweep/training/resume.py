"""Saving a trial's whole state, and starting from the right one."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ortsweep import files
from ortsweep.config.checks import METRICS_COLUMNS
from ortsweep.config.keys import show
from ortsweep.config.trial import Trial
from ortsweep.errors import UserError, list_some
from ortsweep.job import terminal
from ortsweep.training import records
from ortsweep.training.checkpoint import INDEX, Checkpoint
from ortsweep.training.learner import Learner
from ortsweep.training.performance import Performance
from ortsweep.training.retention import rotate

logger = logging.getLogger(__name__)

# A checkpoint carries the logs up to its update, so a resume can neither repeat nor miss a row.
_LOGS = {records.METRICS: METRICS_COLUMNS, records.EVALUATIONS: records.EVALUATIONS_COLUMNS}
_WEIGHTS, _MOMENTS = "weights", ("first_moments", "second_moments")


@dataclass
class Position:
    update: int = 0  # the last that was made
    divergence: str | None = None


class Checkpointer:
    def __init__(
        self, trial: Trial, learner: Learner, performance: Performance, hashes: dict[str, str], threads: int
    ) -> None:
        self._trial, self._learner, self._performance, self._threads = trial, learner, performance, threads
        self._hashes = hashes
        self._on_disk: Checkpoint | None = None

    def _groups(self) -> dict[str, dict[str, Tensor]]:
        moments = map(self._learner.layout.views, self._learner.optimizer.moments)
        return {_WEIGHTS: self._learner.tensors, **dict(zip(_MOMENTS, moments, strict=False))}

    def save(self, position: Position, parent: Path, keep_last: int) -> None:
        checkpoint = Checkpoint.at(parent, position.update)
        if checkpoint != self._on_disk:
            if checkpoint.folder.exists():
                logger.warning("%s was in the way, and is now %s.", checkpoint.folder, checkpoint.set_aside())
            tensors = {
                f"{group}/{name}": tensor.numpy()
                for group, members in self._groups().items()
                for name, tensor in members.items()
            }
            state = {
                "divergence": position.divergence,
                "hashes": self._hashes,
                "threads": self._threads,
                "applied_updates": self._learner.optimizer.applied_updates.item(),
                "loss_scale": self._learner.loss_scale.state_dict(),
                "performance": self._performance.state_dict(),
            }
            checkpoint.write(self._trial.name, tensors, state, [self._trial.folder / name for name in _LOGS])
            self._on_disk = checkpoint
        rotate(self._trial, parent, keep_last)

    def start(self) -> Position:
        """From the trial's newest whole checkpoint, else from `checkpoint_to_load_path`, else from the beginning."""
        trial, given = self._trial, self._trial.settings.checkpoint_to_load_path
        trial.folder.mkdir(parents=True, exist_ok=True)
        if given and Path(given, INDEX).is_file():
            self._hashes = self._hashes | {"starting checkpoint": files.sha256_of(Path(given, INDEX))}
        if own := self._newest_whole():
            return self._resume(own)
        for name, columns in _LOGS.items():
            records.start_table(trial.folder / name, columns)
        return self._continue_from(Checkpoint(0, Path(given))) if given else Position()

    def _newest_whole(self) -> Checkpoint | None:
        trial = self._trial
        parents = [parent for parent in (trial.state_folder, trial.periodic_folder) if parent]
        for parent in parents:
            for unfinished in parent.glob(files.partial_path(Path("checkpoint_*")).name):
                files.remove(unfinished)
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
        changed = [what for what, digest in self._hashes.items() if state["hashes"].get(what) != digest]
        return f"the {' and the '.join(changed)} changed after it was written" if changed else None

    def _resume(self, checkpoint: Checkpoint) -> Position:
        state = checkpoint.state()
        self._restore(checkpoint.tensors(), state)
        self._performance.load_state_dict(state["performance"])
        self._hashes, self._on_disk = state["hashes"], checkpoint
        for name in _LOGS:
            shutil.copyfile(checkpoint.folder / name, self._trial.folder / name)
        terminal.info("%s: resuming after update %d, from %s", self._trial.name, checkpoint.update, checkpoint.folder)
        if state["threads"] != self._threads and checkpoint.update < self._learner.total_updates:
            logger.warning(
                "%s ran on %d threads and now has %d. Its weights may differ by rounding from an undisturbed run's.",
                *(self._trial.name, state["threads"], self._threads),
            )
        return Position(checkpoint.update, state["divergence"])

    def _continue_from(self, checkpoint: Checkpoint) -> Position:
        setting = show("checkpoint_to_load_path", str(checkpoint.folder))
        if damage := checkpoint.damage():
            raise UserError(f"{setting} is not a whole checkpoint: {damage}. Name another.")
        tensors, state = checkpoint.tensors(), checkpoint.state()
        if state["update"] > self._learner.total_updates:
            raise UserError(
                f"{setting} is at update {state['update']}, past this trial's {self._learner.total_updates}. "
                "The count continues from the checkpoint, so raise `num_updates`."
            )
        for name, tensor in self._learner.tensors.items():
            stored = tensors.get(f"{_WEIGHTS}/{name}")
            if stored is None or stored.shape != tensor.shape:
                raise UserError(f"{setting} has no '{name}' of shape {list(tensor.shape)}. Name one of this model.")
        self._restore(tensors, state)
        terminal.info("%s: continuing after update %d of %s", self._trial.name, state["update"], checkpoint.folder)
        return Position(state["update"])

    def _restore(self, tensors: dict[str, np.ndarray], state: dict[str, Any]) -> None:
        absent = set()
        for group, members in self._groups().items():
            for name, tensor in members.items():
                if (stored := tensors.get(f"{group}/{name}")) is None:
                    absent.add(name)
                else:
                    tensor.numpy()[...] = stored
        self._learner.refresh_half_weights()
        if absent:
            logger.warning("The checkpoint has no moments for %s. They start at zero.", list_some(sorted(absent)))
        # Moments that all start at zero need the bias correction of a first update.
        all_fresh = absent == self._learner.gradients.keys()
        self._learner.optimizer.applied_updates.fill_(0 if all_fresh else state["applied_updates"])
        self._learner.loss_scale.load_state_dict(state["loss_scale"])
