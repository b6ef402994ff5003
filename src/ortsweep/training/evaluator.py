"""Measures a set of weights on every test sample, once."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ortsweep.config.trial import Trial
from ortsweep.data.feed import IGNORED_LABEL, LABELS, Feed, counted_labels, pieces
from ortsweep.data.shards import Shards
from ortsweep.errors import UserError
from ortsweep.graph import runtime
from ortsweep.graph.program import EVAL_MODEL, LOSS_SUM, Program

_LARGEST_EXPONENT = 700


class Evaluator:
    def __init__(
        self, trial: Trial, folder: Path, program: Program, threads: int, gpu: runtime.Gpu | None = None
    ) -> None:
        assert trial.settings.batch_size, "only for resolved trials"
        self._folder, self._program, self._batch_size = folder, program, trial.settings.batch_size
        self.feed = Feed(Shards(folder), program.inputs)
        self._gpu = gpu
        self._session = runtime.open_session(trial.artifacts_folder / EVAL_MODEL, threads, gpu=gpu, share_memory=True)

    def measure(self, weights: Mapping[str, np.ndarray]) -> dict[str, float]:
        return self.figures(self.totals(weights))

    def totals(self, weights: Mapping[str, np.ndarray], part: int = 0, parts: int = 1) -> np.ndarray:
        """The summed loss, the counted labels and the correct ones, in one of several shares of the test set."""
        loss, resident = self._program.loss, runtime.uploaded(weights, self._gpu)
        total = count = correct = 0.0
        batches = pieces(len(self.feed), self._batch_size, self._program.fixed_batch_size)
        for indices, share in itertools.islice(batches, part, None, parts):
            batch = self.feed.batch(indices)
            outputs = runtime.run(self._session, {**resident, **batch})
            total += share * outputs[LOSS_SUM].item()
            count += share * counted_labels(loss, batch)
            if loss == "cross_entropy":
                correct += share * int(
                    (outputs[self._program.output].argmax(-1).ravel() == batch[LABELS].ravel()).sum()
                )
            elif loss == "bce_with_logits":
                labels = batch[LABELS].ravel()
                agrees = (outputs[self._program.output].ravel() > 0) == (labels > 0.5)
                correct += share * int((agrees & (labels != IGNORED_LABEL)).sum())
        return np.array([total, count, correct])

    def figures(self, totals: np.ndarray) -> dict[str, float]:
        total, count, correct = totals.tolist()
        loss = self._program.loss
        if count == 0:
            raise UserError(f"{self._folder}: every label is {IGNORED_LABEL}, and so ignored. Give labelled test data.")

        figures = {"test_loss": total / count}
        if loss in ("cross_entropy", "bce_with_logits"):
            figures["accuracy"] = correct / count
        if loss == "cross_entropy":
            figures["perplexity"] = math.inf if total / count > _LARGEST_EXPONENT else math.exp(total / count)
        return figures
