"""Has transformers load lazy weights, so that its own renamings say which tensor of which file each weight is."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open

from ortsweep.capture.lazy_weights import LazyWeight
from ortsweep.errors import UserError
from ortsweep.ir.hollow import FEWEST_ELEMENTS
from ortsweep.ir.stored_tensors import FOUR_BITS, PARTS_OF_PACKED, Stored
from ortsweep.ir.tensor_index import index_of
from ortsweep.store.pretrained import Pretrained


def check_quantization(source: Pretrained, quantization: Mapping[str, Any]) -> None:
    """Takes the `quantization_config` of a model's config, and refuses all but bitsandbytes' 4 bits."""
    method = quantization.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes" or not quantization.get("load_in_4bit"):
        raise UserError(
            f"{source} is quantized by {method}{' to 8 bits' * (method == 'bitsandbytes')}, and only the 4 bits of "
            "bitsandbytes can be read. Name its unquantized original, and set `model.quantization: nf4`."
        )


def loading_lazily(transformers: ModuleType, turns_four_bits: bool) -> AbstractContextManager[Any]:
    """With `turns_four_bits`, the layers are GPT-2's Conv1D, whose transposes bitsandbytes has quantized."""
    return mock.patch.object(transformers.modeling_utils, "safe_open", partial(_LazyFile, turns_four_bits))


class _LazyFile:
    """Stands in for safetensors' reader."""

    def __init__(self, turns_four_bits: bool, file: str, **_: Any) -> None:
        self._file, self._turns = Path(file).absolute(), turns_four_bits
        index_of(self._file)

    def __enter__(self) -> "_LazyFile":
        return self

    def __exit__(self, *_: object) -> None:
        """It holds nothing open."""

    def keys(self) -> list[str]:
        return [name for name in index_of(self._file) if not name.endswith(PARTS_OF_PACKED)]

    def get_slice(self, name: str) -> "_Slice":
        stored = Stored(self._file, name)
        return _Slice(stored._replace(is_transposed=self._turns and stored.kind == FOUR_BITS))


class _Slice:
    def __init__(self, stored: Stored) -> None:
        self._stored = stored

    def get_shape(self) -> list[int]:
        return [*self._stored.shape]

    def get_dtype(self) -> str:
        return "F32" if self._stored.kind else index_of(self._stored.file)[self._stored.name].dtype

    def __getitem__(self, _: Any) -> torch.Tensor:
        stored, shape = self._stored, torch.Size(self._stored.shape)
        if stored.kind == FOUR_BITS or (stored.kind and len(shape) > 1 and shape.numel() >= FEWEST_ELEMENTS):
            return LazyWeight.of(stored)
        if stored.kind:
            return torch.tensor(stored.values())
        with safe_open(stored.file, "pt") as file:
            return torch.as_tensor(file.get_tensor(stored.name)).clone()
