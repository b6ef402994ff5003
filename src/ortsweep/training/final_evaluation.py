"""What one rank does in the evaluation rule, if a trial's model is spread over its ranks."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from onnx import ModelProto

from ortsweep.checkpoint.extent import Extent
from ortsweep.checkpoint.fragments import Fragment
from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.config.settings import Settings
from ortsweep.evaluation.evaluator import held_out_figures
from ortsweep.ir.adapters import Read
from ortsweep.ir.program import Program
from ortsweep.ir.trained_weights import read_trained_weight
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.device import choose_machine
from ortsweep.store.paths import Inputs
from ortsweep.store.programs import load_program
from ortsweep.training.flat import FlatBuffer, FlatLayout
from ortsweep.training.gathering import Gatherer
from ortsweep.training.mesh_evaluator import MeshEvaluator


def evaluate_rank(
    backend: Backend, settings: Settings, model: Path, inputs: Inputs, threads: int, local_rank: int
) -> dict[str, Any]:
    """Reads this rank's part of the weights in `model`, and returns their figures. All ranks call this."""
    torch.set_num_threads(threads)
    mesh = Mesh(
        backend, settings.data_parallel_size, settings.horizontal_parallel_size, settings.pipeline_parallel_size
    )
    program = load_program(inputs.artifacts)
    machine = choose_machine(settings, Targets(inputs.artifacts, program).torch_obstacle, threads, local_rank)
    device = torch.device("cuda", machine.gpu.index) if machine.gpu else torch.device("cpu")
    held = _StoredWeights(
        partial(read_trained_weight, inputs.artifacts, program, model), program, mesh, device, settings
    )
    of_any = int(settings.batch_size or 0), program, machine, mesh, held
    return held_out_figures(inputs.data, held.tensors, lambda folder: MeshEvaluator(inputs, folder, *of_any))


class _StoredWeights:
    """`HeldWeights` from a trained model's file, in float32, and without gradients or moments."""

    def __init__(self, read: Read, program: Program, mesh: Mesh, device: torch.device, settings: Settings) -> None:
        stage, tensor = program.stages[mesh.stage], mesh.tensor
        self.weight_names = stage.trained + stage.untrained
        self.shards_weights = settings.deepspeed_zero.stage == 3 and mesh.data.size > 1
        turns = {name: (*slicing, tensor.rank, tensor.size) for name, slicing in program.splits.items()}

        def extent(name: str, first: int = 0, length: int = 0) -> Extent:
            return Extent(program.shapes[name], first, length, *turns.get(name, ()))

        layout = FlatLayout({name: extent(name).slice_shape for name in self.weight_names}, device=device)
        buffer = FlatBuffer(layout, torch.float32, *((mesh.data.rank, mesh.data.size) if self.shards_weights else ()))
        for name, (first, values) in buffer.parts.items():
            Fragment(extent(name, first, len(values)), values).load(read(name))
        self.tensors = {} if self.shards_weights else {name: buffer.view(name) for name in self.weight_names}
        sliced = {name: (buffer, name) for name in self.weight_names if self.shards_weights}
        self.gatherer = Gatherer(mesh.data, sliced, bool(sliced) and settings.sharding.overlap is not False, device)

    def fit(self, model: ModelProto) -> None:
        """Leaves the graph as it is, since that reads float32 already."""
