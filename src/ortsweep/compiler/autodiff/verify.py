"""Compares each tensor's gradient with finite differences of the forward graph."""

import logging
from collections.abc import Callable, Mapping

import numpy as np

from ortsweep.errors import list_some

logger = logging.getLogger(__name__)

_TOLERANCE = 0.05
_LOSS_ROUNDING = 2e-6  # relative, in float32 after a deep graph


def disagreeing_gradients(
    loss_at: Callable[[Mapping[str, np.ndarray]], float],
    weights: Mapping[str, np.ndarray],
    gradients: Mapping[str, np.ndarray],
) -> list[str]:
    """Compares gradients with finite differences of the loss. Warns of those that disagree, and returns their names.

    `loss_at` takes the weights that differ from `weights`.
    """
    loss = loss_at({})
    noise = _LOSS_ROUNDING * max(abs(loss), 1)
    random = np.random.default_rng(0)

    def agrees(name: str) -> bool:
        weight, gradient = weights[name], gradients[name]
        # Along the gradient a wrong size shows, and along a random direction a part that is missing.
        direction = _unit(gradient) + _unit(random.standard_normal(weight.shape, np.float32))
        slope = float(np.vdot(gradient, direction))
        longest = 0.02 * max(float(np.linalg.norm(weight)), 1)
        # A long step meets curvature and kinks, and a short one rounding, so one length that agrees is enough.
        for change in (2000 * noise, 200 * noise, 40 * noise):
            step = min(longest, change / abs(slope)) if slope else longest
            expected = step * slope
            allowed = _TOLERANCE * abs(expected) + noise
            ahead = loss_at({name: np.asarray(weight + np.float32(step) * direction)})
            # The second side only cancels curvature, and doubles the time that a large model takes.
            if abs(ahead - loss - expected) <= allowed:
                return True
            behind = loss_at({name: np.asarray(weight - np.float32(step) * direction)})
            if abs((ahead - behind) / 2 - expected) <= allowed:
                return True
            longest = step / 8
        return False

    wrong = [name for name in gradients if not np.isfinite(gradients[name]).all() or not agrees(name)]
    if wrong:
        logger.warning(
            "The gradients of %s disagree with finite differences of the model. Look for a step function or a value "
            "that is not finite after these weights; if there is none, please report it.",
            list_some(wrong),
        )
    return wrong


def _unit(values: np.ndarray) -> np.ndarray:
    return values / (np.linalg.norm(values) or np.float32(1))
