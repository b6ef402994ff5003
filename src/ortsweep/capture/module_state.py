"""Finds what a module holds from one call to the next, changes it for a trial run, and puts it back."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LIBRARIES = ("torch.", "transformers.", "peft.", "ortsweep.")
_DEPTH = 2  # of helper objects, dicts and lists below a submodule
_LONGEST = 200  # a longer dict or list is a table, and no counter


def owner_of(module: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    """Returns the submodule that a dotted name leads to, and the name's last part."""
    *path, last = name.split(".")
    return functools.reduce(getattr, path, module), last  # TorchScript has no `get_submodule`


@contextmanager
def buffers_restored(module: torch.nn.Module) -> Iterator[dict[str, Tensor]]:
    """Puts the module's float buffers back afterwards, as objects and as values. Yields copies of those values."""
    buffers = {name: each for name, each in module.named_buffers() if each.is_floating_point()}
    values = {name: each.detach().clone() for name, each in buffers.items()}
    try:
        yield values
    finally:
        for name, buffer in buffers.items():
            owner, last = owner_of(module, name)
            if getattr(owner._buffers[last], "shape", None) == values[name].shape:  # one that has grown is a cache
                buffer.data = values[name]
                owner._buffers[last] = buffer.detach_() if buffer.grad_fn else buffer


@contextmanager
def weights_shaken(weights: list[torch.nn.Parameter], by: float) -> Iterator[None]:
    """Meanwhile, random numbers of about that size are added to these weights."""
    originals, generator = [weight.data for weight in weights], torch.Generator().manual_seed(0)
    for weight in weights:
        weight.data = weight.data + by * torch.rand(weight.shape, generator=generator).to(weight.dtype)
    try:
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original


class Held(NamedTuple):
    """A number or a tensor, and where it is kept."""

    holder: Any
    key: Any
    value: Any  # the number, or for a tensor of several its norm
    is_single: bool

    def put(self, number: Any) -> None:
        """Stores another number there, in the same type."""
        old = self.holder[self.key]
        self.holder[self.key] = torch.tensor(number).to(old).view_as(old) if isinstance(old, Tensor) else number


def held_values(module: torch.nn.Module) -> dict[str, Held]:
    """Returns all numbers and tensors but weights and float buffers, also in helper objects and in globals."""
    found: dict[str, Held] = {}
    of_every_module = vars(torch.nn.Module())
    for path, part in module.named_modules():
        prefix = f"{path}." if path else ""
        own = {key: value for key, value in vars(part).items() if key not in of_every_module}
        found |= _held_in(own, vars(part), prefix, _DEPTH)
        whole = {key: each for key, each in part.named_buffers(recurse=False) if not each.is_floating_point()}
        found |= _held_in(whole, part._buffers, prefix, 0)
    for names in own_globals(module):
        found |= _held_in(names, names, "", 0)
    return found


def own_globals(module: torch.nn.Module) -> list[dict[str, Any]]:
    """Returns the globals of each of the user's files that defines a part of the module."""
    classes = {base for part in module.modules() for base in type(part).__mro__}
    spaces = [each.__globals__ for kind in classes for each in vars(kind).values() if isinstance(each, FunctionType)]
    return list({id(each): each for each in spaces if not each.get("__name__", "").startswith(_LIBRARIES)}.values())


def _held_in(items: Mapping[Any, Any], holder: Any, prefix: str, depth: int) -> dict[str, Held]:
    found: dict[str, Held] = {}
    for key, value in items.items():
        name = f"{prefix}{key}"
        if isinstance(value, Real) and not isinstance(value, bool):
            found[name] = Held(holder, key, value, is_single=True)
        elif type(value) is Tensor:
            is_single = value.numel() == 1
            found[name] = Held(holder, key, (value if is_single else value.float().norm()).item(), is_single)
        elif depth and not isinstance(value, torch.nn.Module | Tensor | ModuleType | type):
            inner = value if isinstance(value, dict | list) else getattr(value, "__dict__", {})
            if len(inner) <= _LONGEST:
                parts = dict(enumerate(inner)) if isinstance(inner, list) else inner
                found |= _held_in(parts, inner, f"{name}.", depth - 1)
    return found
