"""The leaderboard: a sweep's points in order, each with its means over seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from ortsweep.report.results import STATUSES, Result, read_results
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.promotion import loss_for_ties, rank_over_seeds


@dataclass(frozen=True)
class Entry:
    """A row of the leaderboard: the trials that differ only in their seed, best first.

    The statistics are by figure, over the seeds that have the leader's status. One that is undefined is left out.
    """

    results: list[Result]
    means: dict[str, float]
    deviations: dict[str, float]
    counts: dict[str, int]

    @property
    def leader(self) -> Result:
        return self.results[0]


def read_leaderboard(plan: Plan, due: Mapping[str, str] = {}) -> list[Entry]:
    """The sweep's points, best first: by how far they got, then by the metric's mean, then by the leader's loss."""
    results = read_results(plan, due)
    trials = pd.DataFrame(map(_sort_keys, results)).astype({"score": float})
    trials["badness"] = trials["score"].map(plan.metric.badness)
    trials = trials.sort_values(["status", "stopped_early", "badness", "loss", "name"])
    seeds = trials.groupby("point")
    is_counted = trials["status"] == seeds["status"].transform("first")

    ranks = rank_over_seeds(trials["score"].where(is_counted), trials["point"], plan.metric)
    leaders = seeds.head(1).join(ranks, on="point")
    order = leaders.sort_values(["status", "stopped_early", *ranks.columns, "loss", "name"])["point"]

    figures = pd.DataFrame([each.figures for each in results], dtype=float)
    counted = figures.loc[trials.index[is_counted]].groupby(trials["point"])
    means, deviations, counts = map(_by_point, (counted.mean(), counted.std(), counted.count()))
    ranked = [results[row] for row in trials.index]
    return [
        Entry([ranked[place] for place in seeds.indices[point]], means[point], deviations[point], counts[point])
        for point in order
    ]


def _sort_keys(result: Result) -> dict[str, object]:
    return {
        "name": result.name,
        "point": result.trial.identity.point if result.trial else result.name,
        "status": STATUSES.index(result.status),
        "stopped_early": -result.found.get("stop", 0),
        "score": result.score,
        "loss": loss_for_ties(result.found) or 0.0,
    }


def _by_point(table: pd.DataFrame) -> dict[str, dict]:
    rows = table.to_dict("index")
    return {point: {figure: value for figure, value in row.items() if pd.notna(value)} for point, row in rows.items()}


def all_results(entries: Sequence[Entry]) -> list[Result]:
    """Every trial's result, in the leaderboard's order."""
    return [result for entry in entries for result in entry.results]


def winner(entries: Sequence[Entry]) -> Result | None:
    """The best seed of the best point, unless no trial completed with a score."""
    leader = entries[0].leader
    return leader if leader.status == "completed" and leader.score is not None else None
