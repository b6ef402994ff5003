"""The rule that evaluates an extension again, after the held-out data or a metric has changed."""

from ortsweep.errors import UserError
from ortsweep.jobs.evaluate import evaluate_rule
from ortsweep.jobs.train import making_results
from ortsweep.sweep.extensions import extensions_of
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial


def evaluate_extension_rule(root: Trial, threads: int, plan_file: str, name: str) -> None:
    """Brings an extension's figures up to date, if its weights still stand. Only `ortsweep extend` trains it."""
    for each in extensions_of(Plan.load(plan_file)):
        if each.trial.name == name and each.lacks_only_figures:
            each.trial.freeze()
            with making_results(each.trial, None) as must_train:
                if must_train:
                    raise UserError(
                        f"The results of {name}, which extends {root.name}, are damaged. Delete its folder."
                    )
            evaluate_rule(each.trial, threads)
