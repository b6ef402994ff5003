"""The functions under `metrics` for a task that writes texts. They get the generated texts and the true ones."""

from collections.abc import Callable, Iterable

import numpy as np

from ortsweep.config.metrics import ON_REQUEST
from ortsweep.config.values import show
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS
from ortsweep.data.shards.pb import Batch
from ortsweep.data.tokenizer import load_stored_tokenizer
from ortsweep.errors import UserError
from ortsweep.evaluation.functions import Function
from ortsweep.store.description import read_description
from ortsweep.store.paths import Inputs
from ortsweep.tasks import task_that_made


def has_text_metrics(inputs: Inputs) -> bool:
    """Whether the trial has functions, and they are taken on generated texts."""
    task = task_that_made(read_description(inputs.data.converted)) if inputs.metrics else None
    return bool(task and task.writes_targets)


class TextMetrics:
    """A trial's functions. Raises UserError at once if one cannot be imported, or takes no texts."""

    def __init__(self, inputs: Inputs) -> None:
        for name in (name for name, function in inputs.metrics.items() if function in ON_REQUEST):
            setting = show(f"metrics.{name}", inputs.metrics[name])
            raise UserError(f"{setting} needs scores, but this task's metrics get generated texts. Remove it.")
        self._functions = Function.all_of(inputs)
        assert inputs.data.converted
        self._folder, self._description = inputs.data.converted, read_description(inputs.data.converted)

    def figures(self, batches: Iterable[Batch], likeliest: Callable[[Batch], np.ndarray]) -> dict[str, float]:
        """`likeliest` runs the model, and returns its choice for each label."""
        task, tokenizer = task_that_made(self._description), load_stored_tokenizer(self._folder)
        assert task

        def texts(rows: np.ndarray) -> list[str]:
            return [tokenizer.decode(each[each != IGNORED_LABEL], skip_special_tokens=True) for each in rows]

        generated, true = [], []
        for batch in batches:
            generated += texts(task.generate(batch, likeliest, self._description))
            true += texts(batch[LABELS])
        return {name: function(list(generated), list(true)) for name, function in self._functions.items()}
