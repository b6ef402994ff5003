"""What an export takes from the training data: the model's sizes, and example inputs to trace it with.

A job that reuses an export reads the sizes too, so only the functions that make tensors import torch.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ortsweep.capture.options import ExportOptions
from ortsweep.config.values import show
from ortsweep.data.labels import count_classes
from ortsweep.data.loader.feed import LABELS, pair_names
from ortsweep.data.readers.text import INPUT_IDS
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError, suggest
from ortsweep.objectives import objective_named

if TYPE_CHECKING:
    import torch


def factory_arguments(factory: Callable[..., Any], options: ExportOptions, shards: Shards) -> dict[str, Any]:
    """Returns `model.args`, with the data's `input_shape`, `num_outputs` and `vocabulary_size` if it needs them."""
    parameters = inspect.signature(factory).parameters
    arguments = dict(options.model.args)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in arguments.keys() - parameters.keys():
            raise UserError(
                f"{show(f'model.args.{key}', arguments[key])} is not an argument of the factory. "
                f"{suggest(key, parameters) if parameters else 'It takes none.'}"
            )
    needed = {key for key, parameter in parameters.items() if parameter.default is parameter.empty} - arguments.keys()
    mapped = [key for key, target in options.input_name_map.items() if target != LABELS]
    labels = label_feature(options, shards) if "num_outputs" in needed else LABELS
    others = [key for key in shards.features if key != labels]
    features = [key for key in others if key in mapped] or others
    description = options.description
    if "tokenizer" in description:
        features = [INPUT_IDS]
    if "vocabulary_size" in needed and (
        size := description.get("vocabulary_size", len(description.get("vocabulary", [])))
    ):
        arguments["vocabulary_size"] = size
    if "input_shape" in needed and len(features) == 1:
        arguments["input_shape"] = list(shards.features[features[0]].shape)
    if "num_outputs" in needed:
        arguments["num_outputs"] = count_outputs(options, shards, labels)
    return arguments


def label_feature(options: ExportOptions, shards: Shards) -> str:
    """Returns the name of the shards' tensor that holds the labels, if there are any."""
    if _scores_without_labels(options):
        return LABELS
    name_map = {key: target for key, target in options.input_name_map.items() if target == LABELS}
    return pair_names([LABELS], shards.features, name_map)[LABELS]


def _scores_without_labels(options: ExportOptions) -> bool:
    objective = objective_named(options.loss)
    return not objective.rules.has_labels and not objective.output_is_loss


def count_outputs(options: ExportOptions, shards: Shards, labels: str) -> int:
    """Returns how many numbers the model must predict: one for each class or token, or for each target value."""
    if options.outputs:
        return options.outputs
    objective = objective_named(options.loss)
    if _scores_without_labels(options):
        return 1
    if not (objective.has_classes or objective.output_is_loss):
        return math.prod(shards.features[labels].shape)
    description = options.description
    if names := description.get("vocabulary") or description.get("classes"):
        return len(names)
    if "packed" in description:
        return int(description["vocabulary_size"])
    return count_classes(shards, labels)


def example_inputs(
    module: "torch.nn.Module", examples: Any, shards: Shards, name_map: Mapping[str, str], has_own_loss: bool = False
) -> dict[str, "torch.Tensor"]:
    """Returns the arguments of `module.forward` by name: the factory's own `examples`, or else two samples."""
    import torch

    parameters = _named_parameters(module.forward)
    if not parameters and hasattr(module, "get_base_model"):  # PEFT's wrapper hands its arguments on
        parameters = _named_parameters(module.get_base_model().forward)  # type: ignore[operator]
    if examples is not None:
        given = [examples] if isinstance(examples, torch.Tensor) else examples
        return (
            given if isinstance(given, dict) else {p.name: value for p, value in zip(parameters, given, strict=False)}
        )

    required = [each.name for each in parameters if each.default is each.empty]
    optional = [each.name for each in parameters if each.default is not each.empty]
    if not required and {*shards.features, *name_map.values()}.isdisjoint(set(optional) - {LABELS}):
        required, optional = optional[:1], optional[1:]  # in transformers, even the main input has a default
    if has_own_loss and LABELS in optional and LABELS in {*shards.features, *name_map.values()}:
        required.append(LABELS)
    pairs = pair_inputs(required, optional, shards, name_map)
    return read_samples(
        shards, {each.name: pairs[each.name] for each in parameters if each.name in pairs}, np.arange(2)
    )


def _named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def pair_inputs(
    required: list[str], optional: list[str], shards: Shards, name_map: Mapping[str, str]
) -> dict[str, str]:
    """Names the shards' tensor for each required input, and for each optional one that the data supplies."""
    supplied = {*shards.features, *name_map.values()} - {LABELS}
    names = required + [name for name in optional if name in supplied]
    relevant = {key: target for key, target in name_map.items() if target != LABELS or LABELS in names}
    features = {key: feature for key, feature in shards.features.items() if key in relevant or key not in name_map}
    return pair_names(names, features, relevant)


def read_samples(shards: Shards, pairs: dict[str, str], indices: np.ndarray) -> dict[str, "torch.Tensor"]:
    """Reads these samples as the model's inputs, in float32, int64 or bool. The indices wrap around."""
    import torch

    batch = shards.read(indices % len(shards), pairs.values())
    return {
        name: torch.from_numpy(batch[feature].astype(_model_type(batch[feature]))) for name, feature in pairs.items()
    }


def _model_type(values: np.ndarray) -> type:
    if values.dtype.kind == "f" or values.dtype == np.uint8:  # bytes are pixels far more often than tokens
        return np.float32
    return np.bool_ if values.dtype.kind == "b" else np.int64
