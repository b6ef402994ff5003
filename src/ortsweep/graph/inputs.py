"""Fits the shards to the model, by running it on real samples."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from onnx import ModelProto, helper

from ortsweep.data.feed import LABELS, Feed, Input, pair_names
from ortsweep.data.shards import Shards
from ortsweep.errors import UserError
from ortsweep.graph import runtime
from ortsweep.graph.edit import attribute

PROBE_SIZES = (2, 3)


def model_inputs(
    model: ModelProto, shards: Shards, name_map: Mapping[str, str], needs_labels: bool
) -> tuple[list[Input], str]:
    """The model's own inputs, and the name of the feature that holds the labels."""
    declared = {each.name: each.type.tensor_type for each in model.graph.input}
    names = [*declared, LABELS] if needs_labels and LABELS not in declared else list(declared)
    pairs = pair_names(names, shards.features, name_map)
    inputs = [
        Input(
            name,
            pairs[name],
            helper.tensor_dtype_to_np_dtype(tensor.elem_type).name,
            [size.dim_value or None for size in tensor.shape.dim[1:]],
        )
        for name, tensor in declared.items()
    ]
    return [_with_vocabulary(each, model) for each in inputs], pairs.get(LABELS, LABELS)


def _with_vocabulary(given: Input, model: ModelProto) -> Input:
    """An input that selects rows of an embedding must stay within it."""
    tables = {each.name: each.dims for each in model.graph.initializer}
    sizes = [
        tables[node.input[0]][attribute(node, "axis", 0)]
        for node in model.graph.node
        if node.op_type == "Gather" and node.input[1] == given.name and node.input[0] in tables
    ]
    return replace(given, choices=min(sizes)) if sizes else given


def probe(model: ModelProto, feed: Feed, tensors: Sequence[str], threads: int) -> list[dict[str, np.ndarray]]:
    """The values of `tensors` for a batch of each of PROBE_SIZES."""
    with failing_as("ONNX Runtime 1.19 cannot load the model", "Export it again, with opset 17"):
        session = runtime.watching(model, tensors, threads)
    batches = [feed.batch(np.arange(size) % len(feed)) for size in PROBE_SIZES]
    with failing_as("The model does not run on the training data", "Check that it was exported with a free batch size"):
        return [runtime.run(session, batch) for batch in batches]


@contextmanager
def failing_as(problem: str, remedy: str) -> Iterator[None]:
    """ONNX Runtime's exceptions share no base class."""
    try:
        yield
    except Exception as error:
        raise UserError(f"{problem}: {str(error).strip()}\n{remedy}.") from None
