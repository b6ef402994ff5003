"""Runs one rank's part of the evaluation graph, on the weights that the rank has, where they lie."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from onnx import ModelProto, helper
from torch import Tensor

from ortsweep.ir.edit import inputs_to_initializers
from ortsweep.ir.program import FROM_PREVIOUS, TENSOR_RANK, TO_NEXT
from ortsweep.parallel.mesh import Mesh
from ortsweep.runtime.device import Machine
from ortsweep.runtime.onnxruntime.executor import OnnxRuntimeExecutor
from ortsweep.runtime.protocol import Executor, Values, tensor_in
from ortsweep.runtime.segments import cut
from ortsweep.training.gathering import Gatherer
from ortsweep.training.resting_weights import RestingWeights

_MOST_AXES = 15


class HeldWeights(Protocol):
    """One rank's weights. `RankState`, which holds them in training, describes these members."""

    tensors: dict[str, Tensor]
    weight_names: list[str]
    shards_weights: bool
    gatherer: Gatherer
    resting: RestingWeights


class StageInference:
    """The `Inference` protocol, for a model that is spread over the ranks of a replica. They all make each call.

    Under ZeRO stage 3 all replicas do, and gather the weights block by block. Only the first tensor-parallel rank of
    the last stage returns outputs.
    """

    def __init__(self, model: ModelProto, held: HeldWeights, mesh: Mesh, machine: Machine) -> None:
        self._mesh, self._gatherer = mesh, held.gatherer
        self._device = torch.device("cuda", machine.gpu.index) if machine.gpu else torch.device("cpu")
        inputs_to_initializers(model, {TENSOR_RANK: np.array(mesh.tensor_rank)})
        held.resting.fit(model, machine)
        self._received = {
            each.name: helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
            for each in model.graph.input
            if each.name.startswith(FROM_PREVIOUS)
        }
        self._outputs = [each.name for each in model.graph.output]
        self._segments = (
            cut(model, [], (), False, held.weight_names, gathers=held.shards_weights) if self._outputs else []
        )
        for part in (models := [each.model for each in self._segments]):
            held.resting.fit_segment(part, machine)
        if machine.executor == "torch":
            from ortsweep.runtime.torch.executor import TorchExecutor

            self._executor: Executor = TorchExecutor(models, {}, self._device, self._outputs, shapes_vary=True)
        else:
            self._executor = OnnxRuntimeExecutor(models, {}, machine.threads, machine.gpu, self._outputs)

    def resident(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Takes the held tensors that need no gathering."""
        return weights

    def run(self, inputs: Mapping[str, Any], scores: str | None) -> dict[str, np.ndarray]:
        mesh, executor = self._mesh, self._executor
        values: Values = {**inputs, **{name: self._receive(dtype) for name, dtype in self._received.items()}}
        gathered = self._gatherer.along(self._segments)
        for number, (segment, weights) in enumerate(zip(self._segments, gathered, strict=True)):
            values.update(weights)
            executor.run(number, values)
            if segment.all_reduce:
                mesh.tensor.all_reduce(tensor_in(values, segment.all_reduce))
        outputs = {name: tensor_in(values, name) for name in self._outputs}
        if any(name.startswith(TO_NEXT) for name in outputs):
            mesh.pipeline.flush()  # or a quick stage would hold the activations of the whole data set
            for tensor in outputs.values():
                self._send(tensor)
        elif mesh.tensor_rank == 0:
            return {name: (x.argmax(-1) if name == scores else x).cpu().numpy() for name, x in outputs.items()}
        return {}

    def _send(self, tensor: Tensor) -> None:
        """Unlike in training, a message may have any type and shape. So its shape goes first, and then its bytes."""
        header = torch.tensor([tensor.ndim, *tensor.shape, *[0] * (_MOST_AXES - tensor.ndim)])
        for part in (header, tensor.contiguous().view(-1).view(torch.uint8)):
            self._mesh.pipeline.send_in_turn(part, self._mesh.stage + 1)

    def _receive(self, dtype: np.dtype) -> Tensor:
        pipeline, source = self._mesh.pipeline, self._mesh.stage - 1
        pipeline.receive(header := torch.empty(1 + _MOST_AXES, dtype=torch.int64), source)
        axes, *sizes = header.tolist()
        tensor = torch.empty(sizes[:axes], dtype=torch.from_numpy(np.empty(0, dtype)).dtype, device=self._device)
        pipeline.receive(tensor.view(-1).view(torch.uint8), source)
        return tensor
