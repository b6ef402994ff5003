"""What a sweep's scores say beyond their order: which settings mattered, and how sure the winner is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from ortsweep.config.metrics import OF_TRAINING
from ortsweep.report.leaderboard import Entry
from ortsweep.store import records
from ortsweep.sweep.halving import scores_at, ties
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.recipes import mixes_samples, recipe_of

_LEAST_POINTS, _TREES = 4, 200


class Importance(NamedTuple):
    """How much of the points' order one swept key explains, and its value at the best point."""

    key: str
    share: float
    best_value: str


def importances(entries: Sequence[Entry], plan: Plan) -> list[Importance]:
    """Fits randomized trees to the points' ranks, and returns each key's share of the variance, the largest first.

    Ranks keep one wild loss from deciding it, and let a diverged point count as the worst.
    """
    badness = pd.Series({place: _comparable_badness(entry, plan) for place, entry in enumerate(entries)}, dtype=float)
    badness = badness.dropna()
    settings = pd.DataFrame([entries[place].leader.swept for place in badness.index])
    settings = settings.loc[:, settings.nunique() > 1].drop(columns="seed", errors="ignore")
    if len(badness) < _LEAST_POINTS or len(settings.columns) < 2 or badness.nunique() < 2:
        return []
    from sklearn.ensemble import ExtraTreesRegressor

    forest = ExtraTreesRegressor(_TREES, random_state=0).fit(settings.apply(_in_order).to_numpy(), badness.rank())
    shares = zip(settings.columns, map(float, forest.feature_importances_), settings.iloc[0], strict=True)
    return sorted((Importance(*each) for each in shares), key=lambda each: -each.share)


def _comparable_badness(entry: Entry, plan: Plan) -> float | None:
    """Under halving, only the first stop has a score for every point."""
    if entry.leader.status == "diverged":
        return math.inf
    if not plan.stops:
        return plan.metric.badness(mean) if (mean := entry.means.get(plan.metric.name)) is not None else None
    scores = scores_at(plan, plan.stops[0])
    return plan.metric.badness(pd.Series([scores.get(each.name) for each in entry.results], dtype=float).mean())


def _in_order(texts: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(texts, errors="coerce")
    return (texts if numbers.isna().any() else numbers).rank(method="dense")


def remarks_on_ranking(entries: Sequence[Entry], plan: Plan) -> list[str]:
    """Sentences on ties, on a lead that chance can explain, and on samples that affect each other."""
    remarks = [_doubt_of_lead(entries, plan.metric.name), _note_on_mixing(entries, plan.metric.name)]
    return [*filter(None, remarks), *ties(plan)]


def _note_on_mixing(entries: Sequence[Entry], metric: str) -> str | None:
    trials = [trial for each in entries if (trial := each.leader.trial) and each.means and mixes_samples(trial)]
    if len({trial.settings.batch_size for trial in trials}) < 2:
        return None
    note = "The samples of a micro-batch affect each other in this model, so `batch_size` changes what is learnt."
    if metric == "train_loss":
        return f"{note} It changes the training loss itself too, so rank by held-out data."
    sizes = {records.read_if_whole(trial.inputs.verdict).get("held_out_batch_size") for trial in trials} - {None}
    listed = " or ".join(sorted(map(str, sizes)))
    return f"{note} Held-out figures are measured in batches of {listed}." if sizes else note


def _doubt_of_lead(entries: Sequence[Entry], metric: str) -> str | None:
    completed = [each for each in entries if each.leader.status == "completed" and metric in each.means]
    # The layout does change speed and memory. For any other figure, its differences are rounding.
    is_noise = metric == "train_loss" or metric not in OF_TRAINING
    recipes: dict[object, list[Entry]] = {}
    for entry in completed:
        ids = frozenset(recipe_of(each.trial) for each in entry.results if each.trial)
        recipes.setdefault(ids if is_noise else entry.leader.name, []).append(entry)
    if len(recipes) < 2:
        return "The points differ only in layout, so rounding decides their order." if len(completed) > 1 else None
    (best, *_), (second, *_), *_ = recipes.values()
    lead = abs(best.means[metric] - second.means[metric])
    if not lead:
        return f"The winner ties with {second.leader.name} on {metric}, so the loss decided."
    means = [[each.means[metric] for each in layouts] for layouts in list(recipes.values())[:2]]
    spreads = {
        "seeds": max(each.deviations.get(metric, 0) for each in (best, second)),
        "layouts": max(max(each) - min(each) for each in means),
    }
    if lead > (spread := max(spreads.values())):
        return None
    source = max(spreads, key=spreads.__getitem__)
    return (
        f"The winner's lead of {lead:.2g} over {second.leader.name} is within the spread over {source}, "
        f"which is {spread:.2g}. Either may be the better."
    )
