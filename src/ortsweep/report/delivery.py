"""The forms in which a trial's model leaves: `model.onnx`, and the folders for transformers and for PEFT."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ortsweep.adapters.peft import write_peft_folder
from ortsweep.delivery.to_transformers import write_transformers_folder
from ortsweep.files import data_of, mirror
from ortsweep.ir.trained_weights import merged_tensors, write_merged
from ortsweep.store import records
from ortsweep.store.delivered import delivering
from ortsweep.store.pretrained import pretrained_model
from ortsweep.store.programs import load_program
from ortsweep.sweep.trial import Trial

LARGE_MODEL_BYTES = 8 << 30  # in float32


def write_onnx_model(trial: Trial, weights: Path, folder: Path) -> None:
    """Puts `model.onnx` into the folder. `weights` is the trial's file of them, from its end or from a stop."""
    model = folder / records.MODEL
    if trial.settings.lora:
        write_merged(trial.inputs.artifacts, load_program(trial.inputs.artifacts), weights, model)
    elif model != weights:
        mirror(weights, model)
        mirror(data_of(weights), data_of(model))


def deliver(
    trial: Trial, weights: Path, tokenizer: Path | None, dtype: str | None, folder: Path, needs_onnx: bool = False
) -> list[Path]:
    """Puts every form that the trial's model has into the folder, and lists them. `dtype` is as `export_dtype`.

    A large Hugging Face model gets its `model.onnx` only with `needs_onnx`.
    """
    source, artifacts = pretrained_model(trial.settings), trial.inputs.artifacts
    if source is None or trial.settings.is_perf_test:
        write_onnx_model(trial, weights, folder)
        return [folder / records.MODEL]
    shapes, read = merged_tensors(artifacts, load_program(artifacts) if trial.settings.lora else None, weights)
    is_large, made = 4 * sum(map(math.prod, shapes.values())) > LARGE_MODEL_BYTES, []
    if needs_onnx or not is_large:
        write_onnx_model(trial, weights, folder)
        made.append(folder / records.MODEL)
        shapes, read = merged_tensors(artifacts, None, folder / records.MODEL)  # so that adapters are merged once
    dtype = dtype or ("source" if is_large else "float32")
    with _with_tokenizer(folder / records.HUGGINGFACE, tokenizer) as partial:
        write_transformers_folder(source, trial.inputs.blueprint, shapes, read, dtype, partial)
    made.append(folder / records.HUGGINGFACE)
    # PEFT would put the new adapter in the place of one that the base model has, and not on top of it.
    if trial.settings.lora and not source.has_adapter:
        with _with_tokenizer(folder / records.PEFT_ADAPTER, tokenizer) as partial:
            write_peft_folder(source, trial.settings, trial.inputs, weights, partial)
        made.append(folder / records.PEFT_ADAPTER)
    return made


@contextmanager
def _with_tokenizer(folder: Path, tokenizer: Path | None) -> Iterator[Path]:
    """Yields a new folder that holds the tokenizer's files. On success its files replace ours in `folder`."""
    with delivering(folder) as new:
        if tokenizer and tokenizer.is_dir():
            shutil.copytree(tokenizer, new, dirs_exist_ok=True)
        yield new
