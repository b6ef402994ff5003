"""Times one rank of a layout by itself, on its own compiled graph and with the real optimizer."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.config.settings import LearningRate
from ortsweep.forecasting.links import Network
from ortsweep.forecasting.phantom import Bill, Phantom
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.device import choose_machine
from ortsweep.store.programs import load_program
from ortsweep.sweep.trial import Trial
from ortsweep.training.learner import Learner
from ortsweep.training.performance import Performance

MICRO_BATCH, UPDATE = 0, 1  # the rows of a cost: what each micro-batch takes, and what is done once in an update
COMPUTE, COLLECTIVES, SENDS, LONE_SENDS = range(4)  # its columns, of which the last three are a `Bill`'s

_MICRO_BATCHES = 2
_LEAST_UPDATES, _MOST_UPDATES, _ENOUGH_SECONDS = 2, 15, 0.25


class _Stopwatch(Performance):
    def __init__(self, bill: Bill) -> None:
        super().__init__()
        self._bill, self.cost = bill, np.zeros((2, 4))

    def _clocks(self) -> np.ndarray:
        return np.array([time.perf_counter(), self._bill.collectives, self._bill.sends, self._bill.lone_sends])

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = self._clocks()
        yield
        if self._bill.device.type == "cuda":
            torch.cuda.synchronize()
        spent = self._clocks() - start
        if activity in ("data", "compute"):
            self.cost[MICRO_BATCH] += spent / _MICRO_BATCHES
        else:
            self.cost[UPDATE] += spent


def time_stage(
    trial: Trial, stage: int, batch_size: int, threads: int, network: Network, ranks_per_node: int
) -> np.ndarray:
    """Returns the seconds that the stage's first rank takes, as a cost. Texts run at their full length."""
    given, program = trial.settings, load_program(trial.inputs.artifacts)
    settings = given.model_copy(
        update={
            "batch_size": batch_size,
            "global_batch_size": _MICRO_BATCHES * batch_size * given.data_parallel_size,
            "num_updates": 1 + _MOST_UPDATES,
            "lr_params": LearningRate(initial_lr=0.0),
            "sharding": given.sharding.model_copy(update={"overlap": False}),
            "torch_compile": False,  # only the order of the layouts counts, and compiling takes long
            "fused_regions": False,
            "executor": "torch" if given.is_bound_to_torch else given.executor,
        }
    )
    gpu = choose_machine(settings, Targets(trial.inputs.artifacts, program).torch_obstacle, threads).gpu
    device = torch.device("cuda", gpu.index) if gpu else torch.device("cpu")
    sizes = settings.data_parallel_size, settings.horizontal_parallel_size, settings.pipeline_parallel_size
    bill = Bill(network, ranks_per_node, device, settings.deepspeed_zero.stage == 3, sizes[0] * sizes[1])
    torch.set_num_threads(threads)
    mesh = Mesh(Phantom(bill, range(settings.ranks), stage * bill.ranks_of_a_stage), *sizes)
    learner, costs = Learner(settings, trial.inputs, program, threads, mesh, skips_padding=False), list[np.ndarray]()
    for update in range(1, 2 + _MOST_UPDATES):
        learner.performance = stopwatch = _Stopwatch(bill)
        learner.compute_gradients(update)
        learner.apply_gradients(update)
        costs.append(stopwatch.cost)
        if len(costs) > _LEAST_UPDATES and sum(each[:, COMPUTE].sum() for each in costs[1:]) > _ENOUGH_SECONDS:
            break
    return np.quantile(costs[1:], 0.25, axis=0)  # the first warms up, and noise only adds
