"""Tells whether two runs of a module compute in the same way, also where their values happen to be equal."""

import dis
import hashlib
import io
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ortsweep.capture.module_state import buffers_restored
from ortsweep.capture.watching import READING, writes_in_place


class Lineage(TorchFunctionMode):
    """Gives each tensor a hash of the calls and the Python values that have made it from the `known` tensors."""

    def __init__(self, known: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._made = WeakIdKeyDictionary({tensor: name for name, tensor in known.items()})
        self._bases = WeakIdKeyDictionary()  # of each view
        self._writes = WeakIdKeyDictionary()  # by base, since a write shows in all views

    def of(self, value: Any) -> str:
        if isinstance(value, slice):
            return str([self.of(each) for each in (value.start, value.stop, value.step)])
        if not isinstance(value, Tensor):
            return str(value.tobytes() if hasattr(value, "tobytes") else "" if " at 0x" in repr(value) else value)
        if value not in self._made:  # a constant, or what NumPy has computed
            self._made[value] = _hashed(value.detach().to_dense().tolist())
        return str(self._made[value] + self._writes.get(self._bases.get(value, value), ""))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in READING:
            return func(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        call = _hashed([getattr(getattr(func, "__self__", None), "__name__", ""), name, *kwargs, *map(self.of, given)])
        result = func(*args, **kwargs)
        is_write = writes_in_place(name) or name == "__set__" or kwargs.get("inplace")
        if isinstance(target := args[0] if is_write and args else kwargs.get("out"), Tensor):
            self._writes[self._bases.get(target, target)] = call
        for number, each in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(each, Tensor) and not any(each is other for other in given):
                self._made[each] = f"{call}{number}"
                if args and isinstance(args[0], Tensor) and _share_memory(each, args[0]):
                    self._bases[each] = self._bases.get(args[0], args[0])
        return result


def _hashed(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return not (one.is_sparse or other.is_sparse) and one.untyped_storage() is other.untyped_storage()


class Rejected(Exception):
    """The module's own code has raised an error, as a check of its inputs does."""


@contextmanager
def left_unchanged(module: torch.nn.Module) -> Iterator[None]:
    """For a run that may take an unusual way: puts back the attributes, buffers and hooks of all submodules."""
    with ExitStack() as stack:
        stack.enter_context(buffers_restored(module))
        for part in module.modules():
            stack.enter_context(mock.patch.dict(vars(part)))
            # transformers adds hooks in a first call, and notes that in an attribute.
            for held in (part._buffers, part._forward_hooks, part._forward_pre_hooks):
                stack.enter_context(mock.patch.dict(held))
        yield


def misled(module: torch.nn.Module, run: Callable[[], list[str]]) -> list[str] | Exception:
    """Returns the lineages of a run in which the module is told something untrue, or else what that has raised."""
    with left_unchanged(module), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        try:
            with mock.patch("logging.Logger.handle"):  # what it reports has not happened
                return run()
        except SystemExit:
            return Rejected()
        except Exception as error:
            return Rejected() if _is_deliberate(error) else error


def _is_deliberate(error: Exception) -> bool:
    """Whether a `raise` or an `assert` outside of any operator has raised it."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or any(frame.f_code.co_name == "__torch_function__" for frame in frames):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
