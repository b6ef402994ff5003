"""Runs a forward graph once, with one block's weights in memory at a time."""

import math
from collections.abc import Callable, Collection, Mapping

import numpy as np
from onnx import ModelProto

from ortsweep.ir.adapters import Read
from ortsweep.runtime.onnxruntime import sessions
from ortsweep.runtime.onnxruntime.importing import onnxruntime
from ortsweep.runtime.protocol import last_readers
from ortsweep.runtime.segments import cut

MOST_AT_ONCE = 2**28  # weights


def run_by_blocks(
    model: ModelProto,
    inputs: Mapping[str, np.ndarray],
    weights: Collection[str],
    read: Read,
    open_session: Callable[[ModelProto], onnxruntime.InferenceSession],
) -> dict[str, np.ndarray]:
    """Returns the outputs. `weights` are further inputs of the graph, which `read` gives. Changes the model."""
    outputs = [each.name for each in model.graph.output]
    shapes = (each.type.tensor_type.shape.dim for each in model.graph.input if each.name in weights)
    parts = [model]
    if sum(math.prod(axis.dim_value for axis in shape) for shape in shapes) > MOST_AT_ONCE:
        parts = [segment.model for segment in cut(model, [], (), False, weights, gathers=True)]
    values, last = dict(inputs), last_readers([[x.name for x in part.graph.input] for part in parts], outputs)
    for number, part in enumerate(parts):
        own = {each.name: read(each.name) for each in part.graph.input if each.name in weights}
        values |= sessions.run(open_session(part), values | own)
        del own
        values = {name: each for name, each in values.items() if last.get(name, -1) > number}
    return {name: values[name] for name in outputs}
