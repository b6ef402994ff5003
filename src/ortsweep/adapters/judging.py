"""LoRA for a PyTorch module that knows nothing of it: the judge merges each adapter into its layer's weight.

The chain rule then gives the adapter's gradients from that weight's. So none of the compiler's steps is repeated here.
In a large model, a plain Linear layer's own call runs the adapter beside the weight instead, which takes far less time.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from ortsweep.ir.adapters import adapter_of, rows_of
from ortsweep.ir.program import Program


class Case(Protocol):
    """A program, and the weights with which it is judged."""

    @property
    def program(self) -> Program: ...
    def weight(self, name: str) -> np.ndarray: ...


def merged_weight(case: Case, name: str, training: bool) -> Tensor:
    """Returns the case's weight or tensor of state, with its adapter added to it if it has one."""
    weight = torch.from_numpy(case.weight(name))
    if name in case.program.adapters.tables:
        weight[case.program.adapters.tokens] += torch.from_numpy(case.weight(rows_of(name)))
    if name in case.program.adapters.layers:
        a, b = _matrices(case, name)
        _outputs_first(case, name, weight).add_(b @ a, alpha=_scale(case, training))
    return weight


@contextmanager
def running_beside(
    case: Case, name: str, layer: torch.nn.Linear, unmerged: Callable[[], Tensor | None], training: bool
) -> Iterator[dict[str, Tensor]]:
    """Meanwhile the layer's call adds its adapter's product to that with `unmerged()`. Yields the adapter's A and B.

    The layer's weight must be the merged one all the same: for other code that reads it, and for when that gives None.
    """
    (a, b), scale = (each.requires_grad_(training) for each in _matrices(case, name)), _scale(case, training)

    def forward(input: Tensor) -> Tensor:
        if (weight := unmerged()) is None:
            return linear(input, layer.weight, layer.bias)
        return linear(input, weight, layer.bias) + scale * linear(linear(input, a), b)

    layer.forward = forward  # type: ignore[method-assign]
    try:
        yield dict(zip(adapter_of(name), (a, b), strict=True))
    finally:
        del layer.forward


def collect_gradients(case: Case, tensors: Mapping[str, Tensor], beside: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Returns the adapters' gradients, which are zero until a backward pass fills them in.

    They come through the module's `tensors`, and through the matrices that run `beside` their layers.
    """
    shapes, scale = case.program.trainable, _scale(case, training=True)
    gradients = {name: np.zeros(shapes[name], np.float32) for name in case.program.adapters.names}

    def project(name: str, weight: Tensor) -> None:
        assert weight.grad is not None
        whole, weight.grad = _outputs_first(case, name, weight.grad), None  # or they would add up to a second model
        a, b = _matrices(case, name)
        for key, term in zip(adapter_of(name), (b.mT @ whole, whole @ a.mT), strict=True):
            gradients[key] += scale * term.numpy()

    def select_rows(name: str, table: Tensor) -> None:
        assert table.grad is not None
        gradients[rows_of(name)] += table.grad[case.program.adapters.tokens].numpy()
        table.grad = None

    def add(name: str, matrix: Tensor) -> None:
        assert matrix.grad is not None
        gradients[name] += matrix.grad.numpy()
        matrix.grad = None

    for name, matrix in beside.items():
        matrix.register_post_accumulate_grad_hook(partial(add, name))
    for name in case.program.adapters.tables:
        tensors[name].requires_grad_().register_post_accumulate_grad_hook(partial(select_rows, name))
    for name in case.program.adapters.layers:
        tensors[name].requires_grad_().register_post_accumulate_grad_hook(partial(project, name))
    return gradients


def _matrices(case: Case, name: str) -> list[Tensor]:
    return [torch.from_numpy(case.weight(each)) for each in adapter_of(name)]


def _outputs_first(case: Case, name: str, matrix: Tensor) -> Tensor:
    return matrix if case.program.adapters.layers[name] else matrix.mT


def _scale(case: Case, training: bool) -> float:
    """The guard's dropout keeps every element, and still scales them up."""
    adapters = case.program.adapters
    return adapters.scale / (1 - adapters.dropout) if training else adapters.scale
