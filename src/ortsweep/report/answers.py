"""Which trials' answers a report would show, and those that are stored. The Snakefile imports this: nothing heavy."""

from pathlib import Path
from typing import Any

from ortsweep.store import products, records
from ortsweep.store.compiled import read_program
from ortsweep.store.description import is_for_chat
from ortsweep.store.paths import DESCRIPTION
from ortsweep.store.pretrained import pretrained_model
from ortsweep.store.receipts import Product
from ortsweep.sweep.plan import Plan
from ortsweep.sweep.trial import Trial

REMEDY = "`ortsweep predict` generates them."
MOST_WEIGHTS_ON_A_CPU = 2**31
_MOST_WEIGHTS_ON_A_LOGIN_NODE = 400_000_000  # these answer in less time than a job spends in most queues


def may_have_answers(trial: Trial) -> bool:
    """As far as its settings tell. Only converting the data shows whether that holds conversations."""
    settings, data = trial.settings, trial.inputs.data
    is_language_model = settings.model.task == "causal_lm" and pretrained_model(settings)
    return bool(is_language_model and data.converted and (data.test or data.validation) and not settings.is_perf_test)


def has_answers(trial: Trial) -> bool:
    """Whether it is a Hugging Face model that learns from conversations, of which some are held out.

    While the data is not converted, it may be.
    """
    if not (may_have_answers(trial) and (folder := trial.inputs.data.converted)):
        return False
    description = records.read_if_whole(folder / DESCRIPTION)
    return not description or is_for_chat(description)


def weights_of(trial: Trial) -> int:
    """How many its model has, once that is compiled."""
    return int(read_program(trial.inputs.artifacts).get("sizes", {}).get("weights", 0))


def is_worth_a_job(trial: Trial, has_gpus: bool) -> bool:
    """Whether, on a cluster, its answers should wait for a compute node."""
    count = weights_of(trial)
    return count > _MOST_WEIGHTS_ON_A_LOGIN_NODE and (has_gpus or count <= MOST_WEIGHTS_ON_A_CPU)


def delivered_winner(plan: Plan) -> Trial | None:
    """The trial that `best/` holds, if it is one of the plan's."""
    return plan.trials.get(records.read_if_whole(plan.output_dir / "best/best.json").get("trial", ""))


def product_of(winner: Trial) -> Product:
    """The answers of the model in `best/`."""
    return products.answers(winner, Path(winner.settings.output_dir, "best", records.HUGGINGFACE))


def lacks_answers(plan: Plan) -> bool:
    """Whether the model in `best/` should have answers, and none of its own are stored."""
    return bool((winner := delivered_winner(plan)) and has_answers(winner) and product_of(winner).fault())


def stored_answers(winner: Trial) -> dict[str, Any]:
    """Returns the `answers`, or else the `obstacle` to them. It is empty for a model that has none."""
    if not has_answers(winner):
        return {}
    stored = records.read_if_whole(Path(winner.settings.output_dir, records.ANSWERS))
    return {"obstacle": stored.get("obstacle", REMEDY)} if product_of(winner).fault() else stored
