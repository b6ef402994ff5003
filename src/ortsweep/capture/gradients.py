"""Keeps in a trace what PyTorch says of gradients: `detach()`, and the `backward` of an autograd.Function."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

from ortsweep.errors import UserError

STOP_ATTRIBUTE = "stops_gradient"  # of an Identity, until the trace has ended
_KINDS = ("elementwise", "derivative")  # a `backward` is a factor on each element of the gradient, or forward's own


class _Stop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_non_differentiable(copy := x.clone())
        return copy

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        return graph.op("Identity", x, **{f"{STOP_ATTRIBUTE}_i": 1}).setType(x.type())


def stopped(x: Any) -> Any:
    """`x.detach()`, in a form that the exporter keeps. What has no gradient is returned as it is."""
    with torch._C.DisableTorchFunction():
        return _Stop.apply(x) if isinstance(x, Tensor) and x.requires_grad else x


def straight_through(x: Tensor, values: Tensor) -> Tensor:
    """Returns these values, with the gradient of `x`."""
    return x - stopped(x) + stopped(values)


def overwritten(x: Tensor, values: Tensor) -> Tensor:
    """Gives `x` other values and keeps its gradient, as a write that autograd does not see would."""
    with torch.enable_grad():
        return x.copy_(straight_through(x, values))


class _Context:
    """Stands in for the `ctx` of an autograd.Function."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(isinstance(each, Tensor) and each.requires_grad for each in arguments)
        self.saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = self.saved_variables = tensors

    def _ignore(self, *_: Any) -> None:
        """Nothing is written in place here, and every gradient is a tensor."""

    mark_dirty = mark_non_differentiable = set_materialize_grads = save_for_forward = _ignore


@contextmanager
def custom_gradients_kept() -> Iterator[None]:
    """Within this, an autograd.Function is traced as plain operators whose gradient is its `backward`."""

    def apply(function: Any, *arguments: Any) -> Any:
        if function is _Stop:
            return super(_SingleLevelFunction, function).apply(*arguments)
        if function is CheckpointFunction:  # it saves memory, and changes no value
            return arguments[0](*arguments[2:])
        has_gradient = torch.is_grad_enabled() and any(_Context(arguments).needs_input_grad)
        return _with_its_backward(function, arguments) if has_gradient else _forward(function, arguments)[0]

    # This class lies between Function and its C++ base, so an `apply` that was looked up earlier is caught too.
    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply)):
        yield


def _forward(function: Any, arguments: Sequence[Any], context: _Context | None = None) -> tuple[Any, _Context]:
    context = context or _Context(arguments)
    if function.setup_context is _SingleLevelFunction.setup_context:
        return function.forward(context, *arguments), context
    result = function.forward(*arguments)
    function.setup_context(context, tuple(arguments), result)
    return result, context


def _backward(function: Any, context: _Context, *incoming: Any) -> list[Tensor | None]:
    gradients = function.backward(context, *incoming)
    return list(gradients) if isinstance(gradients, tuple | list) else [gradients]


def _with_its_backward(function: Any, arguments: Sequence[Any]) -> Any:
    with untraced():
        # Also at larger inputs, where a backward pass that saturates shows.
        larger = [10 * x if isinstance(x, Tensor) and x.requires_grad else x for x in arguments]
        kinds = (
            kind
            for kind in _KINDS
            if _is_of(kind, function, arguments, _close) and _is_of(kind, function, larger, _not_far)
        )
        kind = next(kinds, None)
    if kind is None:
        raise UserError(
            f"The `backward` of {function.__name__} is neither the derivative of its `forward`, nor a factor on each "
            "element of the gradient. Write it with plain operators and `detach()`; to clip, set `optimizer.max_norm`."
        )
    if kind == "derivative":
        return _forward(function, arguments)[0]
    copies = [stopped(each).clone() if isinstance(each, Tensor) else each for each in arguments]
    result, context = _forward(function, copies, _Context(arguments))
    result = stopped(result)
    for x, slope in zip(arguments, _backward(function, context, torch.ones_like(result)), strict=False):
        if slope is not None and isinstance(x, Tensor) and x.requires_grad:
            result = result + (x - stopped(x)) * slope  # adds zero, with the gradient `slope`
    return result


def _is_of(kind: str, function: Any, arguments: Sequence[Any], agree: Callable[[Tensor, Tensor], bool]) -> bool:
    """Whether the function's `backward` is of that kind at these arguments."""
    leaves = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in arguments]
    slots = [slot for slot, needed in enumerate(_Context(leaves).needs_input_grad) if needed]

    def copies() -> list[Any]:
        return [each.clone() if isinstance(each, Tensor) else each for each in leaves]

    def gradients(context: _Context, *incoming: Any) -> list[Tensor]:
        with torch.no_grad():
            found = _backward(function, context, *(each.clone() for each in incoming))
        return [torch.zeros_like(leaves[slot]) if (each := found[slot]) is None else each for slot in slots]

    with torch.no_grad():
        result, context = _forward(function, copies(), _Context(leaves))
    results = result if isinstance(result, tuple) else (result,)
    # Large, so that a backward pass that clips shows.
    incoming = [1e4 * torch.randn(each.shape, generator=torch.Generator().manual_seed(0)) for each in results]
    expected = gradients(context, *incoming)
    if kind == "elementwise":
        if not isinstance(result, Tensor) or any(each.shape != result.shape for each in expected):
            return False
        found = [slope * incoming[0] for slope in gradients(context, torch.ones_like(result))]
    else:
        result = _forward(function, copies())[0]
        pairs = zip(result if isinstance(result, tuple) else (result,), incoming, strict=True)
        total = sum(((each * weight).sum() for each, weight in pairs), torch.zeros(()))
        if not total.requires_grad:
            return False
        found = list(torch.autograd.grad(total, [leaves[slot] for slot in slots], materialize_grads=True))
    return all(map(agree, expected, found))


def _close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool((one - other).norm() <= 1e-4 * one.norm())


def _not_far(one: Tensor, other: Tensor) -> bool:
    """For enlarged inputs, which lose more to rounding, and where an overflow says nothing."""
    return one.shape == other.shape and not (one - other).norm() > 1e-2 * one.norm()


@contextmanager
def untraced() -> Iterator[None]:
    """What is computed within this stays out of the graph."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
