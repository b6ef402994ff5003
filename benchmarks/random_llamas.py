"""Writes models with random weights, a piece at a time, so that any size fits the memory."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO
from unittest import mock

import numpy as np
import torch
from contenders import quiet_transformers

from ortsweep.ir import eight_bits, four_bits, stored_tensors
from ortsweep.ir.packed import Packed
from ortsweep.ir.tensor_index import header_for

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
LLAMAS = {
    "1.2B": (2048, 8192, 16, 32, 8, 128256),  # Llama 3.2's
    "7B": (4096, 11008, 32, 32, 32, 32000),  # Llama 2's
    "8B": (4096, 14336, 32, 32, 8, 128256),  # Llama 3's
    "70B": (8192, 28672, 80, 64, 8, 32000),  # Llama 2's
}
_FILE_BYTES = 4 * 10**9
_TYPES = {torch.bfloat16: "BF16", torch.float32: "F32"}
# Drawing 8B numbers takes a minute, so the matrices go round a ring of them. At a prime length, no rows are equal.
_RING = 16_777_213


def llama_settings(name: str) -> dict[str, Any]:
    sizes = dict(zip([*SIZES, "vocab_size"], LLAMAS[name], strict=True))
    others = {"max_position_embeddings": 4096, "tie_word_embeddings": name == "1.2B", "dtype": "bfloat16"}
    return {"model_type": "llama", **sizes, **others}


def write_llama(name: str, folder: Path, has_holes: bool = False) -> None:
    config = quiet_transformers().AutoConfig.for_model(**llama_settings(name))
    write_model(config, "AutoModelForCausalLM", folder, has_holes)


def write_model(config: Any, auto_class: str, folder: Path, has_holes: bool = False) -> None:
    """In the config's number type. If the files have holes, all weights are zero and take no room on the disk."""
    config.save_pretrained(folder)
    with torch.device("meta"):
        blanks = dict(getattr(quiet_transformers(), auto_class).from_config(config).named_parameters())
    files, written = dict[str, dict[str, torch.Tensor]](), 0
    for key, blank in blanks.items():
        files.setdefault(f"model-{written // _FILE_BYTES}.safetensors", {})[key] = blank
        written += blank.nbytes
    ring = torch.empty(_RING).uniform_(-0.03, 0.03, generator=torch.Generator().manual_seed(0))
    ring, place = ring.to(config.dtype), 0
    for file, held in files.items():
        with (folder / file).open("wb") as stream:
            stream.write(header_for({key: (_TYPES[x.dtype], tuple(x.shape), x.nbytes) for key, x in held.items()}))
            if has_holes:
                stream.truncate(stream.tell() + sum(x.nbytes for x in held.values()))
                continue
            for key, blank in held.items():
                is_gain = blank.ndim == 1 and not key.endswith("bias")
                place = _write_from(ring, place, blank.numel(), is_gain, stream)
    index = {"metadata": {}, "weight_map": {key: file for file, held in files.items() for key in held}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_from(ring: torch.Tensor, place: int, count: int, is_gain: bool, stream: BinaryIO) -> int:
    """Returns the place at which to go on."""
    while count:
        piece = ring[place : place + count]
        stream.write((piece + 1 if is_gain else piece).view(torch.uint8).numpy().data)
        place, count = (place + len(piece)) % len(ring), count - len(piece)
    return place


class _FileWithHoles(io.FileIO):
    def write(self, data: Any) -> int:
        if np.frombuffer(data, np.uint8).any():
            return super().write(data)
        self.seek(size := memoryview(data).nbytes, os.SEEK_CUR)
        return size


@contextmanager
def quantizing_to_holes() -> Iterator[None]:
    """Within this, quantizing takes every matrix for zeros, and its file takes no room either."""

    def zeros(matrix: np.ndarray) -> Packed:
        blocks = -(-matrix.size // four_bits.BLOCK)
        codes, scales = np.zeros((blocks, four_bits.BLOCK // 2), np.uint8), np.zeros((blocks, 1), np.float32)
        return Packed(codes, scales, four_bits.NF4, matrix.shape)

    def rows_of_zeros(matrix: np.ndarray) -> Packed:
        codes, scales = np.zeros(matrix.shape, np.uint8), np.zeros((len(matrix), 1), np.float32)
        return Packed(codes, scales, eight_bits.E4M3, matrix.shape)

    def with_holes(path: Path) -> Any:
        return nullcontext(SimpleNamespace(open=lambda mode: _FileWithHoles(path, mode)))

    with (
        mock.patch.object(four_bits, "quantized", zeros),
        mock.patch.object(eight_bits, "quantized", rows_of_zeros),
        mock.patch.object(stored_tensors, "atomically", with_holes),
    ):
        yield
