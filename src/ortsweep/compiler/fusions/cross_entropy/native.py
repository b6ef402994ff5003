"""Puts one native kernel in the place of the output layer, its cross-entropy and their gradients."""

import numpy as np
from onnx import ModelProto

from ortsweep.compiler.fusions.cross_entropy.pattern import FEWEST_CLASSES, CrossEntropy, replace_cross_entropy
from ortsweep.compiler.fusions.fusion import kernel
from ortsweep.ir.edit import Nodes
from ortsweep.ir.facts import Facts

_ROWS_AT_ONCE = 256  # each chunk reads the whole weight, which takes longer than the arithmetic on much fewer rows


def fuse_output_layer(model: ModelProto, facts: Facts) -> None:
    """Has the loss of a dense layer with many classes computed in chunks of the counted rows. Changes the model."""
    replace_cross_entropy(model, facts, _fuse)


def _fuse(found: CrossEntropy, n: Nodes) -> list[str]:
    if (layer := found.layer) is None or layer.gemm.facts[found.logits].dtype != np.float32:
        return []
    rows, classes = layer.gemm.output_shape
    if not isinstance(classes, int) or classes < FEWEST_CLASSES:
        return []
    at_once = min(rows, _ROWS_AT_ONCE) if isinstance(rows, int) else _ROWS_AT_ONCE
    pitch = 16 * (-(-classes // 16) | 1)  # an odd number of cache lines, so that the rows fall into different sets
    settings, wanted = [layer.gemm.get("transB", 0), at_once, pitch], [int(bool(name)) for name in layer.gradients]
    inputs = *map(layer.gemm.input, range(3)), found.labels, found.incoming
    shaping = np.array([*layer.shaping, found.floor], np.float32)
    return kernel(n, "ChunkedCrossEntropy", 5, *inputs, settings, wanted, shaping)[:4]
