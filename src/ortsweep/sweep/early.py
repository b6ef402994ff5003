"""Asynchronous halving: promotes a point before all of its rivals have reached the stop. The Snakefile imports this."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

from ortsweep.store import products, records
from ortsweep.store.receipts import Faults
from ortsweep.sweep.halving import early_file, promoted_early_at
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial


def promote_early(plan: Plan, stop: float, rivals: Iterable[Trial], going_on: Iterable[str]) -> list[str]:
    """Returns the trials of one more point that may go on, beside those that are `going_on`, and stores that.

    Of the points whose seeds have all arrived, it is among the best `plan.keep`, rounded down. An earlier run's
    decision comes first.
    """
    of_points: dict[str, list[Trial]] = {}
    for trial in rivals:
        of_points.setdefault(trial.identity.point, []).append(trial)
    faults, busy = Faults(), set(going_on)
    arrived: list[dict[str, Any]] = [
        {trial.name: records.read(trial.paths.stop_record(stop)).get(plan.metric.name) for trial in seeds}
        for seeds in of_points.values()
        if all(trial.paths.stop_record(stop).exists() for trial in seeds)
        and not faults.first_of(product for trial in seeds for product in products.needed_by(trial, stop))
    ]
    scored = [scores for scores in arrived if None not in scores.values()]
    scored.sort(key=lambda scores: (plan.metric.badness(statistics.fmean(scores.values())), min(scores)))
    stored = promoted_early_at(plan, stop)
    earlier = [scores for scores in scored if scores.keys() <= stored.keys()]
    leading = scored[: math.floor(round(plan.keep * len(arrived), 6))]
    chosen = next((scores for scores in [*earlier, *leading] if busy.isdisjoint(scores)), {})
    store_promotions(plan, stop, chosen)
    return list(chosen)


def store_promotions(plan: Plan, stop: float, scores: Mapping[str, float]) -> None:
    """The decision at that stop will include these trials, as long as they have these scores there."""
    if scores.items() - (stored := promoted_early_at(plan, stop)).items():
        records.write(early_file(plan, stop), {"promoted": {**stored, **scores}})
