"""Successive halving: reads who went on at each stop. The Snakefile imports this, so it must stay light."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ortsweep.files import read_once
from ortsweep.store import products, records
from ortsweep.store.products import has_finished
from ortsweep.store.receipts import Product
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial


def promotion_file(plan: Plan, stop: float) -> Path:
    """The record of the decision at a stop."""
    return plan.search_folder / f"{stop}.json"


def early_file(plan: Plan, stop: float) -> Path:
    """The record of the trials that went on before that decision."""
    return plan.search_folder / f"{stop}.early.json"


def promoted_early_at(plan: Plan, stop: float) -> dict[str, float]:
    """Their names and scores. One whose score at the stop has changed since no longer counts."""
    stored = records.read_if_whole(early_file(plan, stop)).get("promoted", {})
    found = ((name, plan.trials[name].paths.stop_record(stop)) for name in stored if name in plan.trials)
    return {
        name: stored[name] for name, file in found if records.read_if_whole(file).get(plan.metric.name) == stored[name]
    }


def promotion_product(plan: Plan, stop: float) -> Product:
    """The decision at a stop, as the store sees it. The stop before it must have been decided."""
    stop_records = [trial.paths.stop_record(stop) for trial in rivals_at(plan, stop)]
    early = filter(Path.exists, [early_file(plan, stop)])
    return products.promotion(plan.output_dir, promotion_file(plan, stop), [*stop_records, *early])


def products_up_to(plan: Plan, stop: float) -> Iterator[Product]:
    """The decisions up to a stop, and all that they rest on. Go on only past those that have no fault."""
    for each in (each for each in plan.stops if each <= stop):
        for trial in rivals_at(plan, each):
            yield from (*products.shared_by(trial), products.training(trial, each))
        yield promotion_product(plan, each)


def _promotion(plan: Plan, stop: float) -> dict[str, Any]:
    return read_once(records.read, promotion_file(plan, stop))


def promoted_at(plan: Plan, stop: float) -> Mapping[str, float]:
    """The names and scores of the trials that went on. The stop must have been decided."""
    return _promotion(plan, stop)["promoted"]


def scores_at(plan: Plan, stop: float) -> Mapping[str, float | None]:
    """Each trial's score when the stop was decided. Empty until it is."""
    return _promotion(plan, stop)["scores"] if promotion_file(plan, stop).exists() else {}


def ties(plan: Plan) -> list[str]:
    """A sentence for each stop at which a tie had to be broken."""
    found = {stop: records.read_if_whole(promotion_file(plan, stop)).get("tie") for stop in plan.stops}
    return [f"After {100 * stop:g}% of the schedule, {tie}" for stop, tie in found.items() if tie]


def has_nothing_left_to_train(trial: Trial, stop: float) -> bool:
    """Whether the trial finished in an earlier sweep or ran out of patience. It then counts, promoted or not."""
    return has_finished(trial.paths) or records.read_if_whole(trial.paths.stop_record(stop)).get("has_ended", False)


def stopped_at(plan: Plan, trial: Trial) -> float | None:
    """The stop that ended the trial, if any. Only decisions that were made on its present figures count."""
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
    """The trials that compete at a stop: those that passed the one before, and that are not skipped."""
    earlier = [each for each in plan.stops if each < stop]
    names = promoted_at(plan, earlier[-1]) if earlier else plan.trials
    return [plan.trials[name] for name in names if name in plan.trials and not plan.obstacle_of(plan.trials[name])]
