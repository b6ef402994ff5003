"""The export rule: a PyTorch factory or a Hugging Face model becomes an ONNX file that keeps every weight's name."""

import inspect
import io
import json
import logging
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import onnx
import torch

from ortsweep.compiler.frontend.repair import BATCH, OPSET
from ortsweep.compiler.frontend.weights import PARAMETERS_KEY
from ortsweep.config.values import show
from ortsweep.data.hub import import_transformers
from ortsweep.data.loader.feed import LABELS, pair_names
from ortsweep.data.readers.text import INPUT_IDS
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError, first_line, suggest
from ortsweep.export import huggingface
from ortsweep.files import atomically
from ortsweep.importing import import_function
from ortsweep.store.description import read_description
from ortsweep.store.pretrained import Pretrained, pretrained_model
from ortsweep.sweep.trial import Trial

logger = logging.getLogger(__name__)


def export(trial: Trial) -> None:
    shards, pretrained = Shards(trial.train_folder), pretrained_model(trial)
    model = _from_pretrained(pretrained, trial, shards) if pretrained else _from_factory(trial, shards)
    with atomically(trial.model_file) as partial:
        partial.write_bytes(model.SerializeToString())


def _from_factory(trial: Trial, shards: Shards) -> onnx.ModelProto:
    settings = trial.settings
    culprit = show("model.factory", settings.model.factory)
    with _blamed_on(culprit, "could not be imported"):
        factory = import_function(str(settings.model.factory), culprit)
    arguments = _arguments(factory, trial, shards)

    torch.manual_seed(settings.seed)
    np.random.seed(settings.seed % 2**32)
    with _blamed_on(culprit, f"failed with the arguments {arguments}"):
        made = factory(**arguments)
    module, examples = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(module, torch.nn.Module):
        raise UserError(f"{culprit} returned {type(module).__name__}. Return a torch.nn.Module.")

    inputs = _example_inputs(module, examples, shards, settings.input_name_map)
    with _blamed_on(culprit, f"could not be exported with the inputs {_outline(inputs)}"):
        return to_onnx(module, inputs)


def _from_pretrained(source: Pretrained, trial: Trial, shards: Shards) -> onnx.ModelProto:
    settings = trial.settings
    outputs = None
    if settings.model.task == "sequence_classification":
        outputs = _count_outputs(trial, shards, pair_names([LABELS], shards.features, _label_map(trial))[LABELS])
        if outputs == 1 and settings.loss == "cross_entropy":
            raise UserError("The training labels name only one class. Give samples of at least two.")
    with _blamed_on(str(source), "could not be loaded"):
        import_transformers(source)  # first, in case an import draws random numbers
        torch.manual_seed(settings.seed)
        module = huggingface.load(source, settings.model, outputs, read_description(trial))

    pairs = _pair_inputs([INPUT_IDS], module.optional_inputs(), shards, settings.input_name_map)
    inputs, others = (
        {name: values.long() for name, values in _samples(shards, pairs, indices).items()}
        for indices in (np.arange(2), np.arange(-3, 0))
    )
    with _blamed_on(str(source), f"could not be exported with the inputs {_outline(inputs)}"):
        huggingface.check_fit(source, settings.model, module, inputs, _highest(shards, pairs[INPUT_IDS]))
        # The tracer doubts many of transformers' checks on shapes. Other samples show whether it has a point.
        model = to_onnx(module, inputs, doubts_log_level=logging.INFO)
        huggingface.check_export(source, module, model, others)
    return model


def _outline(inputs: dict[str, torch.Tensor]) -> dict[str, str]:
    return {key: f"{value.dtype} {list(value.shape)}" for key, value in inputs.items()}


@contextmanager
def _blamed_on(culprit: str, what_happened: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        logger.info("The model's traceback:", exc_info=True)
        raise UserError(
            f"{culprit} {what_happened}: {first_line(error)}. "
            "The rule's log has the traceback, as does `ortsweep check --verbose`."
        ) from None


def _arguments(factory: Callable[..., Any], trial: Trial, shards: Shards) -> dict[str, Any]:
    """`model.args`, and the data's `input_shape`, `num_outputs` and `vocabulary_size` if the factory needs them."""
    parameters = inspect.signature(factory).parameters
    arguments = dict(trial.settings.model.args)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in arguments.keys() - parameters.keys():
            raise UserError(
                f"{show(f'model.args.{key}', arguments[key])} is not an argument of the factory. "
                f"{suggest(key, parameters) if parameters else 'It takes none.'}"
            )
    needed = {key for key, parameter in parameters.items() if parameter.default is parameter.empty} - arguments.keys()
    mapped = [key for key, target in trial.settings.input_name_map.items() if target != LABELS]
    labels = pair_names([LABELS], shards.features, _label_map(trial))[LABELS] if "num_outputs" in needed else LABELS
    others = [key for key in shards.features if key != labels]
    features = [key for key in others if key in mapped] or others
    description = read_description(trial)
    if "tokenizer" in description:
        features = [INPUT_IDS]
    if "vocabulary_size" in needed and (
        size := description.get("vocabulary_size", len(description.get("vocabulary", [])))
    ):
        arguments["vocabulary_size"] = size
    if "input_shape" in needed and len(features) == 1:
        arguments["input_shape"] = list(shards.features[features[0]].shape)
    if "num_outputs" in needed:
        arguments["num_outputs"] = _count_outputs(trial, shards, labels)
    return arguments


def _label_map(trial: Trial) -> dict[str, str]:
    return {key: target for key, target in trial.settings.input_name_map.items() if target == LABELS}


def _count_outputs(trial: Trial, shards: Shards, labels: str) -> int:
    if trial.settings.loss not in ("cross_entropy", "model"):
        return math.prod(shards.features[labels].shape)
    description = read_description(trial)
    if names := description.get("vocabulary") or description.get("classes"):
        return len(names)
    if description.get("packed"):
        return int(description["vocabulary_size"])
    return _highest(shards, labels) + 1


def _highest(shards: Shards, feature: str) -> int:
    chunks = np.array_split(np.arange(len(shards)), len(shards) // 4096 + 1)
    return max(0, *(int(shards.read(chunk, [feature])[feature].max()) for chunk in chunks))


def _example_inputs(
    module: torch.nn.Module, examples: Any, shards: Shards, name_map: dict[str, str]
) -> dict[str, torch.Tensor]:
    parameters = [
        parameter
        for parameter in inspect.signature(module.forward).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if examples is not None:
        given = [examples] if isinstance(examples, torch.Tensor) else examples
        return (
            given if isinstance(given, dict) else {p.name: value for p, value in zip(parameters, given, strict=False)}
        )

    required = [each.name for each in parameters if each.default is each.empty]
    optional = [each.name for each in parameters if each.default is not each.empty]
    pairs = _pair_inputs(required, optional, shards, name_map)
    return _samples(shards, {each.name: pairs[each.name] for each in parameters if each.name in pairs}, np.arange(2))


def _pair_inputs(required: list[str], optional: list[str], shards: Shards, name_map: dict[str, str]) -> dict[str, str]:
    supplied = {*shards.features, *name_map.values()} - {LABELS}
    names = required + [name for name in optional if name in supplied]
    relevant = {key: target for key, target in name_map.items() if target != LABELS or LABELS in names}
    features = {key: feature for key, feature in shards.features.items() if key in relevant or key not in name_map}
    return pair_names(names, features, relevant)


def _samples(shards: Shards, pairs: dict[str, str], indices: np.ndarray) -> dict[str, torch.Tensor]:
    batch = shards.read(indices % len(shards), pairs.values())
    return {
        name: torch.from_numpy(batch[feature].astype(_model_type(batch[feature]))) for name, feature in pairs.items()
    }


def _model_type(values: np.ndarray) -> type:
    if values.dtype.kind == "f" or values.dtype == np.uint8:  # bytes are pixels far more often than tokens
        return np.float32
    return np.bool_ if values.dtype.kind == "b" else np.int64


@contextmanager
def _padding_rows_frozen(module: torch.nn.Module, log_level: int) -> Iterator[None]:
    """PyTorch gives an embedding's `padding_idx` no gradient, and ONNX does. Masking a row of zeros restores that."""

    def mask(embedding: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        (tokens,) = *args, *kwargs.values()
        return output * (tokens != embedding.padding_idx).unsqueeze(-1).to(output.dtype)

    uses = Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
    with ExitStack() as hooks:
        for name, part in module.named_modules():
            if not isinstance(part, torch.nn.Embedding) or part.padding_idx is None or not part.weight.requires_grad:
                continue
            is_plain = type(part).forward is torch.nn.Embedding.forward and uses[id(part.weight)] == 1
            if is_plain and not part.weight[part.padding_idx].any():
                hooks.enter_context(part.register_forward_hook(mask, with_kwargs=True))
            else:
                logger.log(
                    log_level, "Unlike in PyTorch, the row `padding_idx` of '%s' is trained if it is used.", name
                )
        yield


def to_onnx(
    module: torch.nn.Module, inputs: dict[str, torch.Tensor], doubts_log_level: int = logging.WARNING
) -> onnx.ModelProto:
    # Tracing runs the module, which moves BatchNorm's statistics.
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    serialized = io.BytesIO()
    with _padding_rows_frozen(module, doubts_log_level), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        # PyTorch's own layers check their inputs' sizes in Python, which is harmless and not the user's to mend.
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"torch\.nn\.")
        # The newer exporter, constant folding and eval mode each merge or rename weights.
        torch.onnx.export(
            module.train(),
            (),
            serialized,  # type: ignore[arg-type]
            kwargs=inputs,
            dynamo=False,
            do_constant_folding=False,
            training=torch.onnx.TrainingMode.TRAINING,
            opset_version=OPSET,
            input_names=list(inputs),
            output_names=["output"],
            dynamic_axes={name: {0: BATCH} for name in inputs},
        )
    for warning in caught:
        if warning.category is torch.jit.TracerWarning:
            logger.log(doubts_log_level, "%s, line %d: %s", warning.filename, warning.lineno, warning.message)

    model = onnx.load_from_string(serialized.getvalue())
    for initializer in model.graph.initializer:
        if initializer.name in buffers:
            initializer.CopyFrom(onnx.numpy_helper.from_array(buffers[initializer.name].numpy(), initializer.name))
    named = module.named_parameters(remove_duplicate=False)
    trained = [name for name, weight in named if weight.requires_grad]
    model.metadata_props.add(key=PARAMETERS_KEY, value=json.dumps(trained))
    return model
