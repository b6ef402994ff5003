"""The passes that fit an objective to the model and the labels, and attach it."""

import itertools
import logging
import math
from dataclasses import replace

import numpy as np

from ortsweep.compiler.compilation import Compilation, Fitting
from ortsweep.compiler.frontend.inputs import running_on_samples
from ortsweep.compiler.frontend.loss import (
    add_own_loss,
    attach_loss,
    find_class_axis,
    inputs_for,
    scores_of,
    shape_of_a_sample,
    with_classes_last,
)
from ortsweep.compiler.frontend.loss_function import Example
from ortsweep.compiler.infer import infer_facts
from ortsweep.data.labels import check_minus_one, choose_class_weights
from ortsweep.data.loader.feed import IGNORED_LABEL, LABELS, Feed, cut_micro_batches
from ortsweep.data.readers.text import INPUT_IDS
from ortsweep.data.shifting import are_unshifted
from ortsweep.errors import UserError
from ortsweep.ir.activation import ends_in_probabilities
from ortsweep.ir.edit import copy_of, remove_unused
from ortsweep.ir.exported import (
    OWN_LOSS_KEY,
    next_value,
    read_metadata,
)
from ortsweep.ir.inputs import Input
from ortsweep.ir.loss_function import CLASSES, NUMBERS, LossForm
from ortsweep.ir.program import PLAIN_LOSS_SUM
from ortsweep.runtime.onnxruntime.sessions import open_session

logger = logging.getLogger(__name__)

_SAMPLES_SEEN = 64


def find_kind_of_labels(c: Fitting) -> None:
    """For the user's function, finds the built-in loss that has such labels for such an output."""
    if not c.loss_capture:
        return
    _infer_model_facts(c)
    shape = shape_of_a_sample(c.model_facts[c.forward.graph.output[0].name], c.fixed_batch_size)
    if shape is None:  # the next pass says so
        return
    like, stored = c.loss_capture.kind_for(c.label_feature, shape), c.shards.features[c.label_feature].shape
    has_own = like == NUMBERS and math.prod(shape) != math.prod(stored)
    c.loss_form = LossForm(like, own_labels=[size for size in stored if size > 1] if has_own else None)
    if c.options.class_axis is not None and like != CLASSES:
        raise UserError("`class_axis` has no effect, since the labels are no classes. Remove it.")


def _infer_model_facts(c: Fitting) -> None:
    runs = [batch | c.weights for batch in c.read_sample_batches()]
    with running_on_samples():
        if not c.options.is_exported:  # a file from elsewhere may be malformed in any way
            open_session(c.forward, 1, optimize=False)
        c.model_facts = infer_facts(c.forward, runs, c.memo)


def fit_labels(c: Fitting) -> None:
    """Finds the shape of the model's output, and adds to the inputs what the loss needs for it."""
    objective, classes = c.objective, c.options.class_names
    c.output = scores_of(c.forward, objective)
    c.ends_in_probabilities = ends_in_probabilities(c.forward, objective.activation)
    if c.output not in c.model_facts:
        _infer_model_facts(c)
    if objective.has_classes:
        stored = c.shards.features[c.label_feature]
        c.class_axis = find_class_axis(c.forward, c.output, c.model_facts[c.output], stored, c.options.class_axis)
    needed = inputs_for(objective, c.label_feature, c.scores(), c.fixed_batch_size)
    labels = needed.pop() if objective.rules.has_labels else None
    c.inputs = [*c.inputs, *(each for each in needed if all(each.name != own.name for own in c.inputs))]
    if labels:
        if c.options.drops_missing and not classes and objective.ignores_labels:
            check_minus_one(c.shards, c.label_feature, objective.has_classes)
            labels = replace(labels, ignores_minus_one=True)
        if tokens := next((each.feature for each in c.inputs if INPUT_IDS in (each.name, each.feature)), None):
            labels = _as_labels_of_tokens(c, labels, tokens)
        c.inputs = [*(each for each in c.inputs if each.name != LABELS), labels]
    if labels and len(classes) > objective.most_named_classes:
        raise UserError(
            f"`loss: {objective.name}` does not fit labels that name {len(classes)} classes. Use cross_entropy."
        )
    # Every label and token is read now, so that one out of range does not end a trial after hours.
    feed = Feed(c.shards, c.inputs)
    feed.check_whole_numbers()
    feed.check_groups(objective.together)
    if feed.shifts_labels:
        logger.info("The labels equal the tokens, so they are shifted by one position, as transformers does.")
    if labels and next(feed.labelled_samples(objective.ignores_labels), None) is None:
        raise UserError(
            f"{c.shards.folder}: every label is {IGNORED_LABEL}, and so ignored. There is nothing to learn from. "
            "If texts were cut before their labels, raise `data.context`."
        )
    c.sample_batches = c.read_sample_batches()


def _as_labels_of_tokens(c: Fitting, labels: Input, tokens: str) -> Input:
    """Only a known causal model has its labels shifted, since another may be meant to restore its input."""
    if c.options.is_causal_lm:
        return replace(labels, continues=tokens)
    if c.objective.has_classes and are_unshifted(c.shards, labels.feature, tokens):
        logger.warning(
            "The labels equal '%s'. If the model is to predict the next token, shift them by one position.", tokens
        )
    return labels


def trace_function(c: Fitting) -> None:
    """Has the user's function traced for this output and these labels."""
    if not (c.loss_capture and c.loss_form):
        return
    scores, feed = c.scores(), Feed(c.shards, [wanted := c.inputs[-1]])
    shape = shape_of_a_sample(scores, c.fixed_batch_size) or []
    samples = np.fromiter(itertools.islice(feed.labelled_samples(c.objective.ignores_labels), _SAMPLES_SEEN), int)
    labels = feed.batch(samples)[LABELS]
    labels = labels[np.unique(labels.reshape(len(labels), -1), axis=0, return_index=True)[1]]
    tokens = (c.sample_batches[0][each.name] for each in c.inputs[:-1] if each.dtype.startswith("int"))
    is_text = bool(wanted.choices) and labels.ndim == 2 and any(x.shape[1:] == labels.shape[1:] for x in tokens)
    form = replace(c.loss_form, class_axis=c.class_axis)
    c.loss_form, graph = c.loss_capture.trace(Example(form, shape, len(shape) == len(scores.shape), labels, is_text))
    c.loss_graph = graph.SerializeToString(deterministic=True)
    for indices, _ in () if c.loss_form.allows_ignored else cut_micro_batches(len(feed), 1024, None):
        c.objective.count(feed.batch(indices))  # which refuses an ignored label


def choose_targets_of_labels(c: Fitting) -> None:
    """Settles the classes' weights, which may follow from the training labels."""
    if c.objective.has_classes:
        c.class_weights = choose_class_weights(c.options.class_weights, c.shards, c.inputs[-1])


def add_loss(c: Compilation) -> None:
    """Makes the summed loss the first output, and keeps the graph that evaluates."""
    plain, rank = c.objective.plain, len(c.model_facts[c.output].shape)
    scores = with_classes_last(c.forward, c.output, c.class_axis, rank)
    attach_loss(c.forward, c.objective, c.inputs, scores, kept=list(map(next_value, c.carried)))
    if read_metadata(c.forward, OWN_LOSS_KEY):
        add_own_loss(c.forward, c.objective)
    remove_unused(c.forward)

    c.evaluation = copy_of(c.inference)
    c.output = with_classes_last(c.evaluation, scores_of(c.evaluation, plain), c.class_axis, rank)
    attach_loss(c.evaluation, plain, c.inputs, c.output, kept=[PLAIN_LOSS_SUM])
    remove_unused(c.evaluation)
