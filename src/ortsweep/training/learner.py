"""One rank's part in an update of the weights."""

import math
from typing import NamedTuple

import torch

from ortsweep.config.trial import Trial
from ortsweep.data.feed import pieces
from ortsweep.data.order import SampleOrder
from ortsweep.data.pb import Batch
from ortsweep.data.shards import Shards
from ortsweep.data.updates import Updates
from ortsweep.graph import program as names
from ortsweep.graph.program import Program
from ortsweep.optim.loss_scale import LossScale
from ortsweep.optim.schedule import learning_rate
from ortsweep.parallel.mesh import Mesh
from ortsweep.parallel.schedule import one_forward_one_backward
from ortsweep.training.device import choose_gpu
from ortsweep.training.executor import Values
from ortsweep.training.holdings import Holdings
from ortsweep.training.length import scheduled_updates
from ortsweep.training.passes import Passes
from ortsweep.training.performance import Performance


class Step(NamedTuple):
    loss: float
    learning_rate: float
    grad_norm: float
    loss_scale: float
    may_overflow: bool  # a dynamic scale that can still halve makes an overflow routine
    stop: bool  # some rank has been asked to


class Learner:
    def __init__(
        self,
        trial: Trial,
        program: Program,
        threads: int,
        performance: Performance,
        mesh: Mesh | None = None,
        local_rank: int = 0,
    ) -> None:
        self._settings = settings = trial.settings
        self.program, self._performance = program, performance
        self.mesh = mesh = mesh or Mesh()
        assert settings.global_batch_size and settings.batch_size, "resolved settings have both"
        per_replica = settings.global_batch_size // mesh.data.size
        own = pieces(per_replica, settings.batch_size, program.fixed_batch_size)
        self._pieces = [(positions + mesh.d * per_replica, share) for positions, share in own]
        self._order_of_passes = one_forward_one_backward(mesh.stage, mesh.pipeline.size, len(self._pieces))

        shards = Shards(trial.train_folder)
        order = SampleOrder(len(shards), settings.global_batch_size, settings.seed, settings.shuffle_data)
        places = [positions for positions, _ in self._pieces]
        self._updates = Updates(shards, program.inputs, program.loss, order, settings.seed, places)
        self.total_updates = scheduled_updates(settings, len(shards))
        self.last_batch: Batch = {}

        self.gpu = choose_gpu(settings, local_rank)
        device = torch.device("cuda", self.gpu.index) if self.gpu else torch.device("cpu")
        self.held = held = Holdings(trial, program, mesh, device)
        self.loss_scale = LossScale(settings.loss_scale, device)
        self._state_before_update = torch.zeros_like(held.state)
        self._loss_sum, self._loss_weight = torch.zeros((), device=device), torch.zeros((), device=device)
        self._loss = torch.zeros((), dtype=torch.float64, device=device)
        scalars = {names.LOSS_SUM: self._loss_sum, names.LOSS_WEIGHT: self._loss_weight}
        sizes = len(self._pieces[0][0]), len(self._pieces) > 1
        self.passes = Passes(trial.artifacts_folder, held, mesh, scalars, *sizes, threads, self.gpu)

    def compute_gradients(self, update: int) -> None:
        """Leaves the global batch's mean gradient, times the loss scale, with the optimizer."""
        timing, replicas = self._performance.timing, self.held.replicas
        with timing("data"):
            data = self._updates[update]
        keys, count = data.dropout_keys, data.counted_labels or 1
        if len(self.held.state):
            self._state_before_update.copy_(self.held.state)
        replicas.begin(self.loss_scale.value, accumulate=len(self._pieces) > 1)
        self._loss.zero_()

        in_flight: dict[int, Values] = {}
        for direction, number in self._order_of_passes:
            positions, share = self._pieces[number]
            if direction == "forward":
                with timing("data"):
                    self.last_batch = self._updates.micro_batch(data, number)
                in_flight[number] = dict(self.last_batch)
                if self.passes.has_dropout:
                    in_flight[number] |= {names.DROPOUT_KEYS: keys[positions], names.UPDATE_KEY: keys[:1]}
                with timing("compute"):
                    self.passes.forward(in_flight[number])
                continue
            with timing("compute"):
                torch.mul(self.loss_scale.value[0], share / count, out=self._loss_weight)
                self.passes.backward(in_flight.pop(number), is_last_micro_batch=number == len(self._pieces) - 1)
                self._loss.add_(self._loss_sum, alpha=share / count)
        with timing("communication"):
            replicas.before_step()

    def apply_gradients(self, update: int, stop: bool = False) -> Step:
        """All ranks get the same result."""
        schedule, held, scale = self._settings.lr_params, self.held, self.loss_scale
        rate = learning_rate(
            update - schedule.start_update,
            self.total_updates - schedule.start_update,
            initial_lr=schedule.initial_lr,
            warmup_ratio=schedule.warmup_ratio,
            warmup_mode=schedule.warmup_mode,
            min_lr=schedule.min_lr,
        )
        with self._performance.timing("optimizer"):
            held.optimizer.step(rate, scale.value)
            norm, used_scale, may_overflow = held.optimizer.grad_norm.item(), scale.value.item(), scale.can_halve
            scale.update(held.optimizer.grad_norm)
        with self._performance.timing("communication"):
            held.replicas.after_step(update, held.optimizer.grad_norm, last_update=update == self.total_updates)
            loss, norm, stop = self._agree(self._loss.item(), norm, stop)
            if len(held.state):
                self._settle_running_statistics(math.isfinite(norm))
        return Step(loss, rate, norm, used_scale, may_overflow, stop)

    def _agree(self, loss: float, norm: float, stop: bool) -> tuple[float, float, bool]:
        world = self.mesh.world
        if world.size == 1:
            return loss, norm, stop
        # Only last stages have a loss. Replicas that step on their own gradients differ in the norm.
        own = [loss if self.mesh.h == 0 else 0, norm if world.rank == 0 else 0 * norm, stop]
        world.all_reduce(totals := torch.tensor(own, dtype=torch.float64))
        loss, norm, requests = totals.tolist()
        return loss, norm, requests > 0

    def _settle_running_statistics(self, was_applied: bool) -> None:
        if not was_applied:
            self.held.state.copy_(self._state_before_update)
        elif self.mesh.data.size > 1:
            self.mesh.data.all_reduce(self.held.state)
            self.held.state.div_(self.mesh.data.size)
