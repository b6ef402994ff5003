"""The figures besides the loss, from sums that add up over batches and ranks. The definitions are scikit-learn's."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.shards.pb import Batch
from ortsweep.ir.program import PLAIN_LOSS_SUM

if TYPE_CHECKING:
    from ortsweep.tasks.task import Score

MOST_CLASSES_IN_CONFUSION = 100


class Metrics:
    """Turns a model's outputs into sums, and sums into figures. This base has none."""

    size = 0  # of the sums

    def add(self, sums: np.ndarray, outputs: np.ndarray, batch: Batch, share: float) -> None:
        """Counts a batch with the factor `share`. Of outputs with classes, it gets only the likeliest class.

        `batch` has the graph's inputs, and all its outputs.
        """

    def figures(self, sums: np.ndarray) -> dict[str, float]:
        return {}

    def confusion(self, sums: np.ndarray) -> list[list[int]] | None:
        return None


class Classes(Metrics):
    """The metrics of a classifier. The outputs that it is given are the predicted classes.

    Sums: for each class its hits, labels and predictions; then the confusion matrix, if it is small.
    """

    def __init__(self, classes: int) -> None:
        self._classes = classes
        self._has_matrix = classes <= MOST_CLASSES_IN_CONFUSION
        self.size = (3 + self._has_matrix * classes) * classes

    def _choices(self, outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs, labels

    def add(self, sums: np.ndarray, outputs: np.ndarray, batch: Batch, share: float) -> None:
        counted = (labels := batch[LABELS]).ravel() != IGNORED_LABEL
        predicted, true = (each.ravel()[counted].astype(np.int64) for each in self._choices(outputs, labels))
        table = sums.reshape(-1, self._classes)
        for row, classes in enumerate([true[true == predicted], true, predicted]):
            np.add.at(table[row], classes, share)
        if self._has_matrix:
            np.add.at(table[3:], (true, predicted), share)

    def figures(self, sums: np.ndarray) -> dict[str, float]:
        hits, true, predicted = sums.reshape(-1, self._classes)[:3]
        seen = true + predicted > 0
        return {
            "accuracy": float(hits.sum() / true.sum()),
            "macro_f1": float(np.mean(2 * hits[seen] / (true + predicted)[seen])),
        }

    def confusion(self, sums: np.ndarray) -> list[list[int]] | None:
        return sums.reshape(-1, self._classes)[3:].round().astype(int).tolist() if self._has_matrix else None


class ClassesAndScore(Metrics):
    """The metrics of a classifier, and its task's own. The sums of that come first."""

    def __init__(self, classes: int, score: "Score") -> None:
        self._classes, self._score = Classes(classes), score
        self.size = score.size + self._classes.size

    def add(self, sums: np.ndarray, outputs: np.ndarray, batch: Batch, share: float) -> None:
        self._score.add(sums[: self._score.size], outputs, batch[LABELS], share)
        self._classes.add(sums[self._score.size :], outputs, batch, share)

    def figures(self, sums: np.ndarray) -> dict[str, float]:
        return self._classes.figures(sums[self._score.size :]) | self._score.figures(sums[: self._score.size])

    def confusion(self, sums: np.ndarray) -> list[list[int]] | None:
        return self._classes.confusion(sums[self._score.size :])


class WithPerplexity(Metrics):
    """Other metrics, and the perplexity under a loss that is not the cross-entropy. Its two sums come first."""

    def __init__(self, others: Metrics) -> None:
        self._others, self.size = others, 2 + others.size

    def add(self, sums: np.ndarray, outputs: np.ndarray, batch: Batch, share: float) -> None:
        sums[:2] += share * batch[PLAIN_LOSS_SUM].item(), share * np.count_nonzero(batch[LABELS] != IGNORED_LABEL)
        self._others.add(sums[2:], outputs, batch, share)

    def figures(self, sums: np.ndarray) -> dict[str, float]:
        return self._others.figures(sums[2:]) | {"perplexity": perplexity(sums[0] / sums[1])}

    def confusion(self, sums: np.ndarray) -> list[list[int]] | None:
        return self._others.confusion(sums[2:])


class TwoClasses(Classes):
    """The metrics of a classifier with one logit."""

    def __init__(self) -> None:
        super().__init__(2)

    def _choices(self, outputs: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outputs > 0, labels > 0.5


class Tags(Metrics):
    """The metrics of several logits that are each a yes or no. It sums hits, labels, predictions and samples."""

    def __init__(self, tags: int) -> None:
        self._tags = tags
        self.size = 4 * tags

    def add(self, sums: np.ndarray, outputs: np.ndarray, batch: Batch, share: float) -> None:
        labels = batch[LABELS].reshape(-1, self._tags)
        counted = labels != IGNORED_LABEL
        true, predicted = labels > 0.5, (outputs.reshape(labels.shape) > 0) & counted
        sums += share * np.concatenate([each.sum(0) for each in (true & predicted, true, predicted, counted)])

    def figures(self, sums: np.ndarray) -> dict[str, float]:
        hits, true, predicted, counted = sums.reshape(4, -1)
        either = true + predicted
        return {
            "accuracy": float((counted - either + 2 * hits).sum() / counted.sum()),
            "macro_f1": float(np.mean(2 * hits / np.where(either > 0, either, 1))),
        }


class Regression(Metrics):
    """The metrics of a regression. It sums samples, squared and absolute errors, labels and their squares."""

    def __init__(self, any_labels: np.ndarray, units: Sequence[float]) -> None:
        # Measured from one sample's labels, their variance is no small difference of large sums.
        self._origin = any_labels.ravel().astype(np.float64)
        self._units = np.asarray(units)
        self.size = 5 * len(self._origin)

    def add(self, sums: np.ndarray, outputs: np.ndarray, batch: Batch, share: float) -> None:
        true = batch[LABELS].reshape(-1, len(self._origin)).astype(np.float64)
        errors, moved = outputs.reshape(true.shape) - true, true - self._origin
        terms = (np.ones_like(true), errors**2, np.abs(errors), moved, moved**2)
        sums += share * np.concatenate([term.sum(0) for term in terms])

    def figures(self, sums: np.ndarray) -> dict[str, float]:
        table = sums.reshape(5, -1)
        squared, absolute, mean, mean_square = table[1:] / table[0]
        variance = mean_square - mean**2
        unexplained = np.divide(squared, variance, out=np.sign(squared), where=variance > 0)
        return {
            "rmse": float(np.mean(np.sqrt(squared) * self._units)),
            "mae": float(np.mean(absolute * self._units)),
            "r2": float(1 - unexplained.mean()),
        }


def perplexity(loss: float) -> float:
    """Returns the exponential of a mean cross-entropy, or infinity if that overflows."""
    try:
        return math.exp(loss)
    except OverflowError:
        return math.inf
