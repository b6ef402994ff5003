"""transformers' mixtures of experts, in a form whose shapes do not depend on where the tokens are routed."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_MARKS = ("has_gate", "has_bias", "is_transposed", "down_proj")  # of the classes that share transformers' interface


@contextmanager
def experts_run_densely(module: torch.nn.Module) -> Iterator[None]:
    """Within this, every expert runs on every token, and counts with the weight 0 where it was not chosen."""
    with ExitStack() as stack:
        for part in module.modules():
            if all(hasattr(part, name) for name in _MARKS) and not getattr(part, "has_post_expert_norm", False):
                stack.enter_context(mock.patch.dict(vars(part), forward=functools.partial(_dense, part)))
        yield


def _dense(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def projected(x: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        x = x @ (weight if experts.is_transposed else weight.transpose(1, 2))
        return x + getattr(experts, f"{name}_bias").unsqueeze(1) if experts.has_bias else x

    inner = projected(hidden_states.unsqueeze(0), "gate_up_proj" if experts.has_gate else "up_proj")
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    is_chosen = top_k_index == torch.arange(len(experts.down_proj)).view(-1, 1, 1)
    shares = (is_chosen.float() * top_k_weights).sum(-1, keepdim=True)
    return (projected(inner, "down_proj") * shares).sum(0)
