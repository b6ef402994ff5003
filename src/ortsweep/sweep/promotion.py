"""Successive halving: decides who goes on at a stop, by each point's mean over its seeds."""

import math

import pandas as pd

from ortsweep.config.metrics import Metric
from ortsweep.logs import terminal
from ortsweep.store import records
from ortsweep.sweep.halving import promotion_file, promotion_product, rivals_at
from ortsweep.sweep.plan import Plan


def rank_over_seeds(scores: pd.Series, points: pd.Series, metric: Metric) -> pd.DataFrame:
    """Takes each trial's score (NaN if it has none) and point, and returns a row for each point.

    Sorting by the columns in their order puts the best mean first. A point on which a seed has no score comes after
    those on which all have one.
    """
    by_point = scores.groupby(points)
    return pd.DataFrame(
        {"lacks_a_seed": by_point.count() < by_point.size(), "mean": by_point.mean().map(metric.badness)}
    )


def promote(plan: Plan, stop: float) -> None:
    """Writes the stop's promotion file, in which the best `plan.keep` of the points go on with all their seeds."""
    with promotion_product(plan, stop).making():
        _decide(plan, stop)


def _decide(plan: Plan, stop: float) -> None:
    rivals = rivals_at(plan, stop)
    scores = {trial.name: records.read(trial.paths.stop_record(stop)).get(plan.metric.name) for trial in rivals}
    competing = {trial.identity.point for trial in rivals}
    point_of = {name: trial.identity.point for name, trial in plan.trials.items() if trial.identity.point in competing}
    scores = dict.fromkeys(point_of) | scores  # a seed that diverged before an earlier stop has none
    ranks = rank_over_seeds(pd.Series(scores, dtype=float), pd.Series(point_of, name="point"), plan.metric)
    leading = ranks.sort_values([*ranks.columns, "point"]).index[: math.ceil(round(plan.keep * len(ranks), 6))]
    ranked = sorted(
        (name for name in scores if point_of[name] in leading), key=lambda name: leading.get_loc(point_of[name])
    )
    promoted = {name: scores[name] for name in ranked if scores[name] is not None}
    records.write(promotion_file(plan, stop), {"metric": plan.metric.name, "scores": scores, "promoted": promoted})
    terminal.info("After %g of the schedule, %d of %d points go on.", stop, len(leading), len(ranks))
