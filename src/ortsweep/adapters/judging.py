"""LoRA for a PyTorch module that knows nothing of it: the judge merges each adapter into its layer's weight.

The chain rule then gives the adapter's gradients from that weight's. So none of the compiler's steps is repeated here.
"""

from collections.abc import Mapping
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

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


def collect_gradients(case: Case, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Returns the adapters' gradients, which are zero until a backward pass through `tensors` fills them in."""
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
