"""Replaces a model's frozen linear layers by their NF4 or FP8 form, which all its artifacts share as one file."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnx import TensorProto

from ortsweep import stages
from ortsweep.compiler.compilation import Fitting
from ortsweep.compiler.fingerprints import hash_of_tensor
from ortsweep.errors import UserError
from ortsweep.files import remove
from ortsweep.ir.hollow import refer_to, reference_of, values_as_stored
from ortsweep.ir.program import QUANTIZED
from ortsweep.ir.slicing import Slicing
from ortsweep.ir.stored_tensors import FOUR_BITS, Stored, write_quantized
from ortsweep.ir.teacher import unprefixed
from ortsweep.store.by_content import obtain

logger = logging.getLogger(__name__)


def quantize(c: Fitting, setting: str = "model.quantization") -> None:
    """Those that are stored in 4 bits already stay as they are. `setting` is the key that has asked for it."""
    if c.options.quantization and not c.quantized:
        raise UserError(f"`{setting}` finds no frozen linear layer apart from the head. Remove it.")
    layers = {name: is_plain for name, is_plain in c.quantized.items() if not _in_four_bits(c.initial[name])}
    if c.options.quantization == "fp8" and len(layers) < len(c.quantized):
        raise UserError(f"This model is stored in 4 bits. Remove `{setting}: fp8`, or name its original.")
    if not layers:
        remove(c.paths.artifacts / QUANTIZED)
        return
    quantization = str(c.options.quantization)
    shapes = {name: tuple(c.initial[name].dims[:: 1 if is_plain else -1]) for name, is_plain in layers.items()}

    def read(name: str) -> np.ndarray:
        stages.reached([*layers].index(name), len(layers))
        values = values_as_stored(c.initial[name])
        return values if layers[name] else values.T  # blocks run along the inputs

    def make(folder: Path) -> None:
        with stages.stage("Quantizing"):
            write_quantized(folder / QUANTIZED, shapes, read, quantization)

    key = {name: [hash_of_tensor(c.initial[name]).hex(), is_plain] for name, is_plain in layers.items()}
    if not c.paths.output_dir:
        make(c.paths.artifacts)
    elif obtain(c.paths.output_dir, "quantized", [quantization, key], c.paths.artifacts, make):
        logger.info("These weights have been quantized before.")
    for name, is_plain in layers.items():
        refer_to(c.initial[name], Stored(c.paths.artifacts.resolve() / QUANTIZED, name, is_transposed=not is_plain))


def _in_four_bits(tensor: TensorProto) -> Stored | None:
    return stored if (stored := reference_of(tensor)) and stored.kind == FOUR_BITS else None


def obstacle_to_splitting(c: Fitting, slicings: Mapping[str, Slicing]) -> str | None:
    """Says why tensor-parallel ranks cannot share the weights in 4 bits. Returns None if they can."""
    for name in (name for name in c.frozen if name in slicings):
        if stored := _in_four_bits(c.initial[name]):
            axis, turns = slicings[name]
            if not stored.packed().block_of_slices(Slicing(axis ^ stored.is_transposed, turns)):
                return (
                    f"'{name}' is held in 4 bits, and a rank's part of it would have an odd number of inputs. "
                    "Lower `horizontal_parallel_size`."
                )
    return obstacle_to_splitting(c.teacher, unprefixed(slicings)) if c.teacher else None
