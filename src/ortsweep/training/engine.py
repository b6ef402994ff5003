"""A rank's buffers, with the graphs that are bound to them. A worker hands it on from trial to trial."""

from typing import Any, NamedTuple

import torch

from ortsweep.checkpoint.initial_weights import InitialWeights
from ortsweep.config.settings import Settings
from ortsweep.ir import program as names
from ortsweep.ir.program import Program
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime import warm
from ortsweep.runtime.device import Machine
from ortsweep.store.paths import Inputs
from ortsweep.training.rank_state import RankState, replica_options
from ortsweep.training.resting_weights import identity_of
from ortsweep.training.stage_runner import StageRunner


class Passes(NamedTuple):
    """What an update runs."""

    batch_size: int
    accumulates: bool
    shapes_vary: bool
    is_unpadded: bool
    runs_some_twice: bool  # of the micro-batches, forward


class Engine:
    """Holds one trial's `state`, and runs its passes: `runner`, and before that `first_runner` if there is one."""

    def __init__(
        self, settings: Settings, inputs: Inputs, program: Program, mesh: Mesh, machine: Machine, passes: Passes
    ) -> None:
        self.device = _device_of(machine)
        sharing = replica_options(settings.sharding, settings.deepspeed_zero.stage, self.device)
        optimizer = settings.training_optimizer_name, settings.optimizer
        self.state = RankState(
            program, inputs.artifacts, mesh, self.device, *optimizer, sharing, shares=_may_share(inputs, mesh)
        )
        self.loss_sum, self.loss_weight = torch.zeros((), device=self.device), torch.zeros((), device=self.device)
        scalars = {names.LOSS_SUM: self.loss_sum, names.LOSS_WEIGHT: self.loss_weight}
        given = inputs.artifacts, program, self.state, mesh, scalars, passes.batch_size, passes.accumulates, machine
        options = _runner_options(settings, self.device, passes)
        self.runner = StageRunner(*given, **options)
        once: dict[str, Any] = options | {"records": False}
        self.open_forward_runner = lambda: StageRunner(*given, **once, only_forward=True)
        self.first_runner = StageRunner(*given, **options, only_forward=True) if passes.runs_some_twice else None

    @classmethod
    def of(
        cls, settings: Settings, inputs: Inputs, program: Program, mesh: Mesh, machine: Machine, passes: Passes
    ) -> "Engine":
        """Returns one at the trial's initial weights. In a worker it may be an earlier trial's, which is warm."""

        def make() -> Engine:
            return cls(settings, inputs, program, mesh, machine, passes)

        def key() -> object:
            frozen = identity_of(program.resting, InitialWeights(inputs.artifacts, program, mesh.world).tensor)
            options = _runner_options(settings, _device_of(machine), passes), settings.sharding, settings.deepspeed_zero
            return program.without_data, frozen, machine.for_sessions, passes, options

        if not _may_share(inputs, mesh):
            return make()
        engine, was_used = warm.borrowed("training", key, make)
        if was_used:
            engine.state.restart(program, inputs.artifacts, settings.training_optimizer_name, settings.optimizer)
        return engine

    @property
    def runners(self) -> list[StageRunner]:
        return [*filter(None, (self.first_runner, self.runner))]


def _may_share(inputs: Inputs, mesh: Mesh) -> bool:
    """A starting checkpoint may give frozen weights other values."""
    return mesh.world.size == 1 and not inputs.starting_checkpoint


def _device_of(machine: Machine) -> torch.device:
    return torch.device("cuda", machine.gpu.index) if machine.gpu else torch.device("cpu")


def _runner_options(settings: Settings, device: torch.device, passes: Passes) -> dict[str, Any]:
    return {
        "deterministic": settings.deterministic,
        "fuses": settings.fuses_on(device.type),
        "records": settings.cuda_graphs,
        "are_threads": settings.backend == "in_memory",
        "recomputes": settings.recompute_activations,
        "shapes_vary": passes.shapes_vary,
        "is_unpadded": passes.is_unpadded,
    }
