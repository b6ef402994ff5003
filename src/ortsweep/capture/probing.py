"""Runs a module before it is traced, to find what a trace would freeze: state, chance and choices made in Python."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ortsweep.capture.draws import FixedDraws
from ortsweep.capture.module_state import Held, buffers_restored, held_values, weights_shaken
from ortsweep.capture.scratch import scratch_buffers
from ortsweep.capture.source import Source
from ortsweep.capture.watching import CHANCE, DATA, Read, Watcher
from ortsweep.errors import UserError, list_some

_RUNS_FOR_OUTSIDE_CHANCE = 30
_RUNS_FOR_CHOICES = 6
_LATER_COUNTS = (999, 1000, 10**7)
_AS_A_BUFFER = "Keep it in a float buffer, with `register_buffer`, and compute with it as a tensor."


class Findings(NamedTuple):
    """What the trace must know of a module."""

    state: list[str]  # the buffers that `forward` changes, except for the statistics of an ordinary BatchNorm
    value_reads: list[str]  # the places in the user's code that turn data into Python values
    scratch: list[str]  # the buffers that it fills anew in each call, and which so are no state


class _Run(NamedTuple):
    watcher: Watcher
    written: list[str]  # the buffers that training wrote
    results: list[Tensor]  # both modes' outputs, and those buffers


@torch.no_grad()
def probe(source: Source) -> Findings:
    """Runs the module on its example inputs, and refuses one whose behaviour a single graph cannot hold."""
    # A gate that starts at zero would hide all that lies before it.
    uniform = [x for x in source.module.parameters() if x.requires_grad and x.numel() and x.min() == x.max()]
    with weights_shaken(uniform, by=0.1):
        return _probe(source)


def _probe(source: Source) -> Findings:
    norms, held, generators = _weight_norms(source), held_values(source.module), _outside_generators()
    first = _observe(source)
    _refuse_writes_to_weights(source, first.watcher, norms)
    reads = first.watcher.reads
    scratch = [] if source.is_scripted else scratch_buffers(source, first.written)
    state = [name for name in first.written if first.watcher.batch_norm_updates[name] != 1 and name not in scratch]
    if source.is_scripted and (state := [x for x in state if not x.endswith(("running_mean", "running_var"))]):
        raise UserError(
            f"TorchScript changes {list_some(state)}, which cannot be carried. Leave out `torch.jit.script`."
        )
    for read in reads:
        if read.origins.intersection(state) and DATA not in read.origins:
            raise UserError(
                f"{read.place} reads the changing buffer {list_some(read.origins.intersection(state))} into Python, "
                "so the export would freeze it. Compute with it as a tensor, and choose with `torch.where`."
            )
    if any(map(_is_of_chance, reads)):
        _refuse_choices_by_chance(source)

    def differs(misreading_at: str | None = None) -> bool:
        return not all(map(_same, first.results, _observe(source, misreading_at=misreading_at).results))

    if generators != _outside_generators() and any(differs() for _ in range(_RUNS_FOR_OUTSIDE_CHANCE)):
        raise UserError(
            "`forward` draws random numbers from NumPy or from `random`, so the export would freeze one outcome. "
            "Draw them with `torch.rand`, or turn that off (`apply_spec_augment` in transformers' speech models)."
        )
    _refuse_other_state(source, held, differs)
    own = [read for read in reads if DATA in read.origins and not read.is_in_library]
    for place in dict.fromkeys(read.place for read in own if read.is_float):
        if differs(misreading_at=place):
            raise UserError(
                f"{place} reads a number into Python that changes with the data or the weights, and the result "
                "depends on it. The export would freeze it. Keep it a tensor, with `detach()` in place of `item()`."
            )
    return Findings(state, list(dict.fromkeys(read.place for read in own)), scratch)


def _observe(source: Source, seed: int = 0, misreading_at: str | None = None) -> _Run:
    """Runs the module in both modes."""
    module = source.module
    origins = {each: name for name, each in module.named_buffers()}
    origins |= dict.fromkeys([*source.inputs.values(), *(x for x in module.parameters() if x.requires_grad)], DATA)
    with torch.random.fork_rng([]), Watcher(origins, misreading_at) as watcher:
        torch.default_generator.manual_seed(seed)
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
    return _Run(watcher, written, [*results, *(after[name] for name in written)])


def _same(one: Tensor, other: Tensor) -> bool:
    """Compares in pieces, since `allclose` takes several times the memory of its operands, which may be logits."""
    pieces = zip(one.reshape(-1).split(2**20), other.reshape(-1).split(2**20), strict=True)
    with torch._C.DisableTorchFunction():  # or a watcher would take this for a read of the module's
        return one.shape == other.shape and all(torch.allclose(*x, 1e-4, 1e-6, equal_nan=True) for x in pieces)


def _weight_norms(source: Source) -> dict[str, str]:
    return {name: repr(weight.float().norm().item()) for name, weight in source.module.named_parameters()}


def _refuse_writes_to_weights(source: Source, watcher: Watcher, norms: dict[str, str]) -> None:
    def moved(before: dict[str, str]) -> list[str]:
        return [name for name, norm in _weight_norms(source).items() if norm != before.get(name)]

    names, written = moved(norms), [each for each in source.module.parameters() if watcher.has_written(each)]
    for by in (100.0, -100.0) if written and not names else ():  # clamping changes nothing until the weight has grown
        with weights_shaken(written, by):
            norms = _weight_norms(source)
            _observe(source)
            names = names or moved(norms)
    if names:
        raise UserError(
            f"`forward` itself changes the weight {list_some(names)}. Only the optimizer may. "
            "Compute the changed value as a new tensor, or keep it in a buffer."
        )


def _is_of_chance(read: Read) -> bool:
    return CHANCE in read.origins and DATA not in read.origins


def _refuse_choices_by_chance(source: Source) -> None:
    """LayerDrop draws a number and compares it in Python, which is harmless at a rate of 0."""
    runs = []
    for seed in range(_RUNS_FOR_CHOICES):
        with FixedDraws(0.0, -9.0, keeps=True) if seed % 2 else FixedDraws(1 - 2**-24, 9.0, keeps=False):
            runs.append(filter(_is_of_chance, _observe(source, seed).watcher.reads))
    for first, *others in zip(*runs, strict=False):
        if set(others) != {first}:
            raise UserError(
                f"{first.place} makes a choice in Python from a random number, so the export would freeze one "
                "outcome. Set its rate to 0 (`layerdrop` in transformers), or choose with `torch.where`."
            )


def _refuse_other_state(source: Source, before: dict[str, Held], differs: Callable[[], bool]) -> None:
    now = held_values(source.module)
    changed = [name for name, held in now.items() if name not in before or before[name].value != held.value]
    if differs():
        what = list_some(changed) if changed else "something that is no float buffer"
        raise UserError(
            f"`forward` changes {what}, and then gives other results. That cannot be carried. {_AS_A_BUFFER}"
        )
    counters = [name for name in changed if name in before and before[name].is_single and now[name].is_single]
    if not counters:
        return

    def gradients_at(count: int | None) -> list[Tensor]:
        for name in counters:
            now[name].put(before[name].value if count is None else type(before[name].value)(count))
        return _gradient_norms(source)

    first = gradients_at(None)
    for count in _LATER_COUNTS:
        if not all(map(_same, first, gradients_at(count))) or differs():
            raise UserError(f"`forward` counts in {list_some(counters)}, and later gives other results. {_AS_A_BUFFER}")
    for name in counters:
        now[name].put(before[name].value)


def _gradient_norms(source: Source) -> list[Tensor]:
    """Returns the output in training, and the size of each weight's gradient, which a schedule may change alone."""
    weights = [each for each in source.module.parameters() if each.requires_grad]
    with torch.random.fork_rng([]), buffers_restored(source.module), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        output = source.run(source.inputs, training=True)[0]
        total = (output * torch.randn(output.shape)).sum()
        found = torch.autograd.grad(total, weights, allow_unused=True) if total.requires_grad else [None] * len(weights)
    norms = torch.tensor([0.0 if each is None else each.to_dense().norm().item() for each in found])
    return [output.detach(), norms.norm(), norms / norms.norm()]


def _outside_generators() -> tuple[Any, ...]:
    _, key, position, *_ = np.random.get_state(legacy=True)
    return random.getstate(), bytes(np.asarray(key)), position
