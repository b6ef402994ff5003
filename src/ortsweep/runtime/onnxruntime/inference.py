"""Runs a graph without gradients in ONNX Runtime."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ortsweep.graph import runtime


class OnnxRuntimeInference:
    def __init__(self, model: Path, threads: int, gpu: runtime.Gpu | None) -> None:
        self._session, self._gpu = runtime.open_session(model, threads, gpu=gpu, share_memory=True), gpu

    def resident(self, weights: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        return runtime.uploaded(weights, self._gpu)

    def run(self, inputs: Mapping[str, Any], batch_size: int, scores: str | None) -> dict[str, np.ndarray]:
        return {name: x.argmax(-1) if name == scores else x for name, x in runtime.run(self._session, inputs).items()}
