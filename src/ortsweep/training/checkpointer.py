"""What goes into a trial's checkpoints, and how a rank gets its state back from one."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.checkpoint.extent import Extent
from ortsweep.checkpoint.format import Checkpoint, StoredTensors
from ortsweep.checkpoint.fragments import Fragment
from ortsweep.checkpoint.initial_weights import InitialWeights
from ortsweep.checkpoint.resuming import check_starting_checkpoint, rewind_to_newest
from ortsweep.checkpoint.retention import rotate
from ortsweep.checkpoint.saving import save_checkpoint
from ortsweep.config.identity import Identity
from ortsweep.config.settings import Settings
from ortsweep.errors import list_some
from ortsweep.ir.stored_tensors import PACKED
from ortsweep.logs import progress
from ortsweep.parallel.exchange import all_gather_json
from ortsweep.store.hashes import Hashes
from ortsweep.store.paths import TrialPaths
from ortsweep.training.learner import Learner

logger = logging.getLogger(__name__)


@dataclass
class Position:
    """How far a trial has come."""

    update: int = 0  # the last that was made
    divergence: str | None = None  # what showed that it diverged


class Checkpointer:
    """Saves and restores a learner. All ranks make each call; rank 0 alone decides, and touches folders and logs."""

    def __init__(self, settings: Settings, paths: TrialPaths, hashes: Hashes, learner: Learner) -> None:
        self._paths, self._learner, self._world = paths, learner, learner.mesh.world
        self._kinds = ["weights", *learner.state.saved_kinds]
        self._layout = Identity(settings).layout
        self._replicas_differ = not settings.sharding.auto_sync_gradients
        self._keep_best, self._metric = settings.retention.keep_best, settings.watched_metric
        self._start_update = settings.lr_params.start_update
        self._on_disk: Checkpoint | None = None
        self.hashes = hashes
        self.first_update = 0
        """The update of the checkpoint that `checkpoint_to_load_path` names, or 0 without one."""

    def save(self, position: Position, parent: Path, keep_last: int) -> None:
        """Writes a checkpoint into `parent`, unless it is there, and then removes the older ones that may go."""
        learner, checkpoint = self._learner, Checkpoint.at(parent, position.update)
        with learner.performance.timing("checkpoints"):
            if checkpoint != self._on_disk:
                own = {f"{kind}/{name}": each for kind in self._kinds for name, each in learner.state.own(kind).items()}
                state = {
                    "first_update": self.first_update,
                    "divergence": position.divergence,
                    "hashes": self.hashes,
                    "threads": learner.machine.threads,
                    "layout": self._layout,
                    "applied_updates": learner.state.optimizer.applied_updates.item(),
                    **({"averaged_updates": average.count.item()} if (average := learner.state.average) else {}),
                    "loss_scale": learner.loss_scale.state_dict(),
                    **({"adapter_scale": adapters.scale} if (adapters := learner.program.adapters) else {}),
                    "frozen": learner.state.initial.reference(self._initial_frozen, checkpoint),
                    "performance": all_gather_json(self._world, learner.performance.state_dict()),
                }
                save_checkpoint(self._world, checkpoint, self._paths, own | self._of_this_rank(), state)
                self._on_disk = checkpoint
            if self._world.rank == 0:
                rotate(self._paths, parent, keep_last, self._keep_best, self._metric)

    def load(self, starting_checkpoint: Path | None) -> Position:
        """Restores the trial's newest usable checkpoint, or else the starting one. Without either it is at update 0."""
        learner, given = self._learner, Checkpoint(0, starting_checkpoint) if starting_checkpoint else None
        newest = None
        if self._world.rank == 0 and not (newest := rewind_to_newest(self._paths, self.hashes)) and given:
            check_starting_checkpoint(given, learner.program, self._start_update, learner.total_updates)
        if chosen := all_gather_json(self._world, newest and (newest.update, str(newest.folder)))[0]:
            return self._resume(Checkpoint(chosen[0], Path(chosen[1])))
        return self._continue_from(given) if given else Position()

    @property
    def _initial_frozen(self) -> set[str]:
        return self._learner.program.frozen.keys() - self._learner.state.inherited

    def _of_this_rank(self) -> dict[str, Fragment]:
        """State in which replicas differ. It has no meaning in another layout."""
        state, tensors = self._learner.state, dict(self._learner.state.replicas.state)
        if self._learner.mesh.replica > 0 and self._replicas_differ:
            local = ((kind, name, each) for kind in self._kinds for name, each in state.local(kind).items())
            frozen = self._learner.program.frozen
            tensors |= {f"{kind}/{name}": each.values for kind, name, each in local if name not in frozen}
        return {
            f"rank{self._world.rank}/{key}": Fragment(Extent(tuple(tensor.shape), 0, tensor.numel()), tensor.view(-1))
            for key, tensor in tensors.items()
        }

    def _resume(self, checkpoint: Checkpoint) -> Position:
        state, name, threads = checkpoint.state(), self._paths.name, self._learner.machine.threads
        self._restore(checkpoint.tensors(), state, {})  # its model is this one, so it refers to our own initial weights
        self._learner.performance.load_state_dict(state["performance"][self._world.rank])
        self.hashes, self.first_update, self._on_disk = state["hashes"], state["first_update"], checkpoint
        progress.info("%s: resuming after update %d, from %s", name, checkpoint.update, checkpoint.folder)
        if state["threads"] != threads and checkpoint.update < self._learner.total_updates:
            logger.warning(
                "%s ran on %d threads and now has %d. Its weights may differ by rounding from an undisturbed run's.",
                *(name, state["threads"], threads),
            )
        return Position(checkpoint.update, state["divergence"])

    def _continue_from(self, checkpoint: Checkpoint) -> Position:
        state, name = checkpoint.state(), self._paths.name
        self._restore(checkpoint.tensors(), state, self._learner.state.initial.find_others(checkpoint))
        progress.info("%s: continuing after update %d of %s", name, state["update"], checkpoint.folder)
        if state["hashes"]["data"] != self.hashes["data"]:
            logger.warning("%s was trained on other data than %s is.", checkpoint.folder, name)
        self.first_update = state["update"]
        return Position(state["update"])

    def _restore_weights(self, stored: StoredTensors, elsewhere: Mapping[str, InitialWeights]) -> None:
        """`elsewhere` has those that the checkpoint refers to, and that are not this trial's initial ones."""
        own, frozen = self._learner.state, self._learner.program.frozen

        def read(name: str) -> np.ndarray:
            return elsewhere[name].read(name) if name in elsewhere else stored[f"weights/{name}"]

        differing = []
        for name, fragment in own.local_weights().items():
            if name not in elsewhere and f"weights/{name}" not in stored:
                continue
            if name not in frozen:
                fragment.load(read(name))
            elif not fragment.extent.is_same_in(read(name), own.initial.read(name)):
                differing.append(name)
        for name in (name for name, form in own.resting.forms.items() if form in PACKED):
            is_given = name in elsewhere or f"weights/{name}" in stored
            differing += [name] * (is_given and not np.array_equal(read(name), own.initial.read(name)))
        if inherited := {name for names in all_gather_json(self._world, differing) for name in names}:
            own.inherit(inherited, read, self._paths.folder)

    def _restore(self, stored: StoredTensors, state: dict[str, Any], elsewhere: Mapping[str, InitialWeights]) -> None:
        own, trainable = self._learner.state, self._learner.program.trainable
        self._restore_weights(stored, elsewhere)
        if own.average:  # a starting checkpoint may have none
            own.average.restart()
            own.average.count.fill_(state.get("averaged_updates", 0))
        for kind in own.saved_kinds:
            for name, fragment in own.local(kind).items():
                if f"{kind}/{name}" in stored:
                    fragment.load(stored[f"{kind}/{name}"])
        if state["layout"] == self._layout:
            for key, fragment in self._of_this_rank().items():
                if stored.shape(key) == list(fragment.extent.shape):
                    fragment.load(stored[key])
        elif any(key.startswith("rank") for key in stored):
            logger.warning(
                "The checkpoint's state of single replicas (compression errors, or weights between averages) belongs "
                "to another layout, and is left out."
            )
        own.refresh_half_weights()
        absent = [name for name in trainable if any(f"{kind}/{name}" not in stored for kind in own.moments)]
        if absent:
            logger.warning("The checkpoint has no moments for %s. They start at zero.", list_some(sorted(absent)))
        # Moments that all start at zero need the bias correction of a first update.
        own.optimizer.applied_updates.fill_(0 if len(absent) == len(trainable) else state["applied_updates"])
        self._learner.loss_scale.load_state_dict(state["loss_scale"])
