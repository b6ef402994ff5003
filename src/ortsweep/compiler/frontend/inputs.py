"""Fits the shards to the model, by running it on real samples."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

from onnx import ModelProto, helper

from ortsweep.data.loader.feed import LABELS, pair_names
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.edit import attribute
from ortsweep.ir.inputs import Input
from ortsweep.runtime.onnxruntime.sessions import failing_as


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


def running_on_samples() -> AbstractContextManager[None]:
    """Blames any failure within on the model's fit to the data."""
    return failing_as("The model does not run on the training data", "Check its inputs, and export it again")
