"""The figures of a task that puts one answer together from several samples, which any ranks and batches may have."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortsweep.data.shards.reader import Shards
from ortsweep.evaluation.functions import Function, Rows
from ortsweep.store.description import read_description
from ortsweep.store.paths import Inputs
from ortsweep.tasks import task_that_made
from ortsweep.tasks.task import Answers


class JoinedAnswers:
    """The task's own figures, and the trial's functions. Those get the found answers, and the true ones of each."""

    def __init__(self, inputs: Inputs, answers: Answers) -> None:
        self._answers, self._functions = answers, Function.all_of(inputs)

    @classmethod
    def of(cls, inputs: Inputs, shards: Shards) -> "JoinedAnswers | None":
        """Returns None for any other task."""
        task = task_that_made(description := read_description(inputs.data.converted))
        return cls(inputs, answers) if task and (answers := task.answers(description, shards)) else None

    def rows_of(self, samples: np.ndarray, outputs: np.ndarray, labels: Any) -> Rows:
        """Keeps only what the task needs of a batch's outputs."""
        return Rows(samples, self._answers.choices(samples, outputs), samples)

    def figures(self, parts: Sequence[Rows]) -> dict[str, float]:
        """A model that has diverged gets NaN."""
        samples, choices, _ = map(np.concatenate, zip(*parts, strict=True))
        found, true = self._answers.texts(choices[np.unique(samples, return_index=True)[1]])
        figures = self._answers.figures(found, true)
        if np.isnan(choices).any():
            return dict.fromkeys([*figures, *self._functions], math.nan)
        return figures | {name: each(list(found), list(map(list, true))) for name, each in self._functions.items()}
