"""One rank's forward and backward pass over a micro-batch: segments, with the communication between them."""

import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor

from ortsweep.compiler.targets.on_demand import Targets, lacking_in_torch
from ortsweep.errors import Impossible, UserError, list_some
from ortsweep.ir import program as names
from ortsweep.ir.dims import BATCH_SIZE, LENGTH, TOKENS, sizes_at
from ortsweep.ir.edit import copy_of, inputs_to_initializers, reads, remove_unused, replace_all
from ortsweep.ir.facts import RANDOM_OPERATORS, declared_facts
from ortsweep.ir.program import Program
from ortsweep.ir.sizes import bind
from ortsweep.objectives.two_passes import OUTPUT, OUTPUT_GRADIENT
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.device import Machine
from ortsweep.runtime.onnxruntime.cuda_kernels import nodes_without_cuda_kernel
from ortsweep.runtime.onnxruntime.cuda_limits import refuse_what_would_go_wrong
from ortsweep.runtime.onnxruntime.executor import OnnxRuntimeExecutor
from ortsweep.runtime.onnxruntime.native_library import native_library
from ortsweep.runtime.protocol import Executor, Values, tensor_in
from ortsweep.runtime.segments import accumulate, cut, write_tied_terms_in_place
from ortsweep.training.rank_state import RankState
from ortsweep.training.shaping import SIZES, Shaping

logger = logging.getLogger(__name__)


def _target(machine: Machine, program: Program) -> str:
    if machine.executor == "torch":
        return "torch"
    if machine.gpu:
        return "cuda"
    return "native" if not program.narrow_type and native_library() else "cpu"  # our kernels exist only in float32


def _has_cuda_graphs(machine: Machine) -> bool:
    return machine.executor == "torch" and machine.gpu is not None


def _may_replay(mesh: Mesh, shapes_vary: bool) -> bool:
    """Earlier stages have several micro-batches in flight. And each shape's graph would keep the messages it makes."""
    return mesh.tensor.size == mesh.pipeline.size == 1 if shapes_vary else mesh.stage == mesh.pipeline.size - 1


def _keep_only_forward(model: onnx.ModelProto) -> None:
    graph = model.graph
    replace_all(graph.output, (each for each in graph.output if each.name.startswith((names.TO_NEXT, OUTPUT))))
    remove_unused(model)
    read = {name for node in graph.node for name in reads(node)}
    replace_all(graph.input, (x for x in graph.input if x.name in read or x.name.startswith(names.FROM_PREVIOUS)))


class StageRunner:
    """Runs this rank's pipeline stage on an executor, and sends and receives the tensors between its segments.

    `scalars` are further buffers of the graph. `are_threads` says that the ranks are threads of one process. With
    `shapes_vary`, micro-batches may be smaller than `batch_size`, and shorter. `is_unpadded` has them run as tokens.
    `forward` leaves any OUTPUT among the values if the loss has two passes. With `only_forward`, it keeps nothing else.
    `fuses` asks the torch executor for regions, and `records` for CUDA graphs.
    `KernelOptions` explains `keeps_all`, and `multiply_in_fp8`
    `undoes_rounding`.
    """

    def __init__(
        self,
        folder: Path,
        program: Program,
        state: RankState,
        mesh: Mesh,
        scalars: Mapping[str, Tensor],
        batch_size: int,
        accumulates: bool,
        machine: Machine,
        *,
        deterministic: bool,
        fuses: bool,
        records: bool,
        are_threads: bool,
        recomputes: bool = False,
        shapes_vary: bool = False,
        only_forward: bool = False,
        keeps_all: bool = False,
        undoes_rounding: bool = False,
        is_unpadded: bool = False,
    ) -> None:
        self._mesh, self._replicas, self._device, stage = mesh, state.replicas, state.device, state.stage
        self._carry_state, self._weights_along = state.carry_state, state.along
        self.target = _target(machine, program)
        self._buffers = state.buffers() | dict(scalars)
        is_torch, self._is_last = self.target == "torch", mesh.stage == mesh.pipeline.size - 1
        if is_torch:
            from ortsweep.runtime.torch.executor import TorchExecutor, kernel_options
            from ortsweep.runtime.torch.operators.experts import reads_back

            kernels = kernel_options(state.device, deterministic, keeps_all)
        needs_rows = bool(is_torch and machine.gpu and not kernels.has_triton)
        model = Targets(folder, program).training(self.target, mesh.stage, is_unpadded, needs_rows)
        if lacking := lacking_in_torch(model):
            raise UserError(f"The torch executor cannot run {list_some(lacking, 4)}.")
        on_the_host = nodes_without_cuda_kernel(model) if self.target == "cuda" else []
        # Threads would disturb each other's recording, and a graph would keep its own copy of each gathered weight.
        may_record = records and _has_cuda_graphs(machine) and not (are_threads or state.comes_by_blocks)
        self.replays = replays = may_record and _may_replay(mesh, shapes_vary) and not reads_back(model, kernels)
        self.shaping = Shaping(
            program, model, "fixed" if is_torch and not shapes_vary else "rounded" if replays else "exact"
        )
        length = program.lengths.full if program.lengths else 0
        full = {BATCH_SIZE: batch_size, LENGTH: length, TOKENS: batch_size * length}
        if not shapes_vary and not (is_torch and fuses):
            bind(model, full)
        inputs_to_initializers(model, {names.TENSOR_RANK: np.array(mesh.tensor_rank)})
        state.resting.fit(model, machine, undoes_rounding)
        if only_forward:
            _keep_only_forward(model)
        elif accumulates:
            accumulate(model, state.accumulated)
        if self.target == "native":
            write_tied_terms_in_place(model, state.accumulated)
        if self.target == "cuda":
            bind(largest := copy_of(model), full)
            refuse_what_would_go_wrong(largest, self._buffers)
            if on_the_host:
                logger.warning("CUDA has no kernel for %s, so each step waits for the CPU.", list_some(on_the_host))

        draws = any(node.op_type in RANDOM_OPERATORS for node in model.graph.node)
        self.uses_torchs_generator = self.target == "torch" and (
            draws or bool(machine.gpu and not deterministic and not keeps_all)
        )
        if self.uses_torchs_generator and are_threads and mesh.tensor.size > 1:
            raise Impossible("Threads share torch's random numbers, which tensor-parallel ranks must not. Use gloo.")

        facts = declared_facts(model)
        ends = sorted(each.name for each in [*model.graph.input, *model.graph.output])
        self.has_dropout = names.DROPOUT_KEYS in ends or names.UPDATE_KEY in ends
        self._shapes = {
            name: facts[name].shape for name in ends if name.startswith((names.FROM_PREVIOUS, names.FROM_NEXT))
        }
        self._messages = {
            prefix: [name for name in ends if name.startswith(prefix)]
            for prefix in (names.FROM_PREVIOUS, names.TO_NEXT, names.FROM_NEXT, names.TO_PREVIOUS)
        }
        self._buckets_after = {names.gradient_of(name): count for name, count in state.cuts.items() if not only_forward}
        gradients = [names.gradient_of(name) for name in stage.trained if not only_forward]
        options = {"recomputes": recomputes and not only_forward, "deterministic": deterministic or not machine.gpu}
        options |= {"gathers": state.comes_by_blocks, "merges_copies": not is_torch}
        forward_apart = only_forward or not self._is_last or OUTPUT_GRADIENT in ends
        segments = cut(model, gradients, self._buckets_after, forward_apart, state.weight_names, **options)
        sent = self._messages[names.TO_NEXT] + self._messages[names.TO_PREVIOUS] + [OUTPUT] * (OUTPUT in ends)
        for part in (models := [each.model for each in segments]):
            state.resting.fit_segment(part, machine)
        self.executor: Executor
        if is_torch:
            summed = [each.all_reduce for each in segments if each.all_reduce]
            self.executor = executor = TorchExecutor(
                models,
                self._buffers,
                state.device,
                sent,
                summed=summed,
                options=kernels,
                replays=replays,
                shapes_vary=shapes_vary,
            )
            if fuses:
                executor.fuse(length)
        else:
            self.executor = OnnxRuntimeExecutor(models, self._buffers, machine.threads, machine.gpu, sent)
        for each in segments:
            each.model = onnx.ModelProto()  # the executor has what it needs
        self._segments = segments

    def receive_inputs(self, values: Values) -> None:
        """Takes what the previous stage has sent for a micro-batch, unless `values` has it."""
        if values.keys().isdisjoint(self._messages[names.FROM_PREVIOUS]):
            self._receive(names.FROM_PREVIOUS, -1, values)

    def forward(self, values: Values) -> None:
        """Runs a micro-batch forward. A last stage that can turn round at once leaves all its work to `backward`."""
        self.receive_inputs(values)
        self._run(values, is_backward=False, is_last_micro_batch=False)
        self._send(names.TO_NEXT, +1, values)

    def backward(
        self, values: Values, is_last_micro_batch: bool, forward_is_next: bool = False
    ) -> Callable[[], None] | None:
        """Runs a micro-batch backward, which adds its gradients to the rank's and hands them to the replicas.

        The previous stage sends the next forward pass its inputs before it takes this pass's gradients. Where the
        backend needs one order, this returns the function that sends them, to be called after `receive_inputs`.
        """
        self._receive(names.FROM_NEXT, +1, values)
        self._run(values, True, is_last_micro_batch)
        self._carry_state()
        hand_back = functools.partial(self._send, names.TO_PREVIOUS, -1, values)
        if not (must_wait := forward_is_next and self._mesh.pipeline.needs_one_order):
            hand_back()
        self._replicas.ready(len(self._replicas.buckets), last_micro_batch=is_last_micro_batch)
        return hand_back if must_wait else None

    def _run(self, values: Values, is_backward: bool, is_last_micro_batch: bool) -> None:
        due = {number: each for number, each in enumerate(self._segments) if each.is_backward == is_backward}
        for (number, segment), weights in zip(due.items(), self._weights_along(list(due.values())), strict=True):
            values.update(weights)
            self.executor.run(number, values)
            if name := segment.all_reduce:
                self._mesh.tensor.all_reduce(self._buffers[name] if name in self._buffers else tensor_in(values, name))
            if segment.finishes:
                self._replicas.ready(self._buckets_after[segment.finishes], last_micro_batch=is_last_micro_batch)

    def _receive(self, prefix: str, direction: int, values: Values) -> None:
        for name in self._messages[prefix]:
            sizes = dict(zip((BATCH_SIZE, LENGTH, TOKENS), values[SIZES].tolist(), strict=True))
            values[name] = message = torch.empty(sizes_at(self._shapes[name], sizes), device=self._device)
            self._mesh.pipeline.receive(message, self._mesh.stage + direction)

    def _send(self, prefix: str, direction: int, values: Values) -> None:
        for name in self._messages[prefix]:
            self._mesh.pipeline.send_in_turn(tensor_in(values, name), self._mesh.stage + direction)
