"""The factor on the loss that keeps small float16 gradients from rounding to zero."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ortsweep.optim.rule import require_non_negative

INITIAL, FLOOR, CEILING = 2.0**16, 1.0, 2.0**24
UPDATES_BEFORE_DOUBLING = 2000


def can_halve(dynamic_scale: float) -> bool:
    """Whether an overflow at this scale could still be mended."""
    return dynamic_scale > FLOOR


class LossScale:
    """A fixed scale, or with `setting` 0 one that halves on overflow and doubles after a run of finite updates."""

    def __init__(self, setting: float, device: torch.device | str = "cpu") -> None:
        require_non_negative("loss_scale", setting)
        self.is_dynamic = setting == 0
        self.value = torch.full((1,), setting or INITIAL, dtype=torch.float32, device=device)
        self._finite_updates = torch.zeros(1, dtype=torch.int64, device=device)

    def update(self, grad_norm: Tensor) -> None:
        """Adjusts the scale by the gradient norm of the step just made, without waiting for the device."""
        if not self.is_dynamic:
            return
        finite = grad_norm.isfinite()
        self._finite_updates.add_(1).mul_(finite)
        doubles = self._finite_updates >= UPDATES_BEFORE_DOUBLING
        self.value.mul_(1 + doubles).div_(1 + ~finite).clamp_(FLOOR, CEILING)
        self._finite_updates.remainder_(UPDATES_BEFORE_DOUBLING)

    def state_dict(self) -> dict[str, Any]:
        return {"dynamic": self.is_dynamic, "value": self.value.item(), "finite_updates": self._finite_updates.item()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a dynamic scale. If the saved scale or this one is fixed, this one stays as it was set."""
        if self.is_dynamic and state["dynamic"]:
            self.value.fill_(state["value"])
            self._finite_updates.fill_(state["finite_updates"])
