"""A module for each optimizer, whose `RULE` is its class. The Snakefile reads them, so they load without torch."""

import functools
import importlib
import pkgutil
from dataclasses import fields
from typing import Any

from ortsweep.optim.rule import UpdateRule


@functools.cache
def all_rules() -> dict[str, type[UpdateRule]]:
    """Returns the rules by their modules' names."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    rules = {name: importlib.import_module(f"{__name__}.{name}").RULE for name in names}
    for name, rule in rules.items():
        if rule.name.lower() != name:
            raise TypeError(f"The optimizer {rule.name} belongs in {rule.name.lower()}.py, and not in {name}.py.")
    return rules


def make_rule(name: str, **hyperparameters: Any) -> UpdateRule:
    """Raises ValueError for a name or a hyperparameter that is not valid."""
    if (rule := all_rules().get(name.lower())) is None:
        raise ValueError(f"name must be one of {', '.join(all_rules())}, not {name!r}.")
    for key in sorted(hyperparameters.keys() - {each.name for each in fields(rule)}):
        raise ValueError(f"{key} has no effect on {name}: leave it out.")
    return rule(**hyperparameters)
