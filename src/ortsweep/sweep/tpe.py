"""Proposes a study's next round with Optuna's tree-structured Parzen estimator."""

import math
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from ortsweep.config.identity import digest_of
from ortsweep.store import records
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.rounds import basis_of, scores_of
from ortsweep.sweep.space import Draw, rounded
from ortsweep.sweep.study import Study

_MOST_REPEATS = 20  # of a proposal that was tried already, before it is accepted


def propose(plan: Plan) -> None:
    """Stores the next round of each study that needs one. All of their trials must have a score, or have ended."""
    for study in (each for each in plan.studies if each.missing):
        scores, file = scores_of(plan, study), study.file_after(len(study.draws), plan.output_dir)
        # A point without a score counts as the worst, so the search turns away from it.
        badness = [math.inf if score is None else plan.metric.badness(score) for score in scores]
        if records.read_if_whole(file).get("basis") != (basis := basis_of(study, scores)):
            records.write(file, {"draws": next_round(study, badness), "basis": basis})


def next_round(study: Study, badness: Sequence[float]) -> list[Draw]:
    """Takes a value for each of the study's draws, of which the lowest is best. The result depends on nothing else."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    distributions = {key: _distribution(kind, values) for key, (kind, values) in study.space.items()}
    seed = int(digest_of([study.seed, len(study.draws)]), 16) % 2**32
    search = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, constant_liar=True))
    search.add_trials(
        optuna.trial.create_trial(params=draw, distributions=distributions, value=value)
        for draw, value in zip(study.draws, badness, strict=True)
    )
    proposed: list[Draw] = []
    for _ in range(study.round_size):
        for _ in range(_MOST_REPEATS):
            if (draw := _rounded(study, search.ask(distributions).params)) not in [*study.draws, *proposed]:
                break
        proposed.append(draw)
    return proposed


def _distribution(kind: str, values: list) -> BaseDistribution:
    if kind == "choice":
        return CategoricalDistribution(range(len(values)))
    low, high = values
    return IntDistribution(low, high) if kind == "integer" else FloatDistribution(low, high, log=kind == "log_uniform")


def _rounded(study: Study, exact: Draw) -> Draw:
    return {
        key: rounded(exact[key], *values) if kind.endswith("uniform") else exact[key]
        for key, (kind, values) in study.space.items()
    }
