"""The figures by which trials and checkpoints are ranked."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ortsweep.config.losses import losses, rules_of
from ortsweep.config.tasks import TASKS_OF_FIGURE

OF_TRAINING = ("train_loss", "samples_per_second", "peak_memory_mb")
ON_REQUEST = ("roc_auc", "top5_accuracy")  # these need all scores at once, as the functions of users do
_HIGHER_IS_BETTER = ("samples_per_second", *ON_REQUEST, *TASKS_OF_FIGURE)
# What else a trial's records and the summary hold.
_TAKEN = {"trial", "status", "reason", "log", "loss", "update", "updates", "exported_update", "stop", "has_ended"}
_TAKEN |= {"samples", "confusion", "hashes", "seed", "seeds", "metric", "checkpoints", "format_version"}
_TAKEN |= {"perplexity"}  # which `shown_figures` would hide


def _of_losses() -> dict[str, str]:
    return {name: direction for rules in losses().values() for name, direction in rules.figures.items()}


def on_test_data() -> tuple[str, ...]:
    """Returns the names of the figures that are measured without asking, wherever they fit the loss and the task."""
    return ("test_loss", *_of_losses(), *TASKS_OF_FIGURE)


def on_validation_data(name: str) -> str:
    """Returns the name that a metric has when it is taken on the validation data."""
    return "validation_" + name.removeprefix("test_")


def figures_with(functions: Iterable[str]) -> tuple[str, ...]:
    """Returns the names of all figures, with those of these metrics, in the order of the summary's columns."""
    held_out = dict.fromkeys((*on_test_data(), *functions))
    return (*map(on_validation_data, held_out), *held_out, *OF_TRAINING)


def shown_figures(names: Iterable[str], of_language_model: bool) -> list[str]:
    """Leaves out the perplexity of other models. The stored results keep it, since scripts may read it."""
    return [name for name in names if of_language_model or name.removeprefix("validation_") != "perplexity"]


def is_free(name: str, measured: Iterable[str]) -> bool:
    """Whether a metric of the user's can have this name, beside the figures that its trial's loss and task have."""
    is_plain = re.fullmatch(r"(?!validation_|test_)[A-Za-z][A-Za-z0-9_]*(?<!_id)", name)
    return bool(is_plain) and name not in {*measured, *OF_TRAINING, *_TAKEN}


def is_measured(name: str, loss: str) -> bool:
    """Whether trials with this loss have the metric `name`."""
    name, rules = name.removeprefix("validation_"), rules_of(loss)
    return name in (*rules.figures, *rules.on_request) or name not in (*_of_losses(), *ON_REQUEST)


def usual_direction(name: str) -> str:
    """Returns "max" for a metric of which more is better, and otherwise "min"."""
    name = name.removeprefix("validation_")
    return "max" if name in _HIGHER_IS_BETTER else _of_losses().get(name, "min")


@dataclass(frozen=True)
class Metric:
    """A figure by which trials are ranked, and whether its "min" or its "max" is best."""

    name: str
    direction: str

    def badness(self, value: float) -> float:
        """Returns the value as a sort key that puts the best first."""
        return -value if self.direction == "max" else value
