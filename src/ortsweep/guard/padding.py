"""Finds out whether a model's padding can be skipped: whether texts train alike at any length and in any company."""

import itertools
import logging
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ortsweep.config.settings import Settings
from ortsweep.data.loader.feed import Feed
from ortsweep.data.loader.lengths import Lengths
from ortsweep.data.loader.randomness import dropout_keys
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import list_some
from ortsweep.guard.case import Case, Results, Stored
from ortsweep.guard.comparison import compare, precision_of
from ortsweep.guard.compiled import Compiled
from ortsweep.ir.program import DROPOUT_KEYS, UPDATE_KEY, Program
from ortsweep.objectives import objective_of

logger = logging.getLogger(__name__)

_SAMPLES_TRIED = 1024


def ignores_padding(settings: Settings, artifacts: Path, shards: Path, threads: int) -> bool:
    """Compares two short texts in one short batch with the same texts apart, one of them with all of its padding."""
    program = Program.load(artifacts)
    if not (lengths := program.lengths) or not lengths.padding:
        return False
    if (case := _two_short_texts(artifacts, program, lengths, Feed(Shards(shards), program.inputs))) is None:
        logger.info("Padding is not skipped, since too few short texts have labels.")
        return False
    compiled, precision = Compiled(settings, threads), precision_of(program.narrow_type, settings.allow_tf32)
    found = compare(partial(_apart, compiled), compiled.training_pass, case, precision)
    if found.mismatches:
        logger.info(
            "Every sample runs with all of its padding, which is slower, because the padding or the other samples of a "
            "batch change %s. To spare this check, set `skip_padding: false`.",
            list_some(found.mismatches, 3),
        )
    return not found.mismatches


def _two_short_texts(artifacts: Path, program: Program, lengths: Lengths, feed: Feed) -> Case | None:
    samples = feed.labelled_samples(objective_of(program).ignores_labels)
    labelled = np.array(list(itertools.islice(samples, _SAMPLES_TRIED)))
    needed = np.concatenate([lengths.needed_by(feed.batch(sample[None])) for sample in labelled])
    shortest = np.argsort(needed, kind="stable")[: (size := 2 * objective_of(program).rules.together)]
    if len(shortest) < size or (length := int(needed[shortest].max())) == lengths.full:
        return None
    keys = dropout_keys(0, 1, np.arange(size))  # the masks must be the same too
    batch = feed.batch(labelled[shortest]) | {DROPOUT_KEYS: keys, UPDATE_KEY: keys[:1]}
    return Case(artifacts, program, batch, length=length)


def _apart(compiled: Compiled, case: Case) -> Results:
    def alone(half: int, length: int | None) -> Results:
        batch = {name: x if name == UPDATE_KEY else np.split(x, 2)[half] for name, x in case.batch.items()}
        part = replace(case, batch=batch, length=length)
        share = np.float32(part.counted_labels / case.counted_labels)
        return ((name, share * values) for name, values in compiled.training_pass(part))

    with tempfile.TemporaryDirectory() as folder:
        padded = Stored(alone(0, None), Path(folder))
        yield from ((name, values + padded[name]) for name, values in alone(1, case.length))
