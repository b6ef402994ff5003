"""One rank's part in an update of the weights."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.config.settings import Settings
from ortsweep.data.loader.feed import Feed
from ortsweep.data.loader.order import SampleOrder
from ortsweep.data.loader.randomness import Stream, hashed
from ortsweep.data.loader.updates import Update, Updates, require_room_for_batches
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.program import Program
from ortsweep.ir.trained_weights import write_trained
from ortsweep.objectives import objective_of
from ortsweep.objectives.objective import INITIAL_OUTPUT
from ortsweep.objectives.two_passes import TwoPasses
from ortsweep.optim.loss_scale import LossScale, can_halve
from ortsweep.optim.schedule import learning_rate
from ortsweep.parallel.exchange import as_the_first
from ortsweep.parallel.mesh import Mesh
from ortsweep.parallel.schedule import one_forward_one_backward
from ortsweep.runtime.device import choose_machine
from ortsweep.runtime.protocol import Values
from ortsweep.runtime.turns import give_way
from ortsweep.store.initial_outputs import InitialOutputs
from ortsweep.store.paths import Inputs
from ortsweep.store.programs import lengths_to_run, runs_unpadded
from ortsweep.training import micro_batches
from ortsweep.training.batches import Batches
from ortsweep.training.engine import Engine, Passes
from ortsweep.training.first_pass import FirstPass
from ortsweep.training.initial_pass import InitialPass
from ortsweep.training.length import checked_updates
from ortsweep.training.performance import Performance
from ortsweep.training.stage_runner import StageRunner
from ortsweep.training.transforms import choose_transform, reading_ahead

_ROOM_FOR_EVALUATION = 3  # times what training holds. Evaluation has weights of its own, in float32


class Outcome(NamedTuple):
    """What an update came to. It is the same on all ranks."""

    loss: float
    learning_rate: float
    grad_norm: float
    loss_scale: float
    may_overflow: bool  # a dynamic scale that can still halve makes an overflow routine
    has_labels: bool  # without any, there is no loss
    stop: bool  # some rank has been asked to


class Learner:
    """Makes updates: `compute_gradients`, then `apply_gradients`. All ranks of the mesh make each call."""

    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        program: Program,
        threads: int,
        mesh: Mesh | None = None,
        local_rank: int = 0,
        skips_padding: bool = True,
    ) -> None:
        self._schedule, self._seed, self.program = settings.lr_params, settings.seed, program
        self._artifacts = inputs.artifacts
        self.mesh = mesh = mesh or Mesh()
        self.performance = Performance(mesh.world.traffic)
        assert settings.global_batch_size and settings.batch_size, "resolved settings have both"
        shards, together = Shards(inputs.data.train), program.together
        at_once = program.fixed_batch_size or settings.batch_size * together
        require_room_for_batches(shards, program.inputs, at_once, settings.global_batch_size * together)
        self.total_updates = checked_updates(settings, len(shards) // together)

        self.machine = choose_machine(settings, Targets(inputs.artifacts, program).torch_obstacle, threads, local_rank)
        self.lengths = lengths = lengths_to_run(program, inputs.verdict) if skips_padding else None
        self.is_unpadded = bool(lengths) and runs_unpadded(inputs.verdict)
        objective = objective_of(program, settings.loss_args)
        in_order = micro_batches.in_order(settings, mesh, program.fixed_batch_size, together)
        regrouping = None
        if lengths:
            regrouping = micro_batches.by_length(settings, mesh, self.machine, program, lengths, self.is_unpadded)
        order = SampleOrder(len(shards), settings.global_batch_size, settings.seed, settings.shuffle_data, together)
        transform = choose_transform(settings, inputs.data, shards, program)
        self._initial_outputs = np.zeros(len(shards) * objective.compares_with_initial, np.float32)
        given: dict[str, float | np.ndarray] = {**objective.bound_inputs, INITIAL_OUTPUT: self._initial_outputs}
        self._shards, self._order, self._batch_size = shards, order, settings.batch_size
        updates = Updates(
            shards, program.inputs, objective.divisor, order, settings.seed, in_order, regrouping, transform, given
        )
        self._accumulates = len(in_order) > 1 or bool(regrouping and regrouping.sizes[1:])
        runs_some_twice = self._accumulates and isinstance(objective, TwoPasses)
        passes = Passes(at_once, self._accumulates, bool(regrouping), self.is_unpadded, runs_some_twice)
        self.engine = Engine.of(settings, inputs, program, mesh, self.machine, passes)
        self.state, device = self.engine.state, self.engine.device
        self.loss_scale = LossScale(settings.loss_scale, device)
        self._statistics_before_update = torch.zeros_like(self.state.running_statistics)
        self._loss = torch.zeros(1, dtype=torch.float64, device=device)
        self._first_pass = None
        if isinstance(objective, TwoPasses):
            self._first_pass = FirstPass(objective, program, shards, mesh, device)
        self._counted_labels = 0.0
        ahead = reading_ahead(updates, self.total_updates, self.machine) if transform else updates
        self.batches = Batches(ahead, self.runner, device)

    @property
    def runner(self) -> StageRunner:
        return self.engine.runner

    def score_with_initial_weights(self, inputs: Inputs, updates: int) -> None:
        """Gets what the objective compares with in that many updates. Call it before any other weights are loaded."""
        program, shards, world = self.program, self._shards, self.mesh.world
        if not len(self._initial_outputs):
            return
        is_needed = np.zeros(len(shards), bool)
        for update in range(1, min(updates, -(-len(shards) // len(self._order.indices(1)))) + 1):
            is_needed[self._order.indices(update)] = True
        of_any = Feed(shards, program.inputs), self.lengths, self.mesh, self._batch_size, program.together
        stored = InitialOutputs(inputs, program, inputs.data.train, len(shards), program.narrow_type)
        compute = InitialPass(self.engine.open_forward_runner, *of_any).outputs
        self._initial_outputs[:] = stored.complete(np.flatnonzero(is_needed), compute, give_way, *as_the_first(world))

    def compute_gradients(self, update: int) -> None:
        """Runs every micro-batch. The optimizer then has the global batch's mean gradient, times the loss scale."""
        timing, replicas = self.performance.timing, self.state.replicas
        with timing("data"):
            data = self.batches.of(update)
        self._counted_labels, planned = data.counted_labels, data.micro_batches
        count = self._counted_labels or math.inf  # labels whose classes weigh 0 may still have a smoothed loss
        self._seed_torch(update)
        if len(self.state.running_statistics):
            self._statistics_before_update.copy_(self.state.running_statistics)
        replicas.begin(self.loss_scale.value, accumulate=self._accumulates)
        self._loss.zero_()
        in_flight: dict[int, Values] = {}
        passes, hand_back = one_forward_one_backward(self.mesh.stage, self.mesh.pipeline.size, len(planned)), None
        if first_pass := self._first_pass:
            with timing("compute"):
                total = first_pass.run(data, self._all_forward(data, in_flight))
            del passes[0]  # on every stage, the forward pass of the micro-batch that is in flight
            self._loss.add_(total, alpha=(self.mesh.world.rank == 0) / count)
            self._seed_torch(update)  # for the same draws again

        for (direction, number), following in zip(passes, [*passes[1:], None], strict=True):
            (positions, share, _), runner = planned[number], self.runner
            if direction == "forward":
                with timing("data"):
                    in_flight[number] = self.batches.take(update, number)
                with timing("compute"):
                    if hand_back:
                        runner.receive_inputs(in_flight[number])
                        hand_back()
                    runner.forward(in_flight[number])
                continue
            with timing("compute"):
                torch.mul(self.loss_scale.value.view(()), share / count, out=self.engine.loss_weight)
                in_flight[number] |= first_pass.inputs_for_second(positions) if first_pass else {}
                is_last, forward_is_next = not following, bool(following and following.direction == "forward")
                hand_back = runner.backward(in_flight.pop(number), is_last, forward_is_next)
                if not first_pass:
                    self._loss.add_(self.engine.loss_sum, alpha=share / count)
        with timing("communication"):
            replicas.before_step()

    def _all_forward(self, data: Update, in_flight: dict[int, Values]) -> Iterator[tuple[int, Values]]:
        """The first micro-batch runs last and keeps its activations, so the second pass starts with its backward."""
        for number in range(1, len(data.micro_batches)):
            assert self.engine.first_runner
            self.engine.first_runner.forward(values := self.batches.take(data.number, number))
            yield number, values
        in_flight[0] = self.batches.take(data.number, 0)
        self.runner.forward(in_flight[0])
        yield 0, in_flight[0]

    def _seed_torch(self, update: int) -> None:
        """Tensor-parallel ranks draw alike, or the weights that each has a copy of would drift apart."""
        if not self.runner.uses_torchs_generator:
            return
        seed = hashed(Stream.KERNELS, self._seed, update, self.mesh.replica, self.mesh.stage).item()
        (torch.cuda if self.machine.gpu else torch.default_generator).manual_seed(seed)

    def apply_gradients(self, update: int, stop: bool = False) -> Outcome:
        """Steps the optimizer at that update's learning rate. `stop` asks all ranks to stop after it."""
        schedule, state, scale = self._schedule, self.state, self.loss_scale
        rate = learning_rate(
            update - schedule.start_update,
            self.total_updates - schedule.start_update,
            initial_lr=schedule.initial_lr,
            warmup_ratio=schedule.warmup_ratio,
            warmup_mode=schedule.warmup_mode,
            min_lr=schedule.min_lr,
            warmup_updates=schedule.warmup_updates,
        )
        timing, norm_on_device = self.performance.timing, state.optimizer.grad_norm
        with timing("optimizer"):
            state.optimizer.step(rate, scale.value)
            figures = torch.cat([self._loss, norm_on_device, scale.value, self._loss.new_full([1], stop)])
            scale.update(norm_on_device)
            if state.average:
                state.average.update(norm_on_device)
        with timing("communication"):
            state.replicas.after_step(update, norm_on_device, last_update=update == self.total_updates)
            self._agree(figures)
        if update < self.total_updates:
            with timing("data"):
                self.batches.read_ahead(update + 1)
        with timing("compute"):  # on a GPU this is the update's one wait, for all that has been queued
            loss, norm, used_scale, requests = figures.tolist()
        if len(state.running_statistics):
            with timing("communication"):
                self._settle_running_statistics(math.isfinite(norm))
        may_overflow, has_labels = scale.is_dynamic and can_halve(used_scale), self._counted_labels > 0
        return Outcome(loss if has_labels else math.nan, rate, norm, used_scale, may_overflow, has_labels, requests > 0)

    def make_room(self) -> None:
        """Frees the executors' memory for an evaluation, unless a GPU has so much left that its graphs may stay."""
        if (gpu := self.machine.gpu) and self.runner.replays:
            held, (free, total) = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()
            if min(free, (gpu.memory_limit or total) - held) > _ROOM_FOR_EVALUATION * held:
                return
        for runner in self.engine.runners:
            runner.executor.release_memory()

    def write_model(self, path: Path) -> None:
        """Writes the weights, or their average, as an ONNX file. All ranks bring their fragments, and rank 0 writes."""
        with self.state.averaged():
            weights = self.state.whole("weights", self.state.changed)
            if self.mesh.world.rank:
                list(weights)
            else:
                write_trained(self._artifacts, self.program, self.state.changed, weights, path)

    def _agree(self, figures: torch.Tensor) -> None:
        """On the loss, the gradient norm, the loss scale and the requests to stop."""
        world = self.mesh.world
        if world.size == 1:
            return
        # Only last stages have a loss. Replicas that step on their own gradients differ in the norm.
        if self.mesh.tensor_rank:
            figures.narrow(0, 0, 1).zero_()
        if world.rank:
            figures.narrow(0, 1, 2).mul_(0)  # which keeps a norm that is not finite so
        world.all_reduce(figures)

    def _settle_running_statistics(self, was_applied: bool) -> None:
        if not was_applied:
            self.state.running_statistics.copy_(self._statistics_before_update)
        elif self.mesh.data.size > 1:
            self.mesh.data.all_reduce(self.state.running_statistics)
            self.state.running_statistics.div_(self.mesh.data.size)
