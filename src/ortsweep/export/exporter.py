"""Turns a PyTorch factory or a Hugging Face model into an ONNX file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch

from ortsweep.config.values import show
from ortsweep.data.hub import import_transformers
from ortsweep.data.readers.text import INPUT_IDS
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError, first_line
from ortsweep.export import huggingface
from ortsweep.export.from_data import (
    count_outputs,
    example_inputs,
    factory_arguments,
    highest_value,
    label_feature,
    pair_inputs,
    read_samples,
)
from ortsweep.export.options import ExportOptions
from ortsweep.export.pytorch import to_onnx
from ortsweep.files import atomically
from ortsweep.importing import import_function
from ortsweep.store.pretrained import Pretrained

logger = logging.getLogger(__name__)


def export_model(options: ExportOptions, train_shards: Path, destination: Path) -> None:
    """Builds or loads the model, traces it on the first training samples, and writes it as one ONNX file."""
    shards, pretrained = Shards(train_shards), options.pretrained
    model = _from_pretrained(pretrained, options, shards) if pretrained else _from_factory(options, shards)
    with atomically(destination) as partial:
        partial.write_bytes(model.SerializeToString())


def _from_factory(options: ExportOptions, shards: Shards) -> onnx.ModelProto:
    culprit = show("model.factory", options.model.factory)
    with _blamed_on(culprit, "could not be imported"):
        factory = import_function(str(options.model.factory), culprit)
    arguments = factory_arguments(factory, options, shards)

    torch.manual_seed(options.seed)
    np.random.seed(options.seed % 2**32)
    with _blamed_on(culprit, f"failed with the arguments {arguments}"):
        made = factory(**arguments)
    module, examples = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(module, torch.nn.Module):
        raise UserError(f"{culprit} returned {type(module).__name__}. Return a torch.nn.Module.")

    inputs = example_inputs(module, examples, shards, options.input_name_map)
    with _blamed_on(culprit, f"could not be exported with the inputs {_outline(inputs)}"):
        return to_onnx(module, inputs)


def _from_pretrained(source: Pretrained, options: ExportOptions, shards: Shards) -> onnx.ModelProto:
    outputs = None
    if options.model.task == "sequence_classification":
        outputs = count_outputs(options, shards, label_feature(options, shards))
        if outputs == 1 and options.loss == "cross_entropy":
            raise UserError("The training labels name only one class. Give samples of at least two.")
    with _blamed_on(str(source), "could not be loaded"):
        import_transformers(source)  # first, in case an import draws random numbers
        torch.manual_seed(options.seed)
        module = huggingface.load(source, options.model, outputs, options.description)

    pairs = pair_inputs([INPUT_IDS], module.optional_inputs(), shards, options.input_name_map)
    inputs, others = (
        {name: values.long() for name, values in read_samples(shards, pairs, indices).items()}
        for indices in (np.arange(2), np.arange(-3, 0))
    )
    with _blamed_on(str(source), f"could not be exported with the inputs {_outline(inputs)}"):
        huggingface.check_fit(source, options.model, module, inputs, highest_value(shards, pairs[INPUT_IDS]))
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
