"""Writes the folder of a model that transformers saves as it is, without importing that, and a tensor at a time."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from ortsweep.ir.adapters import Read
from ortsweep.ir.tensor_index import header_for, index_of
from ortsweep.machine import in_threads
from ortsweep.store.blueprint import OTHER_TENSORS, Saved
from ortsweep.store.pretrained import CONFIG

_WEIGHT_TYPES = {
    "float32": ("F32", np.float32),
    "bfloat16": ("BF16", ml_dtypes.bfloat16),
    "float16": ("F16", np.float16),
}
_CODES = {"float32": "F32", "int64": "I64", "int32": "I32", "bool": "BOOL"}
_AT_ONCE = 2**18  # elements, which are narrowed within the processor's cache


def stream_weights(
    blueprint: Path, shapes: Mapping[str, Sequence[int]], read: Read, dtype: str, largest_shard: int, folder: Path
) -> bool:
    """Writes the weights and config.json as `save_pretrained` would. If only that can, it returns False instead."""
    if not (saved := Saved.load(blueprint)):
        return False
    config, others = json.loads(saved.config), index_of(blueprint / OTHER_TENSORS)
    config["dtype"] = config.get("dtype") if dtype == "source" else "float32"
    stored = {name: each.shape for name, each in others.items()} | dict(shapes)
    has_known_types = config["dtype"] in _WEIGHT_TYPES and all(x.dtype in _CODES.values() for x in others.values())
    if not (has_known_types and (stored_as := saved.find_in(stored))):
        return False

    def values_of(name: str) -> np.ndarray:
        if stored_as[name] in shapes:
            return read(stored_as[name])
        entry = others[stored_as[name]]
        kind = next(kind for kind, code in _CODES.items() if code == entry.dtype)
        return np.fromfile(blueprint / OTHER_TENSORS, kind, math.prod(entry.shape), offset=entry.start)

    types = dict.fromkeys(stored_as, _WEIGHT_TYPES[config["dtype"]])
    for name in saved.buffers:
        if (kind := values_of(name).dtype).name not in _CODES:
            return False
        types[name] = _CODES[kind.name], kind.type
    tensors = {
        name: (code, tuple(saved.shapes[name]), np.dtype(kind).itemsize * math.prod(saved.shapes[name]))
        for name, (code, kind) in types.items()
    }

    def write(file: str, names: list[str]) -> None:
        names = sorted(names, key=lambda name: (-np.dtype(types[name][1]).itemsize, name))  # which aligns each
        header, starts = header_for({name: tensors[name] for name in names}), {}
        end = len(header)
        for name in names:
            starts[name], end = end, end + tensors[name][2]
        with (folder / file).open("wb") as stream:
            _write_at(stream.fileno(), 0, np.frombuffer(header, np.uint8), np.uint8)
            in_threads(lambda name: _write_at(stream.fileno(), starts[name], values_of(name), types[name][1]), names)

    folder.mkdir(parents=True, exist_ok=True)
    files = _shards({name: size for name, (_, _, size) in tensors.items()}, largest_shard)
    for file, names in files.items():
        write(file, names)
    _write_json(folder / CONFIG, config)
    if len(files) > 1:
        count = sum(math.prod(shape) for name, shape in saved.shapes.items() if name not in saved.buffers)
        sizes = {"total_parameters": count, "total_size": sum(size for _, _, size in tensors.values())}
        places = dict(sorted((name, file) for file, names in files.items() for name in names))
        _write_json(folder / "model.safetensors.index.json", {"metadata": sizes, "weight_map": places})
    return True


def _shards(sizes: Mapping[str, int], largest: int) -> dict[str, list[str]]:
    """The names in each file."""
    shards, used = [list[str]()], 0
    for name, size in sizes.items():
        if used and used + size > largest:
            shards, used = [*shards, []], 0
        shards[-1].append(name)
        used += size
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": each for number, each in enumerate(shards, 1)}


def _write_at(descriptor: int, place: int, values: np.ndarray, kind: type) -> None:
    flat = values.reshape(-1)
    for first in range(0, flat.size, _AT_ONCE):
        rest = np.ascontiguousarray(flat[first : first + _AT_ONCE], kind).view(np.uint8)
        while rest.size:  # a write may take only a part
            written = os.pwrite(descriptor, rest.data, place)
            rest, place = rest[written:], place + written


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
