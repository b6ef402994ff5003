"""Runs a module before it is traced, to find what a trace would freeze: state, chance and choices made in Python."""

import logging
import random
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ortsweep.errors import UserError, list_some
from ortsweep.export.draws import FixedDraws
from ortsweep.export.source import Source

logger = logging.getLogger(__name__)

_DATA, _CHANCE = "data", "chance"  # a tensor's origins. Any other is the name of a buffer
_DRAWING = {"rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "bernoulli", "normal"}
_DRAWING |= {"bernoulli_", "uniform_", "normal_"}
_READING = {"__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy", "equal"}
_TAKING_ONLY_THE_SHAPE = ("new_", "zeros_like", "ones_like", "empty_like", "full_like")
_LIBRARIES = ("transformers.", "peft.")  # whose reads are checks and shortcuts, and not the user's to mend
_RUNS_FOR_OUTSIDE_CHANCE = 30
_LATER_COUNTS = (999, 1000, 10**7)


class Findings(NamedTuple):
    """What the trace must know of a module."""

    state: list[str]  # the buffers that `forward` changes, except for the statistics of an ordinary BatchNorm
    value_reads: list[str]  # the places in the user's code that turn data into Python values


class _Read(NamedTuple):
    place: str
    is_in_library: bool
    origins: frozenset[str]
    value: str


class _Watcher(TorchFunctionMode):
    """Follows where each tensor comes from, and notes each time that Python reads a tensor's value."""

    def __init__(self, origins: Mapping[Tensor, str]) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary({tensor: frozenset([origin]) for tensor, origin in origins.items()})
        self.reads: list[_Read] = []
        self.batch_norm_updates = Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        origins = frozenset().union(*(self._origins.get(each, ()) for each in tensors))
        if func is torch.nn.functional.batch_norm and kwargs["training"]:
            self.batch_norm_updates.update(x for each in args[1:3] if each is not None for x in self._origins[each])
            origins = self._origins.get(args[0], frozenset())
        if name in _READING and origins:
            self.reads.append(_Read(*_caller(), origins, repr(result)))
        if name in _DRAWING or name.startswith(_TAKING_ONLY_THE_SHAPE):
            origins = frozenset([_CHANCE] if name in _DRAWING else [])
        written = args[:1] if name == "__setitem__" else tree_leaves(result)
        self._origins.update({each: origins for each in written if isinstance(each, Tensor)})
        return result


def _caller() -> tuple[str, bool]:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    is_in_library = frame.f_globals.get("__name__", "").startswith(_LIBRARIES)
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}", is_in_library


def owner_of(module: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    """Returns the submodule that a dotted name leads to, and the name's last part."""
    path, _, last = name.rpartition(".")
    return module.get_submodule(path), last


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


@torch.no_grad()
def probe(source: Source) -> Findings:
    """Runs the module on its example inputs, and refuses one whose behaviour a single graph cannot hold."""
    module = source.module
    sums, numbers, generators = _weight_sums(module), _numbers(module), _outside_generators()
    watcher, changed, first = _observe(source)
    if moved := [name for name, total in _weight_sums(module).items() if total != sums[name]]:
        raise UserError(
            f"`forward` itself changes the weight {list_some(moved)}. Only the optimizer may. "
            "Compute the changed value as a new tensor, or keep it in a buffer."
        )
    state = [name for name in changed if watcher.batch_norm_updates[name] != 1]
    for read in watcher.reads:
        if read.origins.intersection(state) and _DATA not in read.origins:
            raise UserError(
                f"{read.place} reads the changing buffer {list_some(read.origins.intersection(state))} into Python, "
                "so the export would freeze it. Compute with it as a tensor, and choose with `torch.where`."
            )
    if any(read.origins == {_CHANCE} for read in watcher.reads):
        _refuse_choices_by_chance(source)
    _refuse_other_state(source, first, numbers, generators != _outside_generators())
    places = (read.place for read in watcher.reads if _DATA in read.origins and not read.is_in_library)
    return Findings(state, list(dict.fromkeys(places)))


def _observe(source: Source) -> tuple[_Watcher, list[str], list[Tensor]]:
    """Runs both modes from one seed. Returns what was watched, the buffers that training wrote, and all results."""
    module = source.module
    origins = {each: name for name, each in module.named_buffers()}
    origins |= dict.fromkeys([*source.inputs.values(), *module.parameters()], _DATA)
    with torch.random.fork_rng([]), _Watcher(origins) as watcher:
        torch.default_generator.manual_seed(0)
        with buffers_restored(module):
            results = source.run(source.inputs, training=False)[:1]
        with buffers_restored(module) as before:
            versions = {name: (each, each._version) for name, each in module.named_buffers()}
            results += source.run(source.inputs, training=True)[:1]
            after = {name: each.clone() for name, each in module.named_buffers() if name in before}
            written = [
                name
                for name, each in module.named_buffers()
                if name in before and each.shape == before[name].shape
                if each is not versions[name][0] or each._version != versions[name][1] or not _same(each, before[name])
            ]
    return watcher, written, [*results, *(after[name] for name in written)]


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True)


def _refuse_choices_by_chance(source: Source) -> None:
    """LayerDrop draws a number and compares it in Python, which is harmless at a rate of 0."""
    reads = []
    for draws in (FixedDraws(0.0, -9.0, keeps=True), FixedDraws(1 - 2**-24, 9.0, keeps=False)):
        with draws:
            reads.append([read for read in _observe(source)[0].reads if read.origins == {_CHANCE}])
    for lowest, highest in zip(*reads, strict=False):
        if lowest != highest:
            raise UserError(
                f"{lowest.place} makes a choice in Python from a random number, so the export would freeze one "
                "outcome. Set its rate to 0 (`layerdrop` in transformers), or choose with `torch.where`."
            )


def _refuse_other_state(source: Source, first: list[Tensor], before: dict[str, Any], drew_outside: bool) -> None:
    def differs() -> bool:
        again = _observe(source)[2]
        return not all(map(_same, first, again))

    if any(differs() for _ in range(_RUNS_FOR_OUTSIDE_CHANCE if drew_outside else 0)):
        raise UserError(
            "`forward` draws random numbers from NumPy or from `random`, so the export would freeze one outcome. "
            "Draw them with `torch.rand`, or turn that off (`apply_spec_augment` in transformers' speech models)."
        )
    remedy = "Keep it in a float buffer, with `register_buffer`, and compute with it as a tensor."
    counters = {name: value for name, value in _numbers(source.module).items() if before.get(name, value) != value}
    if differs():
        what = list_some(counters) if counters else "something that is no float buffer"
        raise UserError(f"`forward` changes {what}, and then gives other results. That cannot be carried. {remedy}")
    counters = {name: value for name, value in counters.items() if not name.endswith("num_batches_tracked")}
    for count in _LATER_COUNTS if counters else ():
        _set_numbers(source.module, dict.fromkeys(counters, count))
        if differs():
            raise UserError(f"`forward` counts in {list_some(counters)}, and later gives other results. {remedy}")
    _set_numbers(source.module, {name: before[name] for name in counters})


def _weight_sums(module: torch.nn.Module) -> dict[str, str]:
    return {name: repr(weight.norm().item()) for name, weight in module.named_parameters()}


def _numbers(module: torch.nn.Module) -> dict[str, Any]:
    """The Python numbers, and the buffers of one whole number, in all submodules."""
    found: dict[str, Any] = {}
    for path, part in module.named_modules():
        own = {key: value for key, value in vars(part).items() if type(value) in (int, float)}
        buffers = part.named_buffers(recurse=False)
        own |= {key: each.item() for key, each in buffers if each.numel() == 1 and not each.is_floating_point()}
        found |= {f"{path}.{key}" if path else key: value for key, value in own.items()}
    return found


def _set_numbers(module: torch.nn.Module, numbers: Mapping[str, Any]) -> None:
    for name, value in numbers.items():
        owner, last = owner_of(module, name)
        if isinstance(held := getattr(owner, last), Tensor):
            held.fill_(value)
        else:
            setattr(owner, last, value)


def _outside_generators() -> tuple[Any, ...]:
    _, key, position, *_ = np.random.get_state(legacy=True)
    return random.getstate(), bytes(np.asarray(key)), position
