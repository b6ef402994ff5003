"""Decides which initializers are trained, which are frozen weights, and which are constants."""

import json
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from ortsweep.config.keys import show
from ortsweep.errors import UserError, suggest
from ortsweep.graph.edit import attribute, label, reads

# Model metadata in which the export rule lists the parameters that require a gradient.
PARAMETERS_KEY = "ortsweep.parameters"

# How many leading inputs carry a gradient, where not all do.
_DIFFERENTIABLE_INPUTS = dict.fromkeys(
    [
        *("Shape", "Size", "ConstantOfShape", "Range", "OneHot", "EyeLike", "NonZero", "ArgMax", "ArgMin"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"),
        *("Floor", "Ceil", "Round", "Sign"),
    ],
    0,
) | {"Dropout": 1, "Resize": 1, "Clip": 1, "Pad": 1, "Pow": 1, "CastLike": 1, "BatchNormalization": 3}
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def _gradient_inputs(node: NodeProto) -> list[str]:
    if node.op_type == "Cast" and attribute(node, "to") not in _FLOATS:
        return []
    return list(reads(node))[: _DIFFERENTIABLE_INPUTS.get(node.op_type)]


def influences(model: ModelProto, output: str) -> set[str]:
    """The tensors with respect to which `output` has a gradient."""
    found = {output}
    for node in reversed(model.graph.node):
        if found.intersection(node.output):
            found.update(_gradient_inputs(node))
    return found


def nodes_between(model: ModelProto, weights: Collection[str], output: str) -> Iterator[NodeProto]:
    """The nodes through which the gradient of `output` flows to these weights."""
    upstream, downstream = influences(model, output), set(weights)
    for node in model.graph.node:
        if downstream.intersection(_gradient_inputs(node)) and upstream.intersection(node.output):
            downstream.update(node.output)
            yield node


def refuse_dropped_gradients(model: ModelProto, weights: Collection[str], output: str) -> None:
    """The gradient builder stops at these operators without a word, which would leave a gradient partial."""
    for node in nodes_between(model, weights, output):
        if "Sequence" in node.op_type or node.op_type in ("If", "Loop", "Scan"):
            raise UserError(
                f"No gradient flows through {label(node)}. Export the model without it, for example with "
                "`torch.onnx.export(..., dynamo=False)`, or freeze the weights before it."
            )


def matching(key: str, patterns: Sequence[str], names: Collection[str], by_name_only: Collection[str] = ()) -> set[str]:
    """The names that the patterns select. A pattern that selects nothing is a mistake."""
    selected = set()
    for pattern in patterns:
        is_name = pattern in names or pattern in by_name_only
        found = {pattern} if is_name else {name for name in names if fnmatchcase(name, pattern)}
        if not found:
            raise UserError(f"{show(key, pattern)} matches no tensor of the model. {suggest(pattern, names)}")
        selected |= found
    return selected


def choose_weights(model: ModelProto, train: Sequence[str], freeze: Sequence[str]) -> tuple[list[str], list[str]]:
    """The trainable and the frozen weights, in the model's order. The other initializers are constants or state."""
    reaching_loss = influences(model, model.graph.output[0].name)
    floats = {each.name: each for each in model.graph.initializer if each.data_type == TensorProto.FLOAT}
    candidates = [name for name in floats if name in reaching_loss]
    listed = next((json.loads(each.value) for each in model.metadata_props if each.key == PARAMETERS_KEY), None)
    weights = [name for name in candidates if (_looks_learnt(floats[name]) if listed is None else name in listed)]

    if train:
        trainable = matching("weights_to_train", train, weights, by_name_only=candidates)
    else:
        trainable = set(weights) - matching("weights_not_to_train", freeze, floats)
    if not trainable:
        remedy = f"Shorten {show('weights_not_to_train', list(freeze))}" if freeze else "Export the model in float32"
        raise UserError(f"No float32 weight is left to train. {remedy}.")
    return [name for name in candidates if name in trainable], [name for name in weights if name not in trainable]


def _looks_learnt(initializer: TensorProto) -> bool:
    """Scalars are scales and epsilons, and tensors with infinite or huge values are masks."""
    values = numpy_helper.to_array(initializer)
    return bool(values.ndim and values.size and np.abs(values).max() < 1e9)
