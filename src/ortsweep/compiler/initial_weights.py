"""Stores a compiled model's initial weights: in its inference model, and in onnxruntime-training's checkpoint.

A large pretrained model's stay in its own files. Those of any other large model lie in one file that both refer to. It
is a link to the export, or to an equal file.
"""

import importlib
import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import flatbuffers
from onnx import TensorProto

from ortsweep.compiler.options import CompilePaths
from ortsweep.files import link, remove
from ortsweep.ir.hollow import bytes_of, fill, is_hollow, move_references, place_of, reference_of, set_place, values_of
from ortsweep.ir.model_file import write_data
from ortsweep.ir.program import CHECKPOINT, CHECKPOINT_DATA
from ortsweep.ir.reading import references_as_written
from ortsweep.ir.stored_tensors import PACKED
from ortsweep.runtime.onnxruntime.importing import onnxruntime
from ortsweep.store.sharing import SHARED_FROM_BYTES, share

MOST_WIDENED_BYTES = 2**30
_CHECKPOINT_VERSION = 2  # that onnxruntime-training 1.19 reads


def narrow_forms(weights: Mapping[str, TensorProto], frozen: Collection[str], always: bool = False) -> dict[str, str]:
    """Returns the type of each frozen weight that a rank holds as it is stored, and widens only while it uses it.

    Below MOST_WIDENED_BYTES, unless `always`, that is only those in 4 or 8 bits, since widening takes time at each use.
    """
    kinds = {name: stored.kind for name in frozen if (stored := reference_of(weights[name]))}
    is_large = always or sum(bytes_of(weights[name]) for name in kinds) > MOST_WIDENED_BYTES
    return {name: str(kind) for name, kind in kinds.items() if kind in PACKED or (is_large and kind != "float32")}


def place_weights(
    weights: Mapping[str, TensorProto], paths: CompilePaths, is_exported: bool, narrow: Collection[str]
) -> None:
    """Leaves a large model's references as they are, and gives each other weight a place in the artifacts' file.

    A small model's weights are filled with their values, but for those that stay `narrow`.
    """
    data, hollow = paths.artifacts / CHECKPOINT_DATA, {name: each for name, each in weights.items() if is_hollow(each)}
    is_small = sum(map(bytes_of, hollow.values())) <= SHARED_FROM_BYTES
    kept = {name: each for name, each in hollow.items() if reference_of(each) and (name in narrow or not is_small)}
    large, offsets = {name: each for name, each in hollow.items() if name not in kept}, {}
    if is_small or sum(map(bytes_of, large.values())) <= SHARED_FROM_BYTES:
        remove(data)
    elif is_exported:  # a user's own file could be edited in place
        sizes = Counter[Path]()
        for each in large.values():
            sizes[place_of(each)[0]] += bytes_of(each)
        link(source := max(sizes, key=sizes.__getitem__), data)
        offsets = {name: place_of(each)[1] for name, each in large.items() if place_of(each)[0] == source}
    else:
        offsets = write_data(large, data)
        if paths.output_dir:
            share(data, paths.output_dir)
    for name, tensor in large.items():
        if name in offsets:
            set_place(tensor, CHECKPOINT_DATA, offsets[name])
        else:
            fill(tensor)
    absolute, home = set(filter(Path.is_absolute, references_as_written(paths.model))), paths.artifacts.resolve()
    move_references(kept.values(), lambda file: file if file in absolute else Path(os.path.relpath(file, home)))


def write_checkpoint(weights: Mapping[str, TensorProto], trainable: Collection[str], folder: Path) -> None:
    """Writes the file that onnxruntime-training's `CheckpointState` loads. Its own writer needs all values at once.

    That format cannot refer to a safetensors file, so it leaves out the weights that stay in one.
    """
    weights = {name: each for name, each in weights.items() if not reference_of(each)}
    importlib.import_module(f"{onnxruntime.__name__}.tools.ort_format_model")  # puts the schema on the path
    tensor, state, checkpoint = (
        importlib.import_module(f"ort_flatbuffers_py.fbs.{name}") for name in ("Tensor", "ModuleState", "Checkpoint")
    )
    builder = flatbuffers.Builder(1024 + sum(each.ByteSize() + 128 for each in weights.values()))  # growing copies

    def vector(items: Collection[int], width: int, prepend: Any) -> int:
        builder.StartVector(width, len(items), width)
        for each in reversed(list(items)):
            prepend(each)
        return int(builder.EndVector())

    def written(weight: TensorProto) -> int:
        name, text = builder.CreateString(weight.name), builder.CreateString("")
        dims = vector(weight.dims, 8, builder.PrependInt64)
        values = None if is_hollow(weight) else builder.CreateByteVector(values_of(weight).tobytes())
        tensor.Start(builder)
        tensor.AddName(builder, name)
        tensor.AddDocString(builder, text)
        tensor.AddDims(builder, dims)
        tensor.AddDataType(builder, weight.data_type)
        if values is None:
            tensor.AddExternalDataOffset(builder, place_of(weight)[1])
        else:
            tensor.AddRawData(builder, values)
        return int(tensor.End(builder))

    tables, trained = {name: written(weights[name]) for name in sorted(weights)}, set(trainable)
    groups = [[table for name, table in tables.items() if (name in trained) == wanted] for wanted in (True, False)]
    with_gradients, frozen = (vector(group, 4, builder.PrependUOffsetTRelative) for group in groups)
    state.Start(builder)
    state.AddRequiresGradParams(builder, with_gradients)
    state.AddFrozenParams(builder, frozen)
    state.AddHasExternalData(builder, any(map(is_hollow, weights.values())))
    module = state.End(builder)
    checkpoint.Start(builder)
    checkpoint.AddVersion(builder, _CHECKPOINT_VERSION)
    checkpoint.AddModuleState(builder, module)
    builder.Finish(checkpoint.End(builder), file_identifier=b"ODTC")
    (folder / CHECKPOINT).write_bytes(builder.Output())
