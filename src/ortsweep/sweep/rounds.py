"""Says which of TPE's stored rounds still follow from the scores. The Snakefile imports this, so it must stay light."""

import statistics
from collections.abc import Container, Sequence

from ortsweep.config.identity import digest_of
from ortsweep.store import products, records
from ortsweep.store.receipts import Faults
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.study import Study
from ortsweep.sweep.trial import Trial


def scores_of(plan: Plan, study: Study) -> list[float | None]:
    """Each draw's mean over its seeds. It has none if a seed diverged, failed or is impossible."""
    return [_mean_score(plan, names) for names in study.trials]


def basis_of(study: Study, scores: Sequence[float | None]) -> str:
    """Stands for all that the round after so many scores is proposed from."""
    return digest_of([study.draws[: len(scores)], scores])


def sound_draws(plan: Plan, study: Study, start: int, settled: Container[str]) -> int:
    """How many of the study's draws a fresh search would make too, as far as is known. `start` of them are blind.

    A round is in doubt while a trial before it has a job to do, unless that trial is among the `settled`.
    """
    faults, scores = Faults(), list[float | None]()
    for count in range(start, len(study.draws), study.round_size):
        new = study.trials[len(scores) : count]
        trials = [plan.trials[name] for names in new for name in names if name in plan.trials and name not in settled]
        if any(_has_a_job_to_do(plan, trial, faults) for trial in trials):
            return count
        scores += [_mean_score(plan, names) for names in new]
        if records.read_if_whole(study.file_after(count, plan.output_dir)).get("basis") != basis_of(study, scores):
            return count
    return len(study.draws)


def _has_a_job_to_do(plan: Plan, trial: Trial, faults: Faults) -> bool:
    is_skipped = not faults.first_of(products.shared_by(trial)) and plan.obstacle_of(trial)
    return not is_skipped and bool(faults.first_of(products.needed_by(trial, min(plan.stops, default=None))))


def _mean_score(plan: Plan, names: Sequence[str]) -> float | None:
    scores = [_score(plan, name) for name in names]
    found = [score for score in scores if score is not None]
    return statistics.fmean(found) if found and found == scores else None


def _score(plan: Plan, name: str) -> float | None:
    if not (trial := plan.trials.get(name)) or plan.obstacle_of(trial):
        return None
    found = records.read(trial.paths.stop_record(plan.stops[0])) if plan.stops else records.final_records(trial.folder)
    return found.get(plan.metric.name) if found["status"] == "completed" else None
