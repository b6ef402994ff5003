"""Runs a graph without gradients in ONNX Runtime."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from ortsweep.runtime.onnxruntime import sessions


class OnnxRuntimeInference:
    """The `Inference` protocol, on one ONNX Runtime session."""

    def __init__(self, model: ModelProto | Path, threads: int, gpu: sessions.Gpu | None) -> None:
        self._session, self._gpu = sessions.open_session(model, threads, gpu=gpu, share_memory=True), gpu

    def resident(self, weights: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        return sessions.uploaded(weights, self._gpu)

    def run(self, inputs: Mapping[str, Any], scores: str | None) -> dict[str, np.ndarray]:
        return {name: x.argmax(-1) if name == scores else x for name, x in sessions.run(self._session, inputs).items()}
