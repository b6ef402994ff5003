"""LAMB as a `torch.optim.Optimizer`, over the same kernels as the workflow's."""

from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ortsweep.optim.kernels import Scalars
from ortsweep.optim.lamb_tables import LambTables
from ortsweep.optim.native import kernels_for
from ortsweep.optim.rule import require_non_negative
from ortsweep.optim.rules.lamb import LambRule

Group = dict[str, Any]


class Lamb(torch.optim.Optimizer):
    """LAMB for float32 or float64 parameters on one device, with a trust ratio on every tensor.

    Gradients are clipped to `max_norm` by their norm over all groups, and a step whose norm is not finite is skipped.
    `step()` uses the gradients as scratch space: read them before it, and clear them before the next backward pass.

    Args:
        params: parameters, or groups of them that may set any of the following for themselves.
        lr: the learning rate.
        betas: how much of the first and of the second moment each step keeps.
        eps: added to the root of the second moment.
        weight_decay: this multiple of the weights is added to the direction.
        max_norm: None turns clipping off.
        ratio_min: the lowest trust ratio, if any.
        ratio_max: the highest trust ratio, if any.
        bias_correction: whether to undo the moments' start at zero. Steps are counted per group.
    """

    grad_norm: Tensor | None = None
    """The last step's gradient norm before clipping, on the parameters' device."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        max_norm: float | None = 1.0,
        ratio_min: float | None = None,
        ratio_max: float | None = None,
        bias_correction: bool = True,
    ) -> None:
        moments = {"betas": betas, "eps": eps, "bias_correction": bias_correction}
        bounds = {"max_norm": max_norm, "ratio_min": ratio_min, "ratio_max": ratio_max}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **moments, **bounds})

    def add_param_group(self, param_group: Group) -> None:
        _checked_rule(self.defaults | param_group)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = [[param for param in group["params"] if param.grad is not None] for group in self.param_groups]
        if stepped := list(chain.from_iterable(groups)):
            with torch.no_grad():
                self._update(groups, stepped)
            # Lets autograd notice a backward pass through weights that have since changed.
            torch.autograd.graph.increment_version(stepped)
        return loss

    @cached_property
    def _tables(self) -> LambTables:
        """Not made in `__init__`, which a copied or unpickled optimizer does not run."""
        return LambTables()

    def _update(self, groups: list[list[Tensor]], stepped: list[Tensor]) -> None:
        device = stepped[0].device
        kernels = kernels_for(device.type)
        by_group, _held_copies = self._tables.for_step(groups, stepped, self.state, kernels)

        every_table = list(chain.from_iterable(by_group))
        squares = torch.empty(len(stepped), dtype=torch.float64, device=device)
        for table, sums in zip(every_table, squares.split([table.tensor_count for table in every_table]), strict=True):
            kernels.gradient_squares(table, sums)
        # A GPU is at work by now, and nothing has been changed yet.
        rules = list(map(_checked_rule, self.param_groups))
        self.grad_norm = squares.new_empty(1)

        for group, rule, tables in zip(self.param_groups, rules, by_group, strict=True):
            if not tables:
                continue
            group["step"] = group["step"].to(device) if "step" in group else squares.new_zeros(1, dtype=torch.int64)
            scalars = Scalars(None, squares.new_empty(1), squares.new_ones(2) if rule.do_bias_correction else None)
            kernels.begin_step(rule, squares, scalars, group["step"], self.grad_norm)
            for table in tables:
                decays = squares.new_full((table.tensor_count,), group["weight_decay"])
                sums = squares.new_empty(table.tensor_count, 2)
                kernels.lamb_direction(table, rule, scalars, decays, sums)
                kernels.lamb_update(table, rule, scalars, float(group["lr"]), sums, torch.empty_like(decays))


def _checked_rule(group: Group) -> LambRule:
    require_non_negative("lr", group["lr"])
    require_non_negative("weight_decay", group["weight_decay"])
    require_non_negative("eps", group["eps"])
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers, at least 0 and below 1, not {group['betas']!r}.")
    alpha, beta = group["betas"]
    bounds = {key: group[key] for key in ("max_norm", "ratio_min", "ratio_max")}
    return LambRule(alpha=alpha, beta=beta, epsilon=group["eps"], do_bias_correction=group["bias_correction"], **bounds)
