"""The side that is judged: the graphs that will train, on their executor, and the `model.onnx` that users get."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch

from ortsweep.compiler.frontend.dropout import NEUTRAL_KEY, with_neutral_draws
from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.config.settings import Settings
from ortsweep.data.loader.augmentation.mixup import unmixed
from ortsweep.data.shards.pb import Batch
from ortsweep.guard.case import LOSS, OUTPUT, Case, Results, Stored
from ortsweep.guard.limits import is_large
from ortsweep.ir import program as names
from ortsweep.ir.edit import initializers_to_inputs
from ortsweep.ir.facts import RANDOM_OPERATORS
from ortsweep.ir.hollow import fill
from ortsweep.ir.model_file import read_delivered, write_with_weights
from ortsweep.parallel.backends.base import Backend
from ortsweep.parallel.launcher.local import launch
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.device import Machine, choose_machine
from ortsweep.runtime.onnxruntime import by_blocks, sessions
from ortsweep.runtime.onnxruntime.importing import onnxruntime
from ortsweep.runtime.protocol import Values
from ortsweep.runtime.torch.heap import return_freed_memory
from ortsweep.training.rank_state import RankState, replica_options
from ortsweep.training.stage_runner import StageRunner

_FLOAT16_SCALES = (1024.0, 1.0, 32768.0)  # one for each attempt, since one may overflow and another underflow


class Compiled:
    """Runs one replica of the compiled program. The ranks of a partitioned model are threads, on one device."""

    def __init__(self, settings: Settings, threads: int) -> None:
        self._settings, self._threads = settings, threads
        self.description = ""
        """What ran last, for a message."""

    def training_pass(self, case: Case) -> Results:
        return_freed_memory()  # what the judge has left in the heap
        settings = self._settings
        ranks = settings.horizontal_parallel_size * settings.pipeline_parallel_size
        with tempfile.TemporaryDirectory() as folder:

            def be_rank(backend: Backend | None) -> Stored:
                mesh = Mesh(backend, 1, settings.horizontal_parallel_size, settings.pipeline_parallel_size)
                torch_obstacle = Targets(case.artifacts, case.program).torch_obstacle
                machine = choose_machine(settings, torch_obstacle, max(1, self._threads // ranks))
                return Stored(self._on_rank(case, mesh, machine), Path(folder))  # only the first rank yields any

            stored = launch(be_rank, ranks=ranks, backend="in_memory")[0] if ranks > 1 else be_rank(None)
            yield from stored.items()

    def _on_rank(self, case: Case, mesh: Mesh, machine: Machine) -> Results:
        program = case.program
        device = torch.device("cuda", machine.gpu.index) if machine.gpu else torch.device("cpu")
        sharing = replica_options(self._settings.sharding, 0, device)
        streams = sum(map(math.prod, program.resting.values())) > by_blocks.MOST_AT_ONCE
        state = RankState(program, case.artifacts, mesh, device, "SGD", Settings().optimizer, sharing, streams)
        for name, fragment in (state.local_weights() if case.rounding else state.changing_weights()).items():
            fragment.load(case.weight(name))
        state.refresh_half_weights()

        scale = _FLOAT16_SCALES[case.seed % 3] if program.narrow_type == "float16" else 1.0
        loss, weight = torch.zeros((), device=device), torch.tensor(scale / case.counted_labels, device=device)
        scalars, size = {names.LOSS_SUM: loss, names.LOSS_WEIGHT: weight}, len(next(iter(case.batch.values())))
        options = {"deterministic": self._settings.deterministic, "fuses": self._settings.fuses_on(device.type)}
        options |= {"are_threads": mesh.world.size > 1, "keeps_all": True, "undoes_rounding": True}
        options["records"] = self._settings.cuda_graphs
        options["recomputes"] = self._settings.recompute_activations and not case.length  # or it may not fit
        options |= {"shapes_vary": bool(case.length), "is_unpadded": case.is_unpadded}
        runner = StageRunner(case.artifacts, program, state, mesh, scalars, size, False, machine, **options)
        kernels = " with ortsweep's native kernels" * (runner.target == "native")
        self.description = f"`executor: {machine.executor}`{kernels}, on {'a GPU' if machine.gpu else 'the CPU'}"

        state.replicas.begin(torch.tensor([scale], device=device), accumulate=False)
        for _ in range(2 if runner.replays and not program.state else 1):  # the second is a CUDA graph's
            values: Values = {**neutral_keys(size), **runner.shaping.inputs_for(unmixed(case.batch), case.length)}
            runner.forward(values)
            runner.backward(values, is_last_micro_batch=True)
        state.replicas.before_step()
        mesh.pipeline.all_reduce(loss.view(1))  # only the last stage has one

        for name, gradient in state.whole("gradients", program.trainable):
            yield name, gradient / np.float32(scale)
        yield from state.whole("weights", program.state)
        if mesh.world.rank == 0:
            yield LOSS, np.array(loss.item() / case.counted_labels)

    def evaluation_pass(self, case: Case) -> Results:
        yield OUTPUT, delivered_output(case, _default_session)


def _default_session(model: Path | onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    source = model if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def neutral_keys(batch_size: int) -> Batch:
    """Returns the inputs with which a training graph's dropout keeps everything."""
    return {names.DROPOUT_KEYS: np.full(batch_size, NEUTRAL_KEY), names.UPDATE_KEY: np.full(1, NEUTRAL_KEY)}


def delivered_output(
    case: Case, open_session: Callable[[Path | onnx.ModelProto], onnxruntime.InferenceSession]
) -> np.ndarray:
    """Writes `model.onnx` as a trial would, with the case's weights, and returns its first output.

    A session copies the weights in its file several times over. So those of a large model are fed to it as inputs.
    """
    program = case.program
    if is_large(program.sizes["weights"]):
        graph = delivered_graph(case)
        found = by_blocks.run_by_blocks(graph, case.batch, program.shapes, case.delivered_weight, open_session)
        return next(iter(found.values()))
    with tempfile.TemporaryDirectory() as folder:
        _write_delivered(case, path := Path(folder, "model.onnx"))
        return next(iter(sessions.run(open_session(path), case.batch).values()))


def delivered_graph(case: Case) -> onnx.ModelProto:
    """Returns the graph of that file, with its weights as inputs. Draws that it makes in evaluation are neutral."""
    model = read_delivered(case.artifacts / names.INFERENCE_MODEL, case.program)
    initializers_to_inputs(model, case.program.shapes)
    for constant in model.graph.initializer:
        fill(constant)
    return with_neutral_draws(model)


def _write_delivered(case: Case, path: Path) -> None:
    write_with_weights(case.artifacts / names.INFERENCE_MODEL, case.program, case.delivered_weights(), path)
    if any(node.op_type in RANDOM_OPERATORS for node in onnx.load(case.artifacts / names.EVAL_MODEL).graph.node):
        onnx.save(with_neutral_draws(onnx.load(path)), path)
