"""The passes that turn the user's file into a forward graph with a loss, tried on real samples."""

import hashlib
import logging
from contextlib import AbstractContextManager

from onnx import ModelProto

from ortsweep.compiler.compilation import Compilation
from ortsweep.compiler.frontend import batch_norm, dropout
from ortsweep.compiler.frontend.batch_size import declared_batch_size, with_free_batch_size
from ortsweep.compiler.frontend.inputs import model_inputs
from ortsweep.compiler.frontend.load import load_model
from ortsweep.compiler.frontend.loss import attach_loss, attach_objective, labels_for, scores_of
from ortsweep.compiler.frontend.weights import choose_weights
from ortsweep.compiler.observe import observe
from ortsweep.data.loader.feed import LABELS, Feed
from ortsweep.errors import UserError
from ortsweep.ir.edit import copy_of, initializers_to_inputs, remove_unused
from ortsweep.runtime.onnxruntime.sessions import failing_as

logger = logging.getLogger(__name__)


def load(c: Compilation) -> None:
    """Reads the model as one sorted graph at one opset."""
    c.forward = load_model(c.paths.model)
    # Of the graph alone, so that another version of the exporter gives the same.
    c.model_hash = hashlib.sha256(c.forward.graph.SerializeToString(deterministic=True)).hexdigest()


def choose_weights_and_inputs(c: Compilation) -> None:
    """Decides which initializers are trained or frozen, and which tensor of the shards feeds each input."""
    options = c.options
    c.trainable, c.frozen, constants = choose_weights(c.forward, options.weights_to_train, options.weights_not_to_train)
    logger.info("Constants, which `weights_to_train` can name: %s", ", ".join(constants) or "none")
    c.statistics = batch_norm.running_statistics(c.forward)
    c.inputs, c.label_feature = model_inputs(c.forward, c.shards, options.input_name_map, options.loss != "model")
    c.fixed_batch_size = declared_batch_size(c.forward)


def turn_weights_into_inputs(c: Compilation) -> None:
    """Takes the weights' values out of the graph. From here on it is small, and cheap to copy and to open."""
    c.weights = initializers_to_inputs(c.forward, {*c.trainable, *c.frozen, *c.statistics})
    batch_norm.use_running_statistics(c.forward)


def free_batch_size(c: Compilation) -> None:
    """Makes a model that was exported for one batch size take any, where that is possible."""
    if c.fixed_batch_size is None:
        return
    feed = Feed(c.shards, c.inputs)
    with _running_on_samples():
        free = with_free_batch_size(
            c.forward, c.fixed_batch_size, c.weights, lambda numbers: feed.batch(numbers % len(feed)), _without_dropout
        )
    if free:
        c.forward, c.fixed_batch_size = free, None
    else:
        logger.warning(
            "The model only runs batches of %d, so larger ones go through it in several runs. "
            "Export it with a dynamic batch axis to train faster.",
            c.fixed_batch_size,
        )


def derive_inference_graph(c: Compilation) -> None:
    """Keeps the graph that each trial's `model.onnx` will have."""
    c.inference = _without_dropout(c.forward)


def fit_labels(c: Compilation) -> None:
    """Runs the model on samples, and adds to the inputs the labels that the loss needs for its output."""
    loss, classes = c.options.loss, c.options.class_names
    c.output = scores_of(c.forward, loss)
    runs = [batch | c.weights for batch in c.read_sample_batches()]
    with _running_on_samples():
        c.model_facts = observe(c.forward, runs, c.options.threads)
    if labels := labels_for(loss, c.label_feature, c.model_facts[c.output], c.fixed_batch_size):
        c.inputs = [*(each for each in c.inputs if each.name != LABELS), labels]
    if classes and (loss in ("mse", "l1") or (loss == "bce_with_logits" and len(classes) > 2)):
        raise UserError(f"`loss: {loss}` does not fit labels that name {len(classes)} classes. Use cross_entropy.")
    # Every label and token is read now, so that one out of range does not end a trial after hours.
    Feed(c.shards, c.inputs).check_whole_numbers()
    c.sample_batches = c.read_sample_batches()


def add_loss(c: Compilation) -> None:
    """Makes the summed loss the first output, and keeps the graph that evaluates."""
    labels = None if c.options.loss == "model" else c.inputs[-1]
    attach_loss(c.forward, c.options.loss, labels, c.output)
    remove_unused(c.forward)
    c.evaluation = _without_dropout(c.forward)


def switch_to_training_mode(c: Compilation) -> None:
    """Turns on dropout and batch statistics, and makes the weighted loss the output that is differentiated."""
    dropout.make_dropout_reproducible(c.forward, c.model_facts, c.fixed_batch_size)
    c.next_state = batch_norm.use_batch_statistics(c.forward)
    attach_objective(c.forward, list(c.next_state.values()))
    remove_unused(c.forward)


def _without_dropout(model: ModelProto) -> ModelProto:
    copy = copy_of(model)
    dropout.remove_dropout(copy)
    remove_unused(copy)
    return copy


def _running_on_samples() -> AbstractContextManager[None]:
    return failing_as("The model does not run on the training data", "Check its inputs, and export it again")
