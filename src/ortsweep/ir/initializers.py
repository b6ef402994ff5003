"""Decides which initializers are trained, which are frozen weights, and which are constants."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.config.values import show
from ortsweep.errors import UserError, list_some
from ortsweep.ir.facts import data_dependent
from ortsweep.ir.globs import matching
from ortsweep.ir.gradient_path import FLOAT_TYPES, influences
from ortsweep.ir.hollow import values_of
from ortsweep.ir.links import Links
from ortsweep.ir.program import PARAMETERS_KEY

_PARAMETER_NAME = re.compile(r"(^|[./_])(weight|bias|gamma|beta|kernel)(:0)?$")
_CONSTANT_NAME = re.compile(r"(^|[./_])(mask|inv_freq|freqs?|cos|sin|pe|mean|std|var|variance)(_cached)?(:0)?$")
_MADE_UP_NAME = re.compile(r"onnx::|Constant|^val_|^\d+$|^const")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN", "Gather")
_VIEWS = ("Transpose", "Reshape", "Identity", "Cast", "Squeeze", "Unsqueeze", "Slice", "Split", "Expand", "Tile")


def listed_parameters(model: ModelProto) -> list[str] | None:
    """Returns the parameters that our own export listed in the file, or None for a file from elsewhere."""
    return next((json.loads(each.value) for each in model.metadata_props if each.key == PARAMETERS_KEY), None)


class Initializers(NamedTuple):
    """A model's float32 initializers, and what its graph says of each."""

    floats: dict[str, TensorProto]
    candidates: list[str]  # of which the loss has a gradient
    detached: set[str]  # which reach the loss only through a `detach()`
    learnt: set[str]  # the parameters. The others are constants

    @classmethod
    def of(cls, model: ModelProto) -> "Initializers":
        reaching_loss = influences(model, model.graph.output[0].name)
        floats = {each.name: each for each in model.graph.initializer if each.data_type == TensorProto.FLOAT}
        detached = influences(model, model.graph.output[0].name, through_stops=True) - reaching_loss
        listed = listed_parameters(model)
        learnt = _guess_parameters(model, floats) if listed is None else set(listed)
        return cls(floats, [name for name in floats if name in reaching_loss], detached, learnt)

    @property
    def weights(self) -> list[str]:
        """Those that train unless a setting says otherwise."""
        return [name for name in self.candidates if name in self.learnt]

    @property
    def matrices(self) -> list[str]:
        """Those with two or more axes."""
        return [name for name, each in self.floats.items() if len(each.dims) > 1]

    def named_to_train(self, patterns: Sequence[str]) -> set[str]:
        return matching("weights_to_train", patterns, self.weights, by_name_only=self.candidates)

    def named_to_freeze(self, patterns: Sequence[str]) -> set[str]:
        return matching("weights_not_to_train", patterns, self.floats)

    def divide(self, trainable: Collection[str], adapted: Collection[str]) -> tuple[list[str], list[str], list[str]]:
        """Returns the trainable weights, the frozen ones, and the constants that could be mistaken for weights."""
        untrained = dict.fromkeys(name for name in self.candidates if name not in trainable)
        learnt = self.learnt.union(adapted)
        return (
            [name for name in self.candidates if name in trainable],
            [name for name in self.floats if name in learnt and (name in self.detached or name in untrained)],
            [name for name in untrained if name not in learnt and np.prod(self.floats[name].dims) > 1],
        )


def choose_trainable(model: ModelProto, found: Initializers, train: Sequence[str], freeze: Sequence[str]) -> set[str]:
    """Returns the weights that train without LoRA, given the keys `weights_to_train` and `weights_not_to_train`."""
    if trainable := found.named_to_train(train) if train else set(found.weights) - found.named_to_freeze(freeze):
        return trainable
    advice = _way_to_weights(model, found.candidates, found.weights, freeze)
    raise UserError(f"No float32 weight is left to train. {advice}.")


def _way_to_weights(model: ModelProto, candidates: list[str], weights: list[str], freeze: Sequence[str]) -> str:
    if weights:
        return f"Shorten {show('weights_not_to_train', list(freeze))}"
    if candidates:
        return f"These were taken for constants: {list_some(candidates)}. Name the weights in `weights_to_train`"
    output = model.graph.output[0]
    if output.type.tensor_type.elem_type not in FLOAT_TYPES:
        return f"The loss is taken of the first output, and '{output.name}' has no gradient. Put the scores first"
    return "Export the model in float32"


def _guess_parameters(model: ModelProto, floats: dict[str, TensorProto]) -> set[str]:
    """Most files do not say what was a parameter, so each initializer is judged by its values, name and use."""
    links = Links(model)

    def uses(name: str) -> Iterator[tuple[NodeProto, str]]:
        for node in links.consumers(name):
            if node.op_type in _VIEWS or (node.op_type == "Concat" and from_data.isdisjoint(node.input)):
                yield from (use for output in node.output for use in uses(output))
            else:
                yield node, name

    from_data = data_dependent(model, [each.name for each in model.graph.input])
    products = {name for node in model.graph.node if node.op_type in _PRODUCTS for name in node.output}
    from_layers = data_dependent(model, from_data.intersection(products))

    def is_parameter(name: str, values: np.ndarray) -> bool:
        if _is_mask(values) or _CONSTANT_NAME.search(name):
            return False
        if _PARAMETER_NAME.search(name):
            return True
        is_named, is_vector = not _MADE_UP_NAME.search(name), values.size == max(values.shape, default=0)
        is_uniform = values.size > 1 and bool((values == values.flat[0]).all())
        for node, operand in uses(name) if values.ndim else []:
            meets_layer = not from_layers.isdisjoint(node.input)
            if node.op_type in _PRODUCTS:
                # An initial state of zeros is no weight, nor is a table of positions that no data meets.
                learnt = operand not in node.input[4:] and (
                    node.op_type == "Gather" or not from_data.isdisjoint(node.input)
                )
            elif node.op_type == "PRelu" or "Normalization" in node.op_type:
                learnt = is_named or not is_uniform
            elif node.op_type == "Add":  # on the raw input, Add and Mul standardize it
                is_bias = is_vector and any(x in products for x in node.input)
                learnt = meets_layer and (is_bias or (values.size > 1 and (is_named or is_vector or not is_uniform)))
            elif node.op_type == "Mul":
                learnt = meets_layer and is_vector and values.size > 1
            else:
                learnt = node.op_type == "Concat" and meets_layer and (is_named or not is_uniform)
            if learnt:
                return True
        return False

    return {name for name, tensor in floats.items() if is_parameter(name, values_of(tensor))}


def _is_mask(values: np.ndarray) -> bool:
    if not values.size or not -1e9 < values.min() <= values.max() < 1e9:
        return True
    if values.ndim < 2 or values.shape[-1] != values.shape[-2] or values.shape[-1] < 2:
        return False
    corner, lower = values[..., :1, -1:], np.tri(values.shape[-1], dtype=bool)
    return bool(
        (values == np.where(lower, values[..., -1:, :1], corner)).all() and (corner != values[..., -1:, :1]).all()
    )
