"""Runs a graph without gradients on torch's operators."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from ortsweep.runtime.onnxruntime.sessions import Gpu
from ortsweep.runtime.protocol import tensor_in
from ortsweep.runtime.torch.executor import TorchExecutor, as_tensor


class TorchInference:
    """The `Inference` protocol, on the torch executor."""

    def __init__(self, model: onnx.ModelProto | Path, threads: int, gpu: Gpu | None) -> None:
        torch.set_num_threads(threads)
        self._model = onnx.load(model) if isinstance(model, Path) else model
        self._device = torch.device("cuda", gpu.index) if gpu else torch.device("cpu")
        self._executor = TorchExecutor([self._model], {}, self._device, shapes_vary=True)

    def resident(self, weights: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        return {name: as_tensor(values).to(self._device) for name, values in weights.items()}

    def run(self, inputs: Mapping[str, Any], scores: str | None) -> dict[str, np.ndarray]:
        self._executor.run(0, values := dict(inputs))
        outputs = {each.name: tensor_in(values, each.name) for each in self._model.graph.output}
        return {name: (x.argmax(-1) if name == scores else x).cpu().numpy() for name, x in outputs.items()}
