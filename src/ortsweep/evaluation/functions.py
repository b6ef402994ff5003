"""The metrics under `metrics`: functions that are called once, with all outputs and labels of the held-out data."""

import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np

from ortsweep.config.metrics import ON_REQUEST
from ortsweep.config.values import show
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS, Feed, cut_micro_batches
from ortsweep.errors import UserError, first_line
from ortsweep.evaluation import ranking_metrics
from ortsweep.importing import find_source_file, import_function
from ortsweep.ir.program import Program
from ortsweep.machine import require_memory
from ortsweep.objectives import objective_of
from ortsweep.store.description import read_description
from ortsweep.store.functions import record_reads
from ortsweep.store.paths import Inputs
from ortsweep.store.watcher import Watcher

_BYTES_OF_A_SCORE = 12  # in its batch, among all, and in the copy that a function gets


class Function:
    """One entry of `metrics`, imported. Whatever goes wrong in it is an error that names the entry."""

    def __init__(self, inputs: Inputs, name: str, watcher: Watcher) -> None:
        self._inputs, self._name, self._watcher, function = inputs, name, watcher, inputs.metrics[name]
        self.setting, self._file = show(f"metrics.{name}", function), find_source_file(function)
        self._call: Callable[..., Any]
        if function in ON_REQUEST:
            self._call = getattr(ranking_metrics, function)
            return
        with self._recording_reads(), self._blamed("cannot be imported"):
            self._call = import_function(function, self.setting)

    @classmethod
    def all_of(cls, inputs: Inputs) -> dict[str, "Function"]:
        """They share a watcher, since one may use what a module has read and kept for another."""
        watcher = Watcher()
        return {name: cls(inputs, name, watcher) for name in inputs.metrics}

    def __call__(self, outputs: Any, labels: Any) -> float:
        with self._recording_reads(), self._blamed("failed"):
            found = self._call(outputs, labels)
        value = found.item() if getattr(found, "shape", None) == () else found
        if not isinstance(value, numbers.Real):
            raise UserError(f"{self.setting} returned a {type(found).__name__}. Make it return one number.")
        return float(value)

    @contextmanager
    def _recording_reads(self) -> Iterator[None]:
        with self._watcher.watching() if self._file else nullcontext():
            yield
        if self._file:
            others = filter(None, map(find_source_file, self._inputs.metrics.values()))
            found = self._watcher.found(self._inputs.output_dir, self._file, apart_from=others)
            record_reads(self._inputs, self._name, found)

    @contextmanager
    def _blamed(self, problem: str) -> Iterator[None]:
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:
            raise UserError(f"{self.setting} {problem} ({first_line(error)}). Correct it, and run again.") from error


class Rows(NamedTuple):
    """Outputs with their labels, and the sample that each row is from."""

    samples: np.ndarray
    outputs: np.ndarray
    labels: np.ndarray


class OfAllRows(Protocol):
    """What needs the rows of all batches and ranks at once."""

    def figures(self, parts: Sequence[Rows]) -> dict[str, float]: ...


class MetricFunctions:
    """A trial's functions, for the held-out data in `feed`. Raises UserError at once if they cannot be taken on it."""

    def __init__(self, inputs: Inputs, program: Program, feed: Feed) -> None:
        self._functions = Function.all_of(inputs)
        self._objective = objective_of(program)
        wanted = next(each for each in program.inputs if each.name == LABELS)
        self._classes = wanted.choices
        self._scaling = read_description(inputs.data.converted).get("scaling", {}).get(wanted.feature)
        if "top5_accuracy" in inputs.metrics.values() and (self._classes or 0) <= ranking_metrics.TOP:
            raise UserError(f"top5_accuracy is always 1 for a model with {self._classes} classes. Use accuracy.")
        parts = (feed.batch(x)[LABELS] for x, _ in cut_micro_batches(len(feed), 256, None))
        labels = sum(int(np.count_nonzero(each != IGNORED_LABEL)) for each in parts)
        require_memory(
            _BYTES_OF_A_SCORE * labels * (self._classes or 1),
            f"Holding the outputs for {labels:,} labels, as `metrics` needs,",
            "Hold out less data, or remove the metric.",
        )

    def rows_of(self, samples: np.ndarray, outputs: np.ndarray, labels: np.ndarray) -> Rows:
        """Returns a batch in the form that the functions take: a row for each class label, or else for each sample."""
        once = np.unique(samples, return_index=True)[1]  # a model with a fixed batch size may have run copies
        if self._classes or outputs.size == labels.size:  # the user's own loss may take more outputs than labels
            outputs = outputs.reshape(*labels.shape, *filter(None, [self._classes]))
        outputs = outputs[once]
        samples, labels = samples[once], labels[once]
        if self._classes or (self._objective.ignores_labels and labels[0].size == 1):
            counted = labels != IGNORED_LABEL
            return Rows(samples[counted.nonzero()[0]], outputs[counted], labels[counted])
        if self._scaling:
            mean, std = (np.asarray(self._scaling[key], np.float32).ravel() for key in ("mean", "std"))
            outputs, labels = ((x.reshape(len(x), -1) * std + mean).reshape(x.shape) for x in (outputs, labels))
        return Rows(samples, outputs, labels)

    def figures(self, parts: Sequence[Rows]) -> dict[str, float]:
        """Calls each function on all rows, in the data's order. A model that has diverged gets NaN instead."""
        samples, outputs, labels = map(np.concatenate, zip(*parts, strict=True))
        if np.isnan(outputs).any() or np.isposinf(outputs).any():
            return dict.fromkeys(self._functions, math.nan)
        order = np.argsort(samples, kind="stable")
        return {name: function(outputs[order], labels[order]) for name, function in self._functions.items()}
