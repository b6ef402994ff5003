"""Runs a whole sweep in this process, in the order of the workflow."""

from ortsweep.config import keys
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.train import train
from ortsweep.report.leaderboard import all_results, read_leaderboard
from ortsweep.store import products
from ortsweep.store.compiled import PROGRAM
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.halving import rivals_at, stopped_at
from ortsweep.sweep.promotion import promote
from ortsweep.sweep.tpe import propose
from support import project

RATE = "lr_params.initial_lr"


def planned(settings, base=project.MLP):
    plan = plan_sweep(keys.overridden(base, settings))
    plan.freeze()
    return plan


def swept(settings, base=project.MLP):
    while (plan := _built(planned(settings, base))).points_to_come:
        stop = min(plan.stops, default=None)
        for trial in plan.trials.values():
            if (products.training(trial, stop) if stop else products.evaluation(trial)).fault():
                train(trial, stop=stop)
                stop or evaluate(trial)
        propose(plan)
    for stop in plan.stops:
        for trial in rivals_at(plan, stop):
            if products.training(trial, stop).fault():
                train(trial, stop=stop)
        promote(plan, stop)
    for trial in plan.trials.values():
        if not (plan.obstacle_of(trial) or stopped_at(plan, trial)) and products.evaluation(trial).fault():
            train(trial)
            evaluate(trial)
    return plan


def _built(plan):
    for trial in plan.trials.values():
        if not (trial.inputs.artifacts / PROGRAM).exists():
            project.build(trial)
    return plan


def results_of(plan):
    return all_results(read_leaderboard(plan))
