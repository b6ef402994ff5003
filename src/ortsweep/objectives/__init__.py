"""What a model can be trained to do. Each value of `loss` is one module here, with its RULES and its OBJECTIVE.

The Snakefile imports this file to find the modules, so it loads none of them.
"""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ortsweep.config.losses import is_function

if TYPE_CHECKING:
    from ortsweep.ir.program import Program
    from ortsweep.objectives.objective import Objective


def objective_named(name: str, **fields: Any) -> "Objective":
    """Returns the objective that `loss` names, with any further fields of `Objective`."""
    if is_function(name):
        from ortsweep.objectives.function import objective_of_function

        return objective_of_function(name, **fields)
    module = importlib.import_module(f"{__name__}.{name}")
    objective: Objective = module.OBJECTIVE(name, module.RULES, **fields)
    return objective


def objective_of(program: "Program", loss_args: Mapping[str, Any] | None = None) -> "Objective":
    """Returns the objective with which a compiled model trains. `loss_args` has those that are bound at run time."""
    return objective_named(
        program.loss,
        label_smoothing=program.label_smoothing,
        class_weights=program.class_weights,
        given_args={**(loss_args or {}), **program.loss_args},
        given_together=program.together,
        **({"form": program.loss_form} if program.loss_form else {}),
    )
