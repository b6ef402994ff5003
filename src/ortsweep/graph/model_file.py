"""Weights into and out of an ONNX file."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from ortsweep.files import atomically


def read_weights(path: Path, names: Collection[str]) -> dict[str, np.ndarray]:
    return {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer if each.name in names}


def write_with_weights(template: Path, weights: Mapping[str, np.ndarray], destination: Path) -> None:
    model = onnx.load(template)
    for initializer in model.graph.initializer:
        if initializer.name in weights:
            initializer.CopyFrom(numpy_helper.from_array(weights[initializer.name], initializer.name))
    with atomically(destination) as partial:
        partial.write_bytes(model.SerializeToString())
