"""What a model can be trained to do. Each value of `loss` is one module here, with its RULES and its OBJECTIVE.

The Snakefile imports this file to find the modules, so it loads none of them.
"""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ortsweep.ir.program import Program
    from ortsweep.objectives.objective import Objective


def objective_named(
    name: str, label_smoothing: float = 0.0, class_weights: Sequence[float] = (), mixup: bool = False
) -> "Objective":
    """Returns the objective that `loss` names. Without the other arguments, it is the plain one that evaluates."""
    module = importlib.import_module(f"{__name__}.{name}")
    objective: Objective = module.OBJECTIVE(name, module.RULES, label_smoothing, class_weights, mixup)
    return objective


def objective_of(program: "Program") -> "Objective":
    """Returns the objective with which a compiled model trains."""
    return objective_named(program.loss, program.label_smoothing, program.class_weights)
