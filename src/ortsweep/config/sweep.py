"""Expands a config into its trials, and checks every one."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ortsweep.config import keys
from ortsweep.config.parse import parse
from ortsweep.config.resolve import Idle, resolve
from ortsweep.config.settings import Sweep
from ortsweep.config.sources import check_sources
from ortsweep.config.trial import Trial, digest_of
from ortsweep.config.values import show
from ortsweep.errors import UserError


@dataclass(frozen=True)
class Plan:
    trials: dict[str, Trial]
    swept_keys: list[str]
    warnings: list[str]

    def freeze(self) -> None:
        for trial in self.trials.values():
            trial.freeze()

    def digest(self) -> str:
        """Changes with any setting of any trial."""
        return digest_of({name: trial.config for name, trial in self.trials.items()})


def plan_sweep(config: Mapping[str, Any], pinned: Iterable[str] = ()) -> Plan:
    """`pinned` are dotted keys given on the command line. They override the sweep too."""
    sweep = parse({"sweep": config.get("sweep")}).sweep
    base = keys.overridden(config, {"sweep.grid": {}, "sweep.trials": []})
    points = _points(sweep, set(pinned))

    trials: dict[str, Trial] = {}
    idle_in: Counter[str] = Counter()
    set_in: Counter[str] = Counter()
    examples: dict[str, tuple[Idle, Any]] = {}
    for point in points:
        try:
            given = parse(keys.overridden(base, point))
            settings, idle = resolve(given)
            trial = Trial(settings)
            check_sources(trial)
        except UserError as error:
            if point and not _is_base_error(base, error):
                raise UserError(
                    f"{error} (In the sweep's point {', '.join(map(show, point, point.values()))}.)"
                ) from None
            raise
        _check_distinct(trials.setdefault(trial.name, trial), trial)

        values = given.model_dump()
        set_in.update(key for key, default in keys.DEFAULTS.items() if keys.get(values, key) != default)
        idle_in.update({setting.key for setting in idle})
        examples = {setting.key: (setting, keys.get(values, setting.key)) for setting in reversed(idle)} | examples

    warnings = _report_idle(example for key, example in examples.items() if idle_in[key] == set_in[key])
    if len({trial.settings.sweep.metric for trial in trials.values()}) > 1:
        raise UserError("Only some trials have test data, so they cannot be ranked. Set `sweep.metric: train_loss`.")
    swept_keys = list(dict.fromkeys(key for point in points for key in point))
    return Plan(trials, swept_keys, warnings)


def _points(sweep: Sweep, pinned: set[str]) -> list[dict[str, Any]]:
    grid = keys.flatten(sweep.grid)
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"{show(f'sweep.grid.{key}', values)} is not valid: it must be a list of values to try.")

    points = []
    for explicit in map(keys.flatten, sweep.trials or [{}]):
        for combination in itertools.product(*grid.values()):
            crossed = keys.flatten(dict(zip(grid, combination, strict=True)))
            for key in explicit.keys() & crossed.keys():
                raise UserError(f"{show(key, explicit[key])} in `sweep.trials` is also in `sweep.grid`. Keep one.")
            points.append({key: value for key, value in (explicit | crossed).items() if key not in pinned})

    for key, value in itertools.chain.from_iterable(point.items() for point in points):
        if key.partition(".")[0] in ("sweep", "output_dir"):
            raise UserError(f"{show(key, value)} cannot be swept, since all trials share it. Set it outside `sweep`.")
    return points


def _is_base_error(base: Mapping[str, Any], error: UserError) -> bool:
    """Whether the config has the same mistake without the sweep, in which case naming a point would mislead."""
    try:
        check_sources(Trial.from_config(dict(base)))
    except UserError as base_error:
        return str(base_error) == str(error)
    return False


def _check_distinct(first: Trial, second: Trial) -> None:
    if first is second:
        return
    for key in keys.DEFAULTS:
        one, other = keys.get(first.config, key), keys.get(second.config, key)
        if one != other:
            raise UserError(
                f"The sweep tries {show(key, one)} and {show(key, other)}, which train the same weights. "
                "Set the key outside `sweep`."
            )


def _report_idle(never_used: Iterable[tuple[Idle, Any]]) -> list[str]:
    warnings = []
    for setting, value in never_used:
        message = f"{show(setting.key, value)} has no effect {setting.reason}."
        if not setting.switched_off:
            raise UserError(f"{message} Remove it.")
        warnings.append(message)
    return warnings
