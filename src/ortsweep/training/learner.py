"""One rank's part in an update of the weights."""

import math
from typing import NamedTuple

import torch

from ortsweep.data.loader.feed import pieces
from ortsweep.data.loader.order import SampleOrder
from ortsweep.data.loader.randomness import Stream, hashed
from ortsweep.data.loader.updates import Updates
from ortsweep.data.shards.reader import Shards
from ortsweep.ir import program as names
from ortsweep.ir.program import Program
from ortsweep.optim.loss_scale import LossScale, can_halve
from ortsweep.optim.schedule import learning_rate
from ortsweep.parallel.mesh import Mesh
from ortsweep.parallel.schedule import one_forward_one_backward
from ortsweep.runtime.device import choose_machine
from ortsweep.runtime.protocol import Values
from ortsweep.sweep.trial import Trial
from ortsweep.training.batches import Batches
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
        updates = Updates(shards, program.inputs, program.loss, order, settings.seed, places)
        self.total_updates = scheduled_updates(settings, len(shards))

        self.machine = choose_machine(settings, program.stages, threads, local_rank)
        device = torch.device("cuda", gpu.index) if (gpu := self.machine.gpu) else torch.device("cpu")
        self.held = held = Holdings(trial, program, mesh, device)
        self.loss_scale = LossScale(settings.loss_scale, device)
        self._state_before_update = torch.zeros_like(held.state)
        self._loss_sum, self._loss_weight = torch.zeros((), device=device), torch.zeros((), device=device)
        self._loss = torch.zeros(1, dtype=torch.float64, device=device)
        scalars = {names.LOSS_SUM: self._loss_sum, names.LOSS_WEIGHT: self._loss_weight}
        sizes = len(self._pieces[0][0]), len(self._pieces) > 1
        self.passes = Passes(trial.artifacts_folder, held, mesh, scalars, *sizes, self.machine, settings)
        self.batches = Batches(updates, places, self.passes.has_dropout, device)

    def compute_gradients(self, update: int) -> None:
        """Leaves the global batch's mean gradient, times the loss scale, with the optimizer."""
        timing, replicas = self._performance.timing, self.held.replicas
        with timing("data"):
            count = self.batches.counted_labels(update) or 1
        if self.passes.uses_torchs_generator:
            self._seed_torch(update)
        if len(self.held.state):
            self._state_before_update.copy_(self.held.state)
        replicas.begin(self.loss_scale.value, accumulate=len(self._pieces) > 1)
        self._loss.zero_()

        in_flight: dict[int, Values] = {}
        for direction, number in self._order_of_passes:
            share = self._pieces[number][1]
            if direction == "forward":
                with timing("data"):
                    in_flight[number] = self.batches.take(update, number)
                with timing("compute"):
                    self.passes.forward(in_flight[number])
                continue
            with timing("compute"):
                torch.mul(self.loss_scale.value.view(()), share / count, out=self._loss_weight)
                self.passes.backward(in_flight.pop(number), is_last_micro_batch=number == len(self._pieces) - 1)
                self._loss.add_(self._loss_sum, alpha=share / count)
        with timing("communication"):
            replicas.before_step()

    def _seed_torch(self, update: int) -> None:
        """Tensor-parallel ranks draw alike, or the weights that each has a copy of would drift apart."""
        seed = hashed(Stream.KERNELS, self._settings.seed, update, self.mesh.d, self.mesh.stage).item()
        (torch.cuda if self.machine.gpu else torch.default_generator).manual_seed(seed)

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
        timing, norm_on_device = self._performance.timing, held.optimizer.grad_norm
        with timing("optimizer"):
            held.optimizer.step(rate, scale.value)
            figures = torch.cat([self._loss, norm_on_device, scale.value, self._loss.new_full([1], stop)])
            scale.update(norm_on_device)
        with timing("communication"):
            held.replicas.after_step(update, norm_on_device, last_update=update == self.total_updates)
            self._agree(figures)
        if update < self.total_updates:
            with timing("data"):
                self.batches.read_ahead(update + 1)
        with timing("compute"):  # on a GPU this is the update's one wait, for all that has been queued
            loss, norm, used_scale, requests = figures.tolist()
        if len(held.state):
            with timing("communication"):
                self._settle_running_statistics(math.isfinite(norm))
        return Step(loss, rate, norm, used_scale, scale.is_dynamic and can_halve(used_scale), requests > 0)

    def _agree(self, figures: torch.Tensor) -> None:
        """On the loss, the gradient norm, the loss scale and the requests to stop."""
        world = self.mesh.world
        if world.size == 1:
            return
        # Only last stages have a loss. Replicas that step on their own gradients differ in the norm.
        if self.mesh.h:
            figures.narrow(0, 0, 1).zero_()
        if world.rank:
            figures.narrow(0, 1, 2).mul_(0)  # which keeps a norm that is not finite so
        world.all_reduce(figures)

    def _settle_running_statistics(self, was_applied: bool) -> None:
        if not was_applied:
            self.held.state.copy_(self._state_before_update)
        elif self.mesh.data.size > 1:
            self.mesh.data.all_reduce(self.held.state)
            self.held.state.div_(self.mesh.data.size)
