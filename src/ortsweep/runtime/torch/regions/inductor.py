"""Has Inductor compile a region for all sizes. It is the only module that uses Inductor."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ortsweep.machine import cache_dir
from ortsweep.runtime.torch.operators import registry
from ortsweep.runtime.torch.regions.signature import Signature

_CACHE = "TORCHINDUCTOR_CACHE_DIR"


class Kernels(NamedTuple):
    """A compiled region."""

    run: Callable[..., Sequence[Tensor]]  # takes the symbols' values, and then the tensors among the inputs
    take: Callable[[Sequence[int]], bool]  # whether they hold for those values, with 32-bit offsets for one


def compile_region(
    function: Callable[..., Any], signature: Signature, device: torch.device, deterministic: bool
) -> Kernels:
    """`function` takes inputs of that signature, and returns a tuple of tensors."""
    trace = None
    with contextlib.suppress(RuntimeError):  # the typical sizes may be more than a table of the model holds
        trace = _Trace(function, signature, device, signature.typical_values())
    if trace is None or not trace.holds_for(signature.tried):
        trace = _Trace(function, signature, device, signature.tried)
    with tracing(TracingContext(trace.mode)):
        return Kernels(lowered(trace.graph, trace.inputs, device, deterministic), trace.holds_for)


class _Trace:
    """The function in aten's operators. Its sizes are symbols, and a choice that depends on them goes by `values`."""

    def __init__(
        self, function: Callable[..., Any], signature: Signature, device: torch.device, values: Sequence[int]
    ) -> None:
        self._sizes = sizes = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True)
        symbols: list[Any] = []
        for number, value in enumerate(values):
            symbol = sizes.create_symbol(value, source := LocalSource(f"size{number}"), DimDynamic.DYNAMIC)
            symbols.append(sizes.create_symintnode(symbol, hint=value, source=source))
        self._symbols, self.inputs = {each.node.expr: each for each in symbols}, list(symbols)
        with self.mode:
            for kind, *layout in signature.forms:
                if isinstance(kind, torch.dtype):
                    shape, strides = ([term.at(symbols) for term in terms] for terms in layout)
                    self.inputs.append(torch.empty_strided(shape, strides, dtype=kind, device=device))

        def flat(*inputs: Any) -> Any:
            return function(*signature.arranged(inputs[: len(symbols)], iter(inputs[len(symbols) :])))

        with registry.tracing():
            self.graph = make_fx(flat, tracing_mode="symbolic")(*self.inputs)
        self._traced_guards = len(sizes.guards)

    def holds_for(self, values: Sequence[int]) -> bool:
        """Whether these values would have led to the same choices, Inductor's included."""
        known = dict(zip(self._symbols, values, strict=True))
        are_free = all(self._symbols[name].node.expr.subs(known) == value for name, value in known.items())
        return are_free and all(each.subs(known) for each in self._conditions())

    def _conditions(self) -> Iterator[sympy.Basic]:
        for number, guard in enumerate(self._sizes.guards):
            # Inductor asks whether a sum is long enough for a better method, which is right for a short one too.
            is_tuning = number >= self._traced_guards and getattr(guard.expr, "lts", guard.expr).is_Integer
            # That two sizes differ has only ruled out a shortcut, such as a view in the place of a copy.
            if not is_tuning and not isinstance(guard.expr, sympy.Ne):
                yield guard.expr


def lowered(graph: fx.GraphModule, inputs: list[Any], device: torch.device, deterministic: bool) -> Callable[..., Any]:
    """Returns the kernels for a graph of aten's operators, from the cache if they are there."""
    if os.environ.get(_CACHE) in (None, default_cache_dir()):  # torch writes its default there by itself
        os.environ[_CACHE] = str(cache_dir() / "regions" / (_processor() if device.type == "cpu" else device.type))
    # Inductor otherwise picks among orders of summation by timing them. Its workers would take longer to start.
    options = {"deterministic": deterministic, "compile_threads": 1, "cpp.dynamic_threads": True}
    return torch._inductor.compile(graph, inputs, options)


def _processor() -> str:
    """Inductor builds for the very processor that it runs on, and nodes that share the cache may differ."""
    flags = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags"))
    return hashlib.sha256(f"{flags} {torch.backends.cpu.get_cpu_capability()}".encode()).hexdigest()[:10]
