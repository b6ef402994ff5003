"""Weights of a PyTorch module that take memory only while an operator reads them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ortsweep.ir.stored_tensors import Stored, widened

aten = torch.ops.aten
_BEFORE_A_BATCHED_PRODUCT = (aten.transpose.int, aten.expand.default, aten.view.default)  # of a mixture's experts
_AT_ONCE, _FEWEST_ROWS = 3 * 2**16, 256  # elements, and rows of a wide matrix
_skips_products = ContextVar("skips_products", default=False)


@dataclass
class _Origin:
    """What a lazy weight and its aliases share."""

    read: Callable[[], Tensor]
    stored: Stored | None  # for as long as that has its values
    kept: Tensor | None = None  # once something may have written to it


class LazyWeight(Tensor):
    """A float32 tensor that is read anew for each operator. An operator that may change it makes it an ordinary one."""

    origin: _Origin
    is_turned: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shape: tuple[int, ...], origin: _Origin, is_turned: bool = False) -> "LazyWeight":
        strides = (1, shape[0]) if is_turned else None
        weight: LazyWeight = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=torch.float32)
        weight.origin, weight.is_turned = origin, is_turned
        return weight

    @classmethod
    def of(cls, stored: Stored) -> "LazyWeight":
        return cls(stored.shape, _Origin(lambda: as_tensor(stored.values()), stored))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"LazyWeight({[*self.shape]})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        assert values.shape == self.shape, "`make_real` must come first"
        if not (isinstance(values, LazyWeight) and values.origin is self.origin):
            self.origin.kept, self.origin.stored = values.t() if self.is_turned else values, None

    def read_from(self, read: Callable[[], Tensor]) -> None:
        """Gives it other values."""
        self.origin.read, self.origin.stored, self.origin.kept = read, None, None

    def now(self, keeps: bool = False) -> Tensor:
        """Returns its values. Unless it `keeps` them, they must not be changed."""
        origin = self.origin
        if keeps and origin.kept is None:
            origin.kept, origin.stored = origin.read().clone(), None
        values = origin.read() if origin.kept is None else origin.kept
        return values.t() if self.is_turned else values

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func in (aten.detach.default, aten.alias.default):
            return cls(first.shape, first.origin, first.is_turned)
        if func is aten.t.default and first.ndim == 2:
            return cls(first.shape[::-1], first.origin, not first.is_turned)
        if func in (aten.mm.default, aten.addmm.default, aten.bmm.default) and _skips_products.get():
            return torch.zeros(*args[-2].shape[:-1], args[-1].shape[-1])
        if func in _BEFORE_A_BATCHED_PRODUCT and first.ndim == 3 and _skips_products.get():
            shape = func(torch.empty(first.shape, device="meta"), *args[1:], **kwargs).shape
            return cls(shape, _Origin(lambda: func(first.now(), *args[1:], **kwargs).contiguous(), None))
        if func is aten.embedding.default and (rows := _rows(first, args[1])) is not None:
            return rows
        if func is aten.mm.default and (product := _product(*args)) is not None:
            return product
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        for argument in (each for each in func._schema.arguments if each.alias_info):
            tree_map_only(cls, lambda weight: weight.now(keeps=True), given.get(argument.name))
        args, kwargs = tree_map_only(cls, cls.now, (args, kwargs))
        result = func(*args, **kwargs)
        return first if torch.Tag.inplace in func.tags or func.__name__.partition(".")[0].endswith("_") else result


def _rows(table: Tensor, indices: Tensor) -> Tensor | None:
    stored = table.origin.stored if isinstance(table, LazyWeight) and not table.is_turned else None
    if not stored or stored.raw().shape != table.shape or (indices.numel() and indices.min() < 0):
        return None
    return torch.from_numpy(widened(stored.raw()[indices.numpy()]))


def _product(x: Tensor, weight: Tensor) -> Tensor | None:
    """Widens a matrix in 16 bits a few rows at a time, since fresh memory for all of it costs more than the product."""
    if isinstance(x, LazyWeight) or not isinstance(weight, LazyWeight) or not (stored := weight.origin.stored):
        return None
    if stored.kind not in ("bfloat16", "float16"):
        return None
    narrow = as_tensor(stored.raw().view(np.int16)).view(getattr(torch, stored.kind))
    parts = narrow.split(rows := max(_FEWEST_ROWS, _AT_ONCE // narrow.shape[1]))
    room = torch.empty(parts[0].shape, dtype=torch.float32)
    wide = (room[: len(part)].copy_(part) for part in parts)
    if weight.is_turned:
        return torch.cat([x @ part.T for part in wide], dim=1)
    total = x.new_zeros(len(x), narrow.shape[1])
    for columns, part in zip(x.split(rows, dim=1), wide, strict=True):
        total.addmm_(columns, part)
    return total


def as_tensor(values: np.ndarray) -> Tensor:
    """Returns a tensor on the array's memory."""
    with warnings.catch_warnings(action="ignore"):  # that a mapped file is read-only
        return torch.from_numpy(values)


def stored_form(tensor: Tensor) -> Stored | None:
    """Returns the tensor of a file that this one still equals, if any."""
    return tensor.origin.stored if isinstance(tensor, LazyWeight) and not tensor.is_turned else None


def make_real(module: torch.nn.Module, is_wanted: Callable[[Tensor], bool] = lambda _: True) -> None:
    """Replaces lazy weights and buffers by ordinary ones. Those that were tied stay so."""
    real: dict[Tensor, Tensor] = {}
    for held in (each for part in module.modules() for each in (part._parameters, part._buffers)):
        for name, lazy in held.items():
            if isinstance(lazy, LazyWeight) and is_wanted(lazy):
                if lazy not in real:
                    is_mapped = (stored := stored_form(lazy)) and stored.kind == "float32"
                    values = lazy.now().clone() if is_mapped else lazy.now().contiguous()
                    is_weight = isinstance(lazy, torch.nn.Parameter)
                    real[lazy] = torch.nn.Parameter(values, lazy.requires_grad) if is_weight else values
                held[name] = real[lazy]  # type: ignore[assignment]


@contextmanager
def skipping_products() -> Iterator[None]:
    """Meanwhile a product with a lazy weight gives zeros, and reads nothing. A trace needs only its shape."""
    token = _skips_products.set(True)
    try:
        yield
    finally:
        _skips_products.reset(token)
