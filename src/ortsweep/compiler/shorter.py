"""Compiling a model of texts again for shorter lengths: to skip padding, and for the guard to need little memory."""

from dataclasses import replace

import numpy as np

from ortsweep.compiler.compilation import Compilation, FullLength
from ortsweep.compiler.frontend.loss import inputs_for
from ortsweep.compiler.infer import infer_facts
from ortsweep.compiler.short_samples import LENGTH, is_worth_shortening
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS, Feed, cut_micro_batches
from ortsweep.data.loader.lengths import Lengths, best_lengths
from ortsweep.data.readers.text import ATTENTION_MASK
from ortsweep.errors import UserError
from ortsweep.ir.edit import copy_of
from ortsweep.ir.exported import LENGTH_KEY, OWN_LOSS_KEY, SEQUENCE, read_metadata

_SAMPLES_MEASURED = 4096
_TOKENS_FOR_A_NODE = 0.5  # that a small language model trains on, on a CPU, while one node of it is compiled
_LONGEST_JUDGED = 128  # of the lengths that train. The guard needs none of its own if there is such a one


def choose_lengths(c: Compilation, activation_bytes: int) -> Lengths | None:
    """Returns the shorter lengths that are worth compiling, or None. `c` has its labels, and no loss yet."""
    if (lengths := _text_axis(c)) is None:
        return None
    short = []
    if padding := _signs_of_padding(c, lengths):
        lengths = replace(lengths, padding=padding)
        texts = _lengths_of_some_texts(c, lengths)
        repays_compiling = _TOKENS_FOR_A_NODE * len(c.forward.graph.node) * len(texts) / len(c.shards)
        short = best_lengths(texts, lengths.full, repays_compiling)
    lengths = replace(lengths, padding=padding if short else {})
    is_large = c.options.is_exported and activation_bytes > c.options.most_bytes_judged
    if is_large and (short[0] > _LONGEST_JUDGED if short else is_worth_shortening(lengths.full)):
        short.insert(0, LENGTH)
    return replace(lengths, short=short) if short else None


def _text_axis(c: Compilation) -> Lengths | None:
    """Our export has proved its graph for any length. A user's file declares that."""
    has_labels, batch = c.objective.rules.has_labels, c.sample_batches[0]
    own = [each for each in c.inputs if each.name != LABELS or not has_labels]
    if full := read_metadata(c.forward, LENGTH_KEY):
        axes = {name: value.type.tensor_type.shape.dim[1:2] for name, value in c.of_any_length.items()}
        along = [each.name for each in own if any(axis.dim_param == SEQUENCE for axis in axes.get(each.name, ()))]
    elif free := [each.name for each in own if list(each.shape[:1]) == [None]]:
        full = batch[free[0]].shape[1]
        along = [name for name in free if batch[name].shape[1] == full]
    else:
        return None
    if has_labels and batch[LABELS].shape[1:2] == (full,):
        along.append(LABELS)
    return Lengths(full, along, {})


def _signs_of_padding(c: Compilation, lengths: Lengths) -> dict[str, int]:
    """There are none where another grouping of the samples, or a cut of their labels, would change the result."""
    objective, batch = c.objective, c.sample_batches[0]
    if not c.options.skip_padding or c.statistics or c.fixed_batch_size or objective.output_is_loss:
        return {}
    if read_metadata(c.forward, OWN_LOSS_KEY):
        return {}
    signs = {each.name: 0 for each in c.inputs if ATTENTION_MASK in (each.name, each.feature)}
    if LABELS in lengths.inputs:
        if not objective.has_classes:
            return {}
        signs[LABELS] = IGNORED_LABEL
    return signs if all(name in lengths.inputs and batch[name].ndim == 2 for name in signs) else {}


def _lengths_of_some_texts(c: Compilation, lengths: Lengths) -> np.ndarray:
    feed = Feed(c.shards, [each for each in c.inputs if each.name in lengths.padding])
    samples = np.unique(np.linspace(0, len(feed) - 1, _SAMPLES_MEASURED).astype(int))
    parts = cut_micro_batches(len(samples), 256, None)
    return np.concatenate([lengths.of_texts(feed.batch(samples[places])) for places, _ in parts])


def shortened(c: Compilation, lengths: Lengths, length: int, full: FullLength) -> Compilation:
    """Returns a copy of `c`, which has its labels and no loss yet, for samples that are cut to `length`."""
    c = replace(c, forward=copy_of(c.forward), inference=copy_of(c.inference), full_length=full)
    for each in [*c.forward.graph.input, *c.inference.graph.input]:
        if each.name in lengths.inputs and (axis := each.type.tensor_type.shape.dim[1]).dim_value:
            axis.dim_value = length
    c.inputs = [replace(x, shape=[length, *x.shape[1:]]) if x.name in lengths.inputs else x for x in c.inputs]
    c.sample_batches = [lengths.cut(batch, length) for batch in c.sample_batches]
    c.model_facts = infer_facts(c.forward, [batch | c.weights for batch in c.sample_batches], c.memo)
    needed = inputs_for(c.objective, c.label_feature, c.scores(), c.fixed_batch_size)
    shapes = {x.name: x.shape for x in c.inputs}
    if any(list(each.shape) != list(shapes[each.name]) for each in needed):
        raise UserError("its output would no longer fit the labels")
    return c
