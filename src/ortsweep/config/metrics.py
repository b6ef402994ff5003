"""The figures by which trials and checkpoints are ranked."""

from dataclasses import dataclass

ON_TEST_DATA = ("test_loss", "accuracy", "perplexity", "macro_f1", "rmse", "mae", "r2")
OF_TRAINING = ("train_loss", "samples_per_second", "peak_memory_mb")
_HIGHER_IS_BETTER = ("accuracy", "macro_f1", "r2", "samples_per_second")
_LOSSES_OF: dict[str, tuple[str, ...]] = {"perplexity": ("cross_entropy",)}
_LOSSES_OF |= dict.fromkeys(("accuracy", "macro_f1"), ("cross_entropy", "bce_with_logits"))
_LOSSES_OF |= dict.fromkeys(("rmse", "mae", "r2"), ("mse", "l1"))


def on_validation_data(name: str) -> str:
    """Returns the name that a metric has when it is taken on the validation data."""
    return "validation_" + name.removeprefix("test_")


ON_VALIDATION_DATA = tuple(map(on_validation_data, ON_TEST_DATA))
FIGURES = (*ON_VALIDATION_DATA, *ON_TEST_DATA, *OF_TRAINING)


def is_measured(name: str, loss: str) -> bool:
    """Whether trials with this loss have the metric `name`."""
    return loss in _LOSSES_OF.get(name.removeprefix("validation_"), (loss,))


def usual_direction(name: str) -> str:
    """Returns "max" for a metric of which more is better, and otherwise "min"."""
    return "max" if name.removeprefix("validation_") in _HIGHER_IS_BETTER else "min"


@dataclass(frozen=True)
class Metric:
    """A figure by which trials are ranked, and whether its "min" or its "max" is best."""

    name: str
    direction: str

    def badness(self, value: float) -> float:
        """Returns the value as a sort key that puts the best first."""
        return -value if self.direction == "max" else value
