"""Finds out whether the samples of a micro-batch affect each other, so that its size changes more than the speed."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ortsweep.config.settings import Settings
from ortsweep.data.loader.feed import Feed
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import OutOfGpuMemory, OutOfMemory, UserError, first_line
from ortsweep.guard.case import OUTPUT, Case, Results, Stored, batches_of, short_length
from ortsweep.guard.comparison import FLOAT32, Pass, Precision, compare, precision_of
from ortsweep.guard.compiled import Compiled
from ortsweep.guard.limits import LARGE_BYTES
from ortsweep.objectives import objective_of
from ortsweep.runtime.out_of_memory import explaining_lack_of_memory
from ortsweep.store.programs import load_program

logger = logging.getLogger(__name__)

_MOST_SAMPLES = 16

Parts = Sequence[np.ndarray]  # the rows of each micro-batch


class Mixing:
    """Runs the same samples in other company, and compares the results."""

    def __init__(self, settings: Settings, artifacts: Path, shards: Path, threads: int) -> None:
        self._settings, self._compiled = settings, Compiled(settings, threads)
        self._program = program = load_program(artifacts)
        self._objective = objective_of(program)
        per_sample = max(1, program.sizes["activation_bytes"])
        if fixed := program.fixed_batch_size:
            rows = np.arange(2 * fixed)
            self._ways = [np.split(rows, 2), [rows[::2], rows[1::2]]]
        else:
            together, fewest = self._objective.together, 3 if self._objective.output_is_loss else 2
            groups = int(np.clip(LARGE_BYTES // 8 // per_sample // together, fewest, _MOST_SAMPLES))
            rows = np.arange(groups * together)
            self._ways = [[rows], np.split(rows, [max(1, groups // 3) * together])]
        feed, is_long = Feed(Shards(shards), program.inputs), per_sample > LARGE_BYTES // _MOST_SAMPLES
        length = short_length(program) if is_long else None
        try:
            (batch,) = batches_of(feed, program, len(rows), 1, length)
        except UserError:  # no shortened text has a label
            (batch,) = batches_of(feed, program, len(rows), 1, length := None)
        if len(rows) > 2:  # one sample comes twice, since some losses look only at pairs of one class
            batch = {name: x[[*rows[:-1], 0]] for name, x in batch.items()}
        self._case = Case(artifacts, program, batch, length=length)

    def in_training(self) -> bool:
        """Whether the loss or a gradient depends on it. A buffer does, since it moves once for each micro-batch."""
        precision = precision_of(self._program.narrow_type, self._settings.allow_tf32)
        return bool(self._program.state) or self._differs(partial(_mean_over, self._compiled.training_pass), precision)

    def in_evaluation(self) -> bool:
        """Whether the output does."""
        joined = _mean_over if self._objective.output_is_loss else _rows_of
        return self._differs(partial(joined, self._compiled.evaluation_pass), FLOAT32)

    def _differs(self, run: Callable[[Parts, Case], Results], precision: Precision) -> bool:
        one_way, other_way = (partial(run, parts) for parts in self._ways)
        try:
            with explaining_lack_of_memory("The test of whether samples mix", self._settings.gpu_mem_limit_in_gb):
                return bool(compare(one_way, other_way, self._case, precision).mismatches)
        except (OutOfMemory, OutOfGpuMemory):  # then no micro-batch has two samples
            return False
        except Exception as error:  # each executor has its own kinds
            logger.info("The model does not run batches of every size (%s).", first_line(error))
            return True


def _part_of(case: Case, rows: np.ndarray) -> Case:
    return replace(case, batch={name: x[rows] for name, x in case.batch.items()})


def _mean_over(run: Pass, parts: Parts, case: Case) -> Results:
    def weighted(rows: np.ndarray) -> Results:
        share = np.float32((part := _part_of(case, rows)).counted_labels / case.counted_labels)
        return ((name, share * values) for name, values in run(part))

    with tempfile.TemporaryDirectory() as folder:
        others = [Stored(weighted(rows), Path(folder, str(number))) for number, rows in enumerate(parts[1:])]
        yield from ((name, sum((each[name] for each in others), values)) for name, values in weighted(parts[0]))


def _rows_of(run: Pass, parts: Parts, case: Case) -> Results:
    outputs = [dict(run(_part_of(case, rows)))[OUTPUT].reshape(len(rows), -1) for rows in parts]
    yield OUTPUT, np.concatenate(outputs)[np.argsort(np.concatenate(parts))]
