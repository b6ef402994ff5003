"""The table of operators. A function's signature says how a node becomes a call of it.

Positional parameters are the node's inputs. One that cannot be a `Tensor` needs a constant, and gets Python numbers. A
`Tensor | float` gets a number if the input is a constant without axes. Keyword-only parameters are the node's
attributes, except for these, which a function may ask for:

- `options`: what the machine and the settings allow.
- `wanted`: for each output of the node, whether anything reads it.
- `out`: memory that the result belongs in. Using it spares a copy, and is optional.

A function changes nothing but `out`. It indexes with methods such as `narrow`, since brackets fail on the fake CUDA
tensors that the tests use.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from onnx import TensorProto
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

NARROW = (torch.float16, torch.bfloat16)
DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.INT64: torch.int64,
    TensorProto.INT32: torch.int32,
    TensorProto.INT16: torch.int16,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
    TensorProto.BOOL: torch.bool,
}


class KernelOptions(NamedTuple):
    """What decides an operator's choice of kernel, beside its inputs."""

    deterministic: bool = True
    gpu_generation: int = 0
    """The major number of the GPU's compute capability."""
    keeps_all: bool = False
    """A kernel that would draw its own dropout mask keeps every element, as the guard's keys have the others do."""
    has_triton: bool = False
    fuses: bool = False
    """The graph's light operators run in compiled regions."""


class Cost(Enum):
    """Whether an operator may be part of a fused region."""

    HEAVY = auto()  # no: it is a library's kernel, or draws, or must make a tensor of its own
    LIGHT = auto()
    CHEAP = auto()  # it works element by element, and may also be repeated where that spares storing its result


_IS_TRACED = ContextVar("is_traced", default=False)
is_traced = _IS_TRACED.get
"""Whether tensors have no values now. A light operator then takes the form that fuses best."""


@contextmanager
def tracing() -> Iterator[None]:
    """Meanwhile, `is_traced` is true."""
    token = _IS_TRACED.set(True)
    try:
        yield
    finally:
        _IS_TRACED.reset(token)


@dataclass(frozen=True)
class Operator:
    """The function that computes an ONNX operator, and what translation must know to call it."""

    function: Callable[..., Any]
    inputs: list[tuple[Any, ...]]
    """The types that each positional parameter takes. Further inputs are like the last."""
    keywords: frozenset[str]
    accepts: Callable[[dict[str, Any]], bool] | None = None
    """Takes a node's attributes, where the function does not cover all their values."""
    shortcut: Callable[..., tuple[Any, ...] | None] | None = None
    """Takes constant inputs as arrays. May return Python values, which then stand for the node's outputs."""
    spares: Callable[..., Collection[int]] | None = None
    """Takes the options, the first input and the attributes. Returns the inputs that it will not read."""
    cost: Cost = Cost.HEAVY

    def takes(self, slot: int, kind: type) -> bool:
        return kind in self.inputs[min(slot, len(self.inputs) - 1)]


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **hooks: Any) -> Callable[[Function], Function]:
    """Registers a function for these ONNX operators.

    Its positional parameters are the node's inputs, and its keyword-only ones the attributes. `hooks` are the optional
    fields of `Operator`.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        positional = (each.annotation for each in parameters if each.kind != each.KEYWORD_ONLY)
        keywords = frozenset(each.name for each in parameters if each.kind == each.KEYWORD_ONLY)
        inputs = [(kind, *get_args(kind)) for kind in positional]
        OPERATORS.update(dict.fromkeys(names, Operator(function, inputs, keywords, **hooks)))
        return function

    return register


light = partial(operator, cost=Cost.LIGHT)
cheap = partial(operator, cost=Cost.CHEAP)


def widened(x: Tensor) -> Tensor:
    """Returns a 16-bit tensor in float32, and any other as it is."""
    return x.float() if x.dtype in NARROW else x


def joined(parts: list[Tensor]) -> Tensor:
    """Concatenates tensors along the first axis, without a copy if there is only one."""
    return torch.cat(parts) if len(parts) > 1 else parts[0]
