"""Makes PyTorch's random draws predictable, so that two runs of a module can be compared."""

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ortsweep.compiler.frontend.dropout import NEUTRAL_NORMAL, NEUTRAL_UNIFORM

aten = torch.ops.aten


def choice(shares: torch.Tensor, uniform: torch.Tensor | float) -> torch.Tensor:
    """Returns the place on the last axis that a uniform draw picks, where each has a chance by its share."""
    totals = shares.cumsum(-1)
    return (totals[..., :-1] < uniform * totals[..., -1:]).long().sum(-1, keepdim=True)


class FixedDraws(TorchDispatchMode):
    """Within this mode every uniform draw is `uniform`, every normal one is `normal`, and dropout keeps everything.

    The defaults are what a compiled graph draws from the neutral key.
    """

    def __init__(
        self, uniform: float = NEUTRAL_UNIFORM, normal: float = NEUTRAL_NORMAL, keeps: bool = True, scales: bool = True
    ) -> None:
        """Unless it `scales`, dropout passes its input on unchanged."""
        super().__init__()
        self._uniform, self._normal, self._keeps, self._scales = uniform, normal, keeps, scales

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        declared = func._schema.arguments
        given = {each.name: each.default_value for each in declared}
        given |= dict(zip((each.name for each in declared), args, strict=False)) | (kwargs or {})
        kind = func.overloadpacket
        if kind in (aten.rand, aten.rand_like, aten.uniform_):
            low, high = given.get("from", 0), given.get("to", 1)
            return result.fill_(low + (high - low) * self._uniform)
        if kind in (aten.randint, aten.randint_like):
            low = given.get("low", 0)
            return result.fill_(low + int((given["high"] - low) * self._uniform))
        if kind in (aten.randn, aten.randn_like, aten.normal_, aten.normal):
            return result.fill_(self._normal).mul_(given.get("std", 1)).add_(given.get("mean", 0))
        if kind is aten.multinomial and given["num_samples"] == 1:
            return choice(given["self"], self._uniform)
        if kind is aten.exponential_:
            return result.fill_(-math.log(max(self._uniform, 2**-24)) / given["lambd"])
        if kind in (aten.rrelu_with_noise, aten.rrelu_with_noise_) and given["training"]:
            slope = given["lower"] + (given["upper"] - given["lower"]) * self._uniform
            x = result / given["noise"]
            return result.copy_(x * given["noise"].copy_(torch.where(x > 0, 1.0, slope)))
        if kind in (aten.bernoulli, aten.bernoulli_):
            chance = torch.as_tensor(given.get("p", given["self"]))
            if not self._scales:
                return result.copy_(chance)  # by which dropout then divides
            return result.copy_(chance > 0 if self._keeps else chance >= 1)
        return result
