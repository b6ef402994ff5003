"""One rank's forward and backward pass over a micro-batch: segments, with the communication between them."""

import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor

from ortsweep.errors import Impossible, list_some
from ortsweep.ir import program as names
from ortsweep.ir.dims import sizes_at
from ortsweep.ir.edit import copy_of, inputs_to_initializers, reads, remove_unused, replace_all
from ortsweep.ir.facts import RANDOM_OPERATORS, declared_facts, fix_batch_size
from ortsweep.ir.program import Stage
from ortsweep.objectives.two_passes import OUTPUT
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.device import Machine
from ortsweep.runtime.onnxruntime.cuda_limits import refuse_what_would_go_wrong
from ortsweep.runtime.onnxruntime.executor import OnnxRuntimeExecutor
from ortsweep.runtime.onnxruntime.native_library import native_library
from ortsweep.runtime.protocol import Executor, Values, tensor_in
from ortsweep.runtime.segments import accumulate, cut, write_tied_terms_in_place
from ortsweep.training.rank_state import RankState

logger = logging.getLogger(__name__)


def _target(machine: Machine, stage: Stage) -> str:
    if machine.executor == "torch":
        return "torch"
    if machine.gpu:
        return "cuda"
    return "native" if "native" in stage.graphs and native_library() else "cpu"


def _keep_only_forward(model: onnx.ModelProto) -> None:
    graph = model.graph
    replace_all(graph.output, (each for each in graph.output if each.name.startswith((names.TO_NEXT, OUTPUT))))
    remove_unused(model)
    read = {name for node in graph.node for name in reads(node)}
    replace_all(graph.input, (x for x in graph.input if x.name in read or x.name.startswith(names.FROM_PREVIOUS)))


class StageRunner:
    """Runs this rank's pipeline stage on an executor, and sends and receives the tensors between its segments.

    `scalars` are further buffers of the graph. `are_threads` says that the ranks are threads of one process. With
    `shapes_vary`, micro-batches may be smaller than `batch_size`, and take turns with those of other runners. With
    `only_forward`, it is an objective's first pass, and `forward` leaves OUTPUT among the values.
    """

    def __init__(
        self,
        folder: Path,
        state: RankState,
        mesh: Mesh,
        scalars: Mapping[str, Tensor],
        batch_size: int,
        accumulates: bool,
        machine: Machine,
        *,
        deterministic: bool,
        compiles: bool,
        are_threads: bool,
        recomputes: bool = False,
        shapes_vary: bool = False,
        only_forward: bool = False,
    ) -> None:
        self._mesh, self._replicas, self._device, stage = mesh, state.replicas, state.device, state.stage
        self._carry_state, self._gatherer = state.carry_state, state.gatherer
        self.target = _target(machine, stage)
        self._buffers = state.buffers() | dict(scalars)
        model = onnx.load(folder / stage.graphs[self.target])
        if not shapes_vary:
            fix_batch_size(model, batch_size)
        inputs_to_initializers(model, {names.TENSOR_RANK: np.array(mesh.tensor_rank)})
        state.fit(model)
        if only_forward:
            _keep_only_forward(model)
        elif accumulates:
            accumulate(model, state.accumulated)
        if self.target == "native":
            write_tied_terms_in_place(model, state.accumulated)
        if self.target == "cuda":
            fix_batch_size(largest := copy_of(model), batch_size)
            refuse_what_would_go_wrong(largest, self._buffers)
            if missing := stage.not_on_cuda:
                logger.warning("CUDA has no kernel for %s, so each step waits for the CPU.", list_some(missing))

        draws = any(node.op_type in RANDOM_OPERATORS for node in model.graph.node)
        self.uses_torchs_generator = self.target == "torch" and (draws or bool(machine.gpu and not deterministic))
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
        self._is_last = mesh.stage == mesh.pipeline.size - 1
        gradients = [names.gradient_of(name) for name in stage.trained if not only_forward]
        options = {"recomputes": recomputes and not only_forward, "deterministic": deterministic or not machine.gpu}
        options["gathers"] = state.shards_weights
        forward_apart = only_forward or not self._is_last
        segments = cut(model, gradients, self._buckets_after, forward_apart, state.weight_names, **options)
        sent = self._messages[names.TO_NEXT] + self._messages[names.TO_PREVIOUS] + [OUTPUT] * (OUTPUT in ends)
        models = [each.model for each in segments]
        if machine.executor == "torch":
            from ortsweep.runtime.torch.executor import TorchExecutor

            make = functools.partial(
                TorchExecutor,
                models,
                self._buffers,
                state.device,
                sent,
                summed=[each.all_reduce for each in segments if each.all_reduce],
                deterministic=deterministic,
                compiles=compiles,
                # Earlier stages have several micro-batches in flight, and threads would disturb each other's recording.
                # A recording would also keep its own copy of each weight that is gathered, and each shape its memory.
                replays=self._is_last and not (are_threads or state.shards_weights or shapes_vary),
            )
            self.executor: Executor = make()
            self._make_executor = make if shapes_vary else None
        else:
            self.executor = OnnxRuntimeExecutor(models, self._buffers, machine.threads, machine.gpu, sent)
            self._make_executor = None
        self._executors = {batch_size: self.executor}
        for each in segments:
            each.model = onnx.ModelProto()  # the executor has what it needs
        self._segments = segments

    def _executor_for(self, samples: int) -> Executor:
        """The torch executor takes one batch size, and ONNX Runtime any."""
        if self._make_executor and samples not in self._executors:
            self._executors[samples] = self._make_executor()
        return self._executors.get(samples, self.executor)

    def receive_inputs(self, values: Values, samples: int) -> None:
        """Takes what the previous stage has sent for a micro-batch, unless `values` has it."""
        if values.keys().isdisjoint(self._messages[names.FROM_PREVIOUS]):
            self._receive(names.FROM_PREVIOUS, -1, values, samples)

    def forward(self, values: Values, samples: int) -> None:
        """Runs a micro-batch forward. The last stage turns round at once, so it leaves all its work to `backward`."""
        self.receive_inputs(values, samples)
        self._run(self._executor_for(samples), values, is_backward=False, is_last_micro_batch=False)
        self._send(names.TO_NEXT, +1, values)

    def backward(
        self, values: Values, samples: int, is_last_micro_batch: bool, forward_is_next: bool = False
    ) -> Callable[[], None] | None:
        """Runs a micro-batch backward, which adds its gradients to the rank's and hands them to the replicas.

        The previous stage sends the next forward pass its inputs before it takes this pass's gradients. Where the
        backend needs one order, this returns the function that sends them, to be called after `receive_inputs`.
        """
        self._receive(names.FROM_NEXT, +1, values, samples)
        self._run(self._executor_for(samples), values, True, is_last_micro_batch)
        self._carry_state()
        hand_back = functools.partial(self._send, names.TO_PREVIOUS, -1, values)
        if not (must_wait := forward_is_next and self._mesh.pipeline.needs_one_order):
            hand_back()
        self._replicas.ready(len(self._replicas.buckets), last_micro_batch=is_last_micro_batch)
        return hand_back if must_wait else None

    def _run(self, executor: Executor, values: Values, is_backward: bool, is_last_micro_batch: bool) -> None:
        due = {number: each for number, each in enumerate(self._segments) if each.is_backward == is_backward}
        for (number, segment), weights in zip(due.items(), self._gatherer.along(list(due.values())), strict=True):
            values.update(weights)
            executor.run(number, values)
            if name := segment.all_reduce:
                self._mesh.tensor.all_reduce(self._buffers[name] if name in self._buffers else tensor_in(values, name))
            if segment.finishes:
                self._replicas.ready(self._buckets_after[segment.finishes], last_micro_batch=is_last_micro_batch)

    def _receive(self, prefix: str, direction: int, values: Values, samples: int) -> None:
        for name in self._messages[prefix]:
            values[name] = message = torch.empty(sizes_at(self._shapes[name], samples), device=self._device)
            self._mesh.pipeline.receive(message, self._mesh.stage + direction)

    def _send(self, prefix: str, direction: int, values: Values) -> None:
        for name in self._messages[prefix]:
            self._mesh.pipeline.send_in_turn(tensor_in(values, name), self._mesh.stage + direction)
