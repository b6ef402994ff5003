"""What one rank does in the evaluation rule, if a trial's model is spread over its ranks or mostly frozen."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from onnx import TensorProto

from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.config.settings import Settings
from ortsweep.evaluation.evaluator import held_out_figures
from ortsweep.ir.model_file import weight_names
from ortsweep.ir.program import INFERENCE_MODEL, Program
from ortsweep.ir.trained_weights import trained_tensor
from ortsweep.objectives import objective_of
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.device import choose_machine
from ortsweep.store.paths import Inputs
from ortsweep.store.programs import load_program
from ortsweep.training.gathering import Gatherer
from ortsweep.training.mesh_evaluator import MeshEvaluator
from ortsweep.training.resting_weights import RestingWeights


def evaluate_rank(
    backend: Backend | None, settings: Settings, model: Path, inputs: Inputs, threads: int, local_rank: int
) -> dict[str, Any]:
    """Reads this rank's part of the weights in `model`, and returns their figures. All ranks call this.

    Without a backend, this process evaluates alone.
    """
    torch.set_num_threads(threads)
    sizes = settings.data_parallel_size, settings.horizontal_parallel_size, settings.pipeline_parallel_size
    mesh, program = (
        Mesh(backend, *sizes) if backend else Mesh(),
        load_program(inputs.artifacts).widening(weight_names(model)),
    )
    machine = choose_machine(settings, Targets(inputs.artifacts, program).torch_obstacle, threads, local_rank)
    device = torch.device("cuda", machine.gpu.index) if machine.gpu else torch.device("cpu")

    def holding(file: Path) -> tuple[dict[str, torch.Tensor], Callable[[Path], MeshEvaluator]]:
        held = _StoredWeights(partial(trained_tensor, inputs.artifacts, program, file), program, mesh, device, settings)
        of_any = int(settings.batch_size or 0), program, machine, mesh, held
        return held.tensors, lambda folder: MeshEvaluator(inputs, folder, *of_any)

    if objective_of(program).compares_with_initial:
        _store_initial_outputs(inputs, *holding(inputs.artifacts / INFERENCE_MODEL))
    return held_out_figures(inputs.data, *holding(model))


def _store_initial_outputs(
    inputs: Inputs, initial: dict[str, torch.Tensor], evaluator_of: Callable[[Path], MeshEvaluator]
) -> None:
    """The initial weights are freed again before the trained ones are read."""
    for folder in filter(None, (inputs.data.validation, inputs.data.test)):
        evaluator_of(folder).score_with_initial_weights(lambda: initial)


class _StoredWeights:
    """`HeldWeights` from a trained model's file, without gradients or moments. The products compute in float32."""

    def __init__(
        self, find: Callable[[str], TensorProto], program: Program, mesh: Mesh, device: torch.device, settings: Settings
    ) -> None:
        stage = program.stages[mesh.stage]
        self.weight_names = stage.trained + [name for name in stage.untrained if name not in program.teacher]
        self.shards_weights = settings.deepspeed_zero.stage == 3 and mesh.data.size > 1
        of_either = partial(
            RestingWeights, find=find, program=program, mesh=mesh, device=device, is_sliced=self.shards_weights
        )
        self.resting = of_either([x for x in self.weight_names if x in program.frozen], is_shared=mesh.world.size == 1)
        trained = of_either([x for x in self.weight_names if x not in program.frozen])
        self.tensors, sliced = trained.tensors | self.resting.tensors, trained.sliced | self.resting.sliced
        self.gatherer = Gatherer(mesh.data, sliced, bool(sliced) and settings.sharding.overlap is not False, device)
