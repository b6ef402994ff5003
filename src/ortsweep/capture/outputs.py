"""Finds the tensors in what `forward` returns, and among them the one that the loss reads."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ortsweep.errors import UserError
from ortsweep.ir.activation import choose_output
from ortsweep.objectives import objective_named


def arranged_outputs(result: Any, wanted: str | None, loss: str) -> dict[str, Tensor]:
    """Returns the result's tensors by name, with the one for the loss first. Caches and other objects are left out."""
    named = dict(_tensors(result, ""))
    if not named:
        raise UserError(f"`forward` returned {type(result).__name__}. Return a tensor, or a tuple or dict of them.")
    first = choose_output(list(named), wanted, objective_named(loss).output_is_loss)
    return {first: named[first]} | named


def _tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name or "0", value
        return
    parts: Any = ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif dataclasses.is_dataclass(value):
        parts = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, tuple | list):
        parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    for key, part in parts:
        yield from _tensors(part, f"{name}.{key}" if name else str(key))
