"""Successive halving: who goes on at each stop. The Snakefile imports this."""

import math
import statistics
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ortsweep.config.metrics import Metric
from ortsweep.files import read_once
from ortsweep.logs import terminal
from ortsweep.store import records
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

Rank = tuple[int, float]


def promotion_file(plan: Plan, stop: float | str) -> Path:
    return plan.search_folder / f"{stop}.json"


def _promotion(plan: Plan, stop: float) -> dict[str, Any]:
    return read_once(records.read, promotion_file(plan, stop))


def promoted_at(plan: Plan, stop: float) -> Mapping[str, float]:
    return _promotion(plan, stop)["promoted"]


def scores_at(plan: Plan, stop: float) -> Mapping[str, float | None]:
    """Those on which the promotion was decided, if it was."""
    return _promotion(plan, stop)["scores"] if promotion_file(plan, stop).exists() else {}


def has_nothing_left_to_train(trial: Trial, stop: float) -> bool:
    """It finished in an earlier sweep, or ran out of patience. Its result then counts, promoted or not."""
    record = trial.paths.stop_record(stop)
    return (trial.folder / records.PROVENANCE).exists() or (record.exists() and records.read(record)["has_ended"])


def stopped_at(plan: Plan, trial: Trial) -> float | None:
    """Among the stops that were decided on its present figures."""
    for stop in plan.stops:
        if not (promotion_file(plan, stop).exists() and trial.paths.stop_record(stop).exists()):
            break
        record = records.read(trial.paths.stop_record(stop))
        if scores_at(plan, stop).get(trial.name) != record.get(plan.metric.name):
            break
        if trial.name not in promoted_at(plan, stop):
            return None if has_nothing_left_to_train(trial, stop) else stop
    return None


def rivals_at(plan: Plan, stop: float) -> list[Trial]:
    earlier = [each for each in plan.stops if each < stop]
    names = promoted_at(plan, earlier[-1]) if earlier else plan.trials
    return [plan.trials[name] for name in names if not plan.trials[name].obstacle]


def rank_over_seeds(scores: Collection[float | None], metric: Metric) -> Rank:
    """Sorts the best mean first. A point on which a seed has no score comes after those on which all have one."""
    found = [score for score in scores if score is not None]
    return (int(len(found) < len(scores)), metric.badness(statistics.fmean(found))) if found else (2, 0.0)


def promote(plan: Plan, stop: float) -> None:
    scores: dict[str, dict[str, float | None]] = {}
    for trial in rivals_at(plan, stop):
        scores.setdefault(trial.identity.point, {})[trial.name] = records.read(trial.paths.stop_record(stop)).get(
            plan.metric.name
        )
    for trial in (each for each in plan.trials.values() if each.identity.point in scores):
        scores[trial.identity.point].setdefault(trial.name, None)  # a seed that diverged before an earlier stop
    ranks = {point: rank_over_seeds(own.values(), plan.metric) for point, own in scores.items()}
    leading = sorted(scores, key=lambda point: (ranks[point], point))[: math.ceil(round(plan.keep * len(scores), 6))]
    promoted = {name: score for point in leading for name, score in scores[point].items() if score is not None}
    of_all = {name: score for own in scores.values() for name, score in own.items()}
    records.write(promotion_file(plan, stop), {"metric": plan.metric.name, "scores": of_all, "promoted": promoted})
    terminal.info("After %g of the schedule, %d of %d points go on.", stop, len(leading), len(scores))
