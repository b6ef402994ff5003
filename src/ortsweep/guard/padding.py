"""Finds out whether a model's padding can be skipped: whether texts train alike at any length and in any company."""

import itertools
import logging
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ortsweep.compiler.short_samples import shortened
from ortsweep.config.settings import Settings
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS, Feed
from ortsweep.data.loader.randomness import dropout_keys
from ortsweep.data.shards.pb import Batch
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import first_line, list_some
from ortsweep.guard.case import Case, Results, Stored
from ortsweep.guard.comparison import compare, precision_of
from ortsweep.guard.compiled import Compiled
from ortsweep.ir.lengths import Lengths
from ortsweep.ir.program import DROPOUT_KEYS, UPDATE_KEY, Program
from ortsweep.objectives import objective_of
from ortsweep.store.programs import load_program

logger = logging.getLogger(__name__)

_SAMPLES_TRIED = 1024
_FEW_TOKENS = (20, 13)


class Padding(NamedTuple):
    """The fields of `Verdict` that say what may be skipped."""

    ignores_padding: bool = False
    runs_unpadded: bool = False


def judge_padding(settings: Settings, artifacts: Path, shards: Path, threads: int) -> Padding | None:
    """Compares two short texts in one short batch with the same texts apart, the longer with all its padding.

    Returns None if the data has no such texts.
    """
    program = load_program(artifacts)
    if not (lengths := program.lengths) or not lengths.padding:
        return Padding()
    if not (cases := _two_short_texts(artifacts, program, lengths, Feed(Shards(shards), program.inputs))):
        logger.info("Padding is not skipped, since too few short texts have labels.")
        return None
    compiled, precision = Compiled(settings, threads), precision_of(program.narrow_type, settings.allow_tf32)
    against_apart = partial(compare, partial(_apart, compiled), compiled.training_pass, precision=precision)
    for is_unpadded in (True, False):
        try:
            mismatches = [
                name for case in cases for name in against_apart(replace(case, is_unpadded=is_unpadded)).mismatches
            ]
        except Exception as error:  # each executor has its own kinds
            if not is_unpadded:
                raise
            logger.info("Texts do not run as one row of tokens: %s", first_line(error), exc_info=True)
            continue
        if not mismatches:
            return Padding(True, is_unpadded)
        if is_unpadded:
            logger.info("Texts do not run as one row of tokens, since that changes %s.", list_some(mismatches, 3))
    logger.info(
        "Every sample runs with all of its padding, which is slower, because the padding or the other samples of a "
        "batch change %s. To spare this check, set `skip_padding: false`.",
        list_some(mismatches, 3),
    )
    return Padding()


def _two_short_texts(artifacts: Path, program: Program, lengths: Lengths, feed: Feed) -> list[Case]:
    """Training cuts a batch right after its longest text, and leaves padding after the others. The cases do both."""
    objective = objective_of(program)
    labelled = np.array(list(itertools.islice(feed.labelled_samples(objective.ignores_labels), _SAMPLES_TRIED)))
    texts = np.concatenate([lengths.of_texts(feed.batch(sample[None])) for sample in labelled])
    short, size = np.flatnonzero(texts < lengths.full), 2 * objective.together
    if len(short) < size:
        return []
    short = short[np.argsort(texts[short], kind="stable")]
    # No batch is cut shorter than one step, and a model need not run there.
    last = np.searchsorted(texts[short], max(lengths.step, texts[short[0]] + 1)).clip(size - 1, len(short) - 1)
    chosen = short[[*range(size - 1), last]]
    keys = dropout_keys(0, 1, np.arange(size))  # the masks must be the same too
    batch = feed.batch(labelled[chosen]) | {DROPOUT_KEYS: keys, UPDATE_KEY: keys[:1]}
    if lengths.padding.keys() == {LABELS}:  # what follows the last label may be text, so here it is
        ends, own = texts[chosen, None], np.arange(lengths.full)
        places = np.where(own < ends, own, np.random.default_rng(0).integers(ends, size=(size, lengths.full)))
        batch |= {name: batch[name][np.arange(size)[:, None], places] for name in lengths.inputs if name != LABELS}
    shortest, longest = texts[chosen[[0, -1]]].tolist()
    cuts = {longest, max(longest, min(shortest + 1, lengths.full - 1))}
    return [Case(artifacts, program, batch, length=each) for each in sorted(cuts)]


def uneven_texts(artifacts: Path, program: Program, feed: Feed) -> Case | None:
    """Returns texts that are cut to a few tokens, and to different lengths. Returns None if they keep no labels."""
    lengths, objective, rows = program.lengths, objective_of(program), list[Batch]()
    if not (lengths and lengths.padding and lengths.full > _FEW_TOKENS[0]):
        return None
    for sample in itertools.islice(feed.labelled_samples(objective.ignores_labels), _SAMPLES_TRIED):
        text = int(lengths.of_texts(batch := feed.batch(np.array([sample])))[0])
        row, wanted = lengths.cut(batch, text), _FEW_TOKENS[len(rows) % 2]
        row |= shortened({name: row[name] for name in lengths.inputs}, text, wanted) if text > wanted else {}
        row = lengths.cut(row, _FEW_TOKENS[0])
        rows += [row] * (LABELS not in row or bool((row[LABELS] != IGNORED_LABEL).any()))
        if len(rows) == 2 * objective.together:
            batch = {name: np.concatenate([each[name] for each in rows]) for name in row}
            return Case(artifacts, program, batch, length=_FEW_TOKENS[0])
    return None


def _apart(compiled: Compiled, case: Case) -> Results:
    def alone(half: int, length: int | None) -> Results:
        batch = {name: x if name == UPDATE_KEY else np.split(x, 2)[half] for name, x in case.batch.items()}
        part = replace(case, batch=batch, length=length, is_unpadded=False)
        share = np.float32(part.counted_labels / case.counted_labels)
        return ((name, share * values) for name, values in compiled.training_pass(part))

    with tempfile.TemporaryDirectory() as folder:
        padded = Stored(alone(1, None), Path(folder))
        yield from ((name, values + padded[name]) for name, values in alone(0, case.length))
