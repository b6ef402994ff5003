"""Finds an `if` on the data that the graph lacks, however rarely the data takes it.

No choice of samples is sure to. So the module is given other answers where it reads a tensor into Python. A read is
harmless if each answer leaves the computation as it is, or makes the module raise an error.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ortsweep.capture.lineage import Lineage, Rejected, left_unchanged, misled
from ortsweep.capture.source import Source
from ortsweep.capture.watching import READING, Visit, caller, calling_frame, takes_only_the_shape

_SELECTING = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"}  # the data decides their size
_MEASURING = {"__len__", "numel", "nelement", "size", "shape"}
_MOST_VISITS = 48  # that are tried, of one place
_MOST_NAMED_NUMBERS = 12
_FAR = 10**4  # a loop that is misled by as much still ends soon

Answers = Mapping[Visit, Any]


class _Read(NamedTuple):
    visit: Visit
    others: list[Any]  # the answers that it might have got


def frozen_choice(source: Source) -> str | None:
    """Returns a place in the user's code at which a value of the data or the weights decides what is computed."""
    return None if source.is_scripted else _choice_in(source, training=False) or _choice_in(source, training=True)


def _choice_in(source: Source, training: bool) -> str | None:
    data = [*source.inputs.values(), *(each for each in source.module.parameters() if each.requires_grad)]
    with torch.no_grad(), left_unchanged(source.module), _Misleading(data, {}) as truthful:
        source.run(source.inputs, training)
    if not truthful.reads:
        return None

    def run(answers: Answers) -> tuple[list[str] | Exception, list[_Read]]:
        misleading = _Misleading(data, answers)

        def lineages() -> list[str]:
            torch.default_generator.manual_seed(0)
            with Lineage(source.tensors() | source.inputs) as lineage, misleading:
                outputs = source.run(source.inputs, training)
            return [lineage.of(each) for each in (*outputs, *source.module.buffers()) if each.is_floating_point()]

        with torch.random.fork_rng([]), torch.no_grad():
            return misled(source.module, lineages), misleading.reads

    usual, reads = run({})
    if isinstance(usual, Exception):
        raise usual

    def search(answers: Answers, reads: list[_Read], seen: set[Visit]) -> str | None:
        """Goes on with the reads that only an untrue answer leads to, as in `if a.any() and b.any()`."""
        harmless: dict[Visit, Any] = {}
        for visit, others in reads:
            for other in others:
                found, later = run(changed := {**answers, visit: other})
                # An untrue number may be out of any range, but both ways of an `if` are meant to run.
                if isinstance(found, Rejected) or (isinstance(found, Exception) and not isinstance(other, bool)):
                    continue
                if found != usual:
                    return visit[0]
                harmless.setdefault(visit, other)
                new = [each for each in later if each.visit not in seen]
                if place := search(changed, new, seen | {each.visit for each in new}):
                    return place
        found = run({**answers, **harmless})[0] if len(harmless) > 1 else usual
        return next(iter(harmless))[0] if isinstance(found, list) and found != usual else None

    return search({}, reads, {each.visit for each in reads})


class _Misleading(TorchFunctionMode):
    """Lists the reads of what depends on `data`, and gives some of them the `answers`."""

    def __init__(self, data: list[Tensor], answers: Answers) -> None:
        super().__init__()
        self._is_selection = WeakIdKeyDictionary(dict.fromkeys(data, False))  # of all that depends on the data
        self._answers, self._visits = answers, Counter[str]()
        self.reads: list[_Read] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x in self._is_selection]
        if not tensors or (takes_only_the_shape(name, args) and name != "new_tensor"):
            return result
        is_selection = any(self._is_selection[x] for x in tensors)
        if name in READING or (name in _MEASURING and is_selection):
            place, is_in_library = caller()
            visit = place, self._visits[place]
            self._visits[place] += 1
            if not is_in_library and visit[1] < _MOST_VISITS:
                self.reads.append(_Read(visit, [*_other_answers(result, args[0], name in _MEASURING)]))
            return _answered(func, args, result, self._answers[visit]) if visit in self._answers else result
        is_selection |= name in _SELECTING or (name, len(args)) == ("where", 1)
        is_selection |= name == "__getitem__" and any(x.dtype == torch.bool and x is not args[0] for x in tensors)
        for each in args[:1] if name == "__setitem__" else tree_leaves(result):
            if isinstance(each, Tensor):
                self._is_selection[each] = is_selection and name != "__setitem__"
        return result


def _other_answers(result: Any, tensor: Tensor, is_size: bool) -> Iterator[Any]:
    """Numbers near and far, and those that the reading code names, since it may ask for equality with one."""
    if isinstance(result, bool):
        yield not result
    elif tensor.dtype == torch.bool and not is_size:
        yield from (0, 1)
    else:
        frame = calling_frame(sys._getframe())
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {}).values()
        used = (frame.f_globals.get(name) for name in frame.f_code.co_names)
        within_reach = (*frame.f_code.co_consts, *used, *frame.f_locals.values(), *attributes)
        named = (x for x in within_reach if isinstance(x, int | float) and not isinstance(x, bool))
        numbers = [0, 1, -1, 2, _FAR, -_FAR, *list(dict.fromkeys(named))[:_MOST_NAMED_NUMBERS]]
        if tensor.is_floating_point() and not is_size:
            yield from dict.fromkeys([*numbers, 1e30, -1e30, math.inf, math.nan])
        else:
            yield from dict.fromkeys(int(x) + step for x in numbers if math.isfinite(x) for step in (0, 1))


def _answered(func: Any, args: Any, result: Any, answer: Any) -> Any:
    """Returns what the read gives if each element of the tensor, or the number of its rows, is `answer`."""
    if isinstance(result, torch.Size):
        return torch.Size([answer, *result[1:]])
    if isinstance(result, bool | int | float):
        return type(result)(answer)
    return func(torch.full_like(args[0], answer), *args[1:])
