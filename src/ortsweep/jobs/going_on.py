"""Lets a SLURM job that holds all of a search's work go on to the next stop or round, while its worker is warm.

It stores each decision as the rule for it would. Snakemake then comes to the same ones, and finds their trials done.
"""

from functools import partial
from typing import NamedTuple

from ortsweep.slurm import geometry
from ortsweep.slurm.commands import SlurmJob
from ortsweep.slurm.sharing import SharedJob, packs_of
from ortsweep.slurm.site import Site
from ortsweep.store import products
from ortsweep.store.receipts import Faults
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.halving import promoted_at, promotion_product, rivals_at
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.steering import Wish
from ortsweep.sweep.trial import Trial


class Round(NamedTuple):
    """Trials that are to reach a stop, or without one their end and its evaluation."""

    plan: Plan
    trials: list[Trial]
    stop: float | None


def following_round(plan: Plan, shared: SharedJob, site: Site, job: SlurmJob) -> Round | None:
    """Returns the next work, if Snakemake would make one such job of it. Otherwise that is better at spreading it."""
    if (latest := Plan.latest(plan.output_dir)).file.name != shared.plan:  # the user has changed the sweep
        return None
    due, faults = _next_round(plan, Wish.from_text(shared.wish), site), Faults()
    like = latest.trials[shared.trials[0]]
    for trial in due.trials:
        is_alike = trial.identity.family == like.identity.family and trial.settings.device == like.settings.device
        if not is_alike or faults.first_of([*products.shared_by(trial), products.verdict(trial)]):
            return None
    if [len(pack) for pack, _ in packs_of(site, due.trials, due.stop)] != [len(due.trials)]:
        return None
    needed = geometry.memory_of_shared_job(site, due.trials, shared.at_once)
    return due if not job.memory_mb or needed <= job.memory_mb else None


def _next_round(plan: Plan, wish: Wish, site: Site) -> Round:
    while True:
        possible = [trial for trial in plan.trials.values() if not plan.obstacle_of(trial)]
        if (due := _lacking(plan, possible, min(plan.stops, default=None))).trials:
            return due
        if not plan.points_to_come:
            break
        from ortsweep.sweep.tpe import propose

        propose(plan)
        check, before = partial(geometry.geometry_of, site), plan.points_to_come
        plan = plan_sweep(wish.config, wish.overrides, check, plan.capacity, settled=plan.trials)
        if plan.points_to_come >= before:
            return Round(plan, [], None)
        for trial in plan.trials.values():
            trial.freeze()
    for stop, following in zip(plan.stops, [*plan.stops[1:], None], strict=False):
        if promotion_product(plan, stop).fault():
            from ortsweep.sweep.promotion import promote

            promote(plan, stop)
        going_on = rivals_at(plan, following) if following else [plan.trials[name] for name in promoted_at(plan, stop)]
        if (due := _lacking(plan, going_on, following)).trials:
            break
    return due


def _lacking(plan: Plan, trials: list[Trial], stop: float | None) -> Round:
    faults = Faults()
    return Round(plan, [trial for trial in trials if faults.first_of(products.needed_by(trial, stop))], stop)
