"""Watches a module run: where each tensor comes from, which values Python reads, and what is written in place."""

import sys
from collections import Counter
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

DATA, CHANCE = "data", "chance"  # a tensor's origins. Any other is the name of a buffer
READING = {"__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy", "equal"}
READING |= {"allclose", "is_nonzero", "__contains__"}
_TAKING_ONLY_THE_SHAPE = ("new_", "uniform_", "normal_")
_LIBRARIES = ("transformers.", "peft.", "ortsweep.", "torch.distributions")  # whose reads are checks and shortcuts

Visit = tuple[str, int]  # a place in the code, and how often the run has been there before


class Read(NamedTuple):
    """One time that a tensor's value became a Python value."""

    place: str
    is_in_library: bool
    origins: frozenset[str]
    value: str
    is_float: bool


def writes_in_place(name: str) -> bool:
    """Whether the function of that name changes the values of its first argument."""
    return name == "__setitem__" or (name.endswith("_") and not name.endswith(("__", "requires_grad_")))


def takes_only_the_shape(name: str, args: Any) -> bool:
    """Whether the result of that call is the same for any values in its first argument."""
    return name.startswith(_TAKING_ONLY_THE_SHAPE) or name.endswith("_like") or (name, len(args)) == ("bernoulli_", 2)


class Watcher(TorchFunctionMode):
    """With `misreading_at`, the floats that are read at that place come out a little wrong."""

    def __init__(self, origins: Mapping[Tensor, str], misreading_at: str | None = None) -> None:
        super().__init__()
        self._origins = WeakIdKeyDictionary({tensor: frozenset([origin]) for tensor, origin in origins.items()})
        self._misreading_at = misreading_at
        self._written = set[int]()
        self.reads: list[Read] = []
        self.batch_norm_updates = Counter[str]()

    def has_written(self, tensor: Tensor) -> bool:
        """Whether its memory was written to, under any name and even with the values that it had."""
        return _address(tensor) in self._written

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, generator = kwargs or {}, torch.get_rng_state()
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        origins = frozenset().union(*(self._origins.get(each, ()) for each in tensors))
        if func is torch.nn.functional.batch_norm and kwargs["training"]:
            self.batch_norm_updates.update(x for each in args[1:3] if each is not None for x in self._origins[each])
            origins = self._origins.get(args[0], frozenset())
        if name in READING and origins:
            self.reads.append(read := Read(*caller(), origins, repr(result), isinstance(result, float)))
            if read.is_float and read.place == self._misreading_at:
                return 1.1 * result + 0.01
        if takes_only_the_shape(name, args):
            origins = frozenset()
        if not torch.equal(generator, torch.get_rng_state()):
            origins |= {CHANCE}

        changed = [args[:1] if writes_in_place(name) or name == "__set__" else (), kwargs.get("out")]
        changed += [args[1:2] if kwargs.get("max_norm") is not None else ()]  # an embedding shrinks its own rows
        self._written.update(_address(each) for each in tree_leaves(changed) if isinstance(each, Tensor))
        made = args[:1] if name == "__setitem__" else tree_leaves(result)
        self._origins.update({each: origins for each in made if isinstance(each, Tensor)})
        return result


def _address(tensor: Tensor) -> int:
    return -1 if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def calling_frame(frame: FrameType) -> FrameType:
    """From within a mode, returns the frame that called the function which it is handling."""
    while frame.f_back and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_back and _only_passes_on(frame):
        frame = frame.f_back
    return frame


def _only_passes_on(frame: FrameType) -> bool:
    owner = frame.f_globals.get("__name__", "")
    is_torch = owner.startswith("torch.") and not owner.startswith(_LIBRARIES)
    return is_torch or frame.f_code.co_name == "__torch_function__"


def caller() -> tuple[str, bool]:
    """Returns the place that called the function which a mode is handling, and whether it is in a library."""
    frame = calling_frame(sys._getframe())
    is_in_library = frame.f_globals.get("__name__", "").startswith(_LIBRARIES)
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}", is_in_library
