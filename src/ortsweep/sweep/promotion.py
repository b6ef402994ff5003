"""Successive halving: decides who goes on at a stop, by each point's mean over its seeds."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd

from ortsweep.config.metrics import Metric
from ortsweep.logs import terminal
from ortsweep.store import records
from ortsweep.sweep.halving import promoted_early_at, promotion_file, promotion_product, rivals_at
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
    """Writes the stop's promotion file, in which the best `plan.keep` of the points go on with all their seeds.

    So do those that have gone on early.
    """
    with promotion_product(plan, stop).making():
        _decide(plan, stop)


def _decide(plan: Plan, stop: float) -> None:
    rivals = rivals_at(plan, stop)
    figures = {trial.name: records.read(trial.paths.stop_record(stop)) for trial in rivals}
    scores = {name: record.get(plan.metric.name) for name, record in figures.items()}
    competing = {trial.identity.point for trial in rivals}
    point_of = {name: trial.identity.point for name, trial in plan.trials.items() if trial.identity.point in competing}
    scores = dict.fromkeys(point_of) | scores  # a seed that diverged before an earlier stop has none
    points = pd.Series(point_of, name="point")
    ranks = rank_over_seeds(pd.Series(scores, dtype=float), points, plan.metric)
    losses = pd.Series({name: loss_for_ties(record) for name, record in figures.items()}, dtype=float)
    ordered = ranks.assign(loss=losses.groupby(points).mean()).sort_values([*ranks.columns, "loss", "point"])
    kept = math.ceil(round(plan.keep * len(ranks), 6))
    early = {point_of[name] for name in promoted_early_at(plan, stop) if name in figures}
    leading = ordered.index[[place < kept or point in early for place, point in enumerate(ordered.index)]]
    ranked = sorted(
        (name for name in scores if point_of[name] in leading), key=lambda name: leading.get_loc(point_of[name])
    )
    promoted = {name: scores[name] for name in ranked if scores[name] is not None}
    record = {"metric": plan.metric.name, "scores": scores, "promoted": promoted}
    tie = _tie(ordered, kept, plan.metric)
    records.write(promotion_file(plan, stop), record | ({"tie": tie} if tie else {}))
    terminal.info(
        "After %g of the schedule, %d of %d points go on.%s", stop, len(leading), len(ranks), tie and f" {tie}"
    )


def loss_for_ties(figures: Mapping[str, Any]) -> float | None:
    """The loss on the data that ranks the trials, or without such data the training loss."""
    losses = (figures.get(name) for name in ("validation_loss", "test_loss", "train_loss"))
    return next((loss for loss in losses if loss is not None), None)


def _tie(ordered: pd.DataFrame, kept: int, metric: Metric) -> str:
    """Says so if the last point that goes on has the score of the first that does not."""
    ranks = ordered.drop(columns="loss")
    if kept == len(ranks) or not (ranks.iloc[kept - 1] == ranks.iloc[kept]).all():
        return ""
    tied, score = (ranks == ranks.iloc[kept]).all(axis=1).sum(), metric.badness(ranks["mean"].iloc[kept])
    is_decided = ordered["loss"].iloc[kept - 1] < ordered["loss"].iloc[kept]
    outcome = (
        "so the lower loss decided" if is_decided else "and the loss does not part them, so the choice is arbitrary"
    )
    return f"{tied} points tied at {metric.name} {score:.4g}, {outcome}."
