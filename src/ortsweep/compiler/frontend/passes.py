"""The passes that turn the user's file into a forward graph with a loss."""

import logging
from copy import deepcopy
from dataclasses import replace

from onnx import ModelProto
from onnx.helper import tensor_dtype_to_np_dtype

from ortsweep.adapters.choosing import Wishes, choose_adapters, layers_to_quantize
from ortsweep.adapters.inserting import initial_adapters, insert_adapters
from ortsweep.compiler.compilation import Compilation, Fitting
from ortsweep.compiler.frontend import batch_norm, dropout
from ortsweep.compiler.frontend.batch_size import declared_batch_size, with_free_batch_size
from ortsweep.compiler.frontend.inputs import model_inputs, running_on_samples
from ortsweep.compiler.frontend.load import load_model, refuse_large_constants
from ortsweep.compiler.frontend.loss import (
    attach_objective,
)
from ortsweep.compiler.frontend.optimizer_faults import avoid_faults
from ortsweep.compiler.fusions.experts.routing import route_experts
from ortsweep.compiler.identity import identify
from ortsweep.compiler.infer import infer_facts
from ortsweep.compiler.signature import name_the_length
from ortsweep.data.loader.feed import Feed
from ortsweep.data.readers.text import POSITION_IDS
from ortsweep.errors import UserError, list_some
from ortsweep.ir.activation import choose_output
from ortsweep.ir.edit import blank, copy_of, initializers_to_inputs, label, remove_unused, replace_all
from ortsweep.ir.exported import (
    LENGTH_KEY,
    STATE_KEY,
    VERSION_KEY,
    fix_sequence_length,
    next_value,
    read_metadata,
)
from ortsweep.ir.facts import RANDOM_OPERATORS
from ortsweep.ir.hollow import fill, values_of_all
from ortsweep.ir.initializers import Initializers, choose_trainable

logger = logging.getLogger(__name__)


def load(c: Fitting) -> None:
    """Reads the model as one sorted graph at one opset, with the loss's output first."""
    c.forward, c.evaluation_mode = load_model(c.paths.model, c.options.is_exported)
    c.is_our_export = c.options.is_exported or bool(read_metadata(c.forward, VERSION_KEY))
    outputs = {each.name: each for each in c.forward.graph.output}
    if not c.is_our_export or c.options.output:
        first = choose_output(list(outputs), c.options.output, c.objective.output_is_loss)
        replace_all(c.forward.graph.output, ({first: outputs[first]} | outputs).values())
    if read_metadata(c.forward, LENGTH_KEY):
        delivered = (c.evaluation_mode or c.forward).graph
        c.of_any_length = {each.name: deepcopy(each) for each in [*delivered.input, *delivered.output]}
    c.moving_batch_norms = batch_norm.moving_batch_norms(c.forward, c.is_our_export)
    c.carried = read_metadata(c.forward, STATE_KEY, [])
    for model in filter(None, [c.forward, c.evaluation_mode]):
        fix_sequence_length(model)


def hash_model(c: Fitting) -> None:
    """Takes the hash by which checkpoints know their model."""
    c.identity = identify(c.paths.model, c.forward, c.evaluation_mode, c.is_our_export, c.paths.output_dir)


def choose_weights_and_inputs(c: Fitting) -> None:
    """Decides which initializers are trained, adapted or frozen, and which tensor of the shards feeds each input."""
    options, found = c.options, Initializers.of(c.forward)
    if options.lora:
        models = list(filter(None, [c.forward, c.evaluation_mode]))
        named = options.weights_to_train, options.weights_not_to_train
        c.adapters, trainable = choose_adapters(
            models, found, Wishes(options.lora, *named, options.roles, options.is_exported)
        )
    else:
        trainable = choose_trainable(c.forward, found, options.weights_to_train, options.weights_not_to_train)
    c.trainable, c.frozen, constants = found.divide(trainable, [*c.adapters.layers, *c.adapters.tables])
    if options.quantization:
        layers = layers_to_quantize(models, found, options.roles)
        c.quantized = {name: layers[name] for name in c.frozen if name in layers}
    c.statistics = batch_norm.running_statistics(c.forward, c.moving_batch_norms) + c.carried
    if both := set(c.trainable).intersection(c.carried):
        raise UserError(f"`weights_to_train` names {list_some(both)}, which `forward` itself changes. Leave it out.")
    constants = [name for name in constants if name not in c.carried]
    logger.info("Constants, which `weights_to_train` can name: %s", ", ".join(constants) or "none")
    c.inputs, c.label_feature = model_inputs(c.forward, c.shards, options.input_name_map, c.objective.rules.has_labels)
    if options.separate_documents and all(each.feature != POSITION_IDS for each in c.inputs):
        raise UserError(
            f"`data.separate_documents: true` needs a model that takes '{POSITION_IDS}', and masks its attention by "
            "them. Give it that input, or remove the key."
        )
    c.fixed_batch_size = declared_batch_size(c.forward)


def turn_weights_into_inputs(c: Fitting) -> None:
    """Takes the weights out of the graph, and reads the constants into it."""
    c.initial = initializers_to_inputs(c.forward, {*c.trainable, *c.frozen, *c.statistics})
    c.weights = {name: blank(x.dims, tensor_dtype_to_np_dtype(x.data_type)) for name, x in c.initial.items()}
    batch_norm.use_running_statistics(c.forward)
    if c.evaluation_mode:
        initializers_to_inputs(c.evaluation_mode, c.weights)
    for model in filter(None, [c.forward, c.evaluation_mode]):
        refuse_large_constants(model.graph.initializer, c.paths.model)
        for constant in model.graph.initializer:
            fill(constant)


def free_batch_size(c: Fitting) -> None:
    """Makes a model that was exported for one batch size take any, where that is possible."""
    if c.fixed_batch_size is None:
        return
    feed, weights = Feed(c.shards, c.inputs), values_of_all(c.initial.values())
    with running_on_samples():
        free = with_free_batch_size(
            c.forward, c.fixed_batch_size, weights, lambda numbers: feed.batch(numbers % len(feed)), _without_dropout
        )
    if free:
        c.forward, c.fixed_batch_size = free, None
    else:
        logger.warning(
            "The model only runs batches of %d, so larger ones go through it in several runs. "
            "Export it with a dynamic batch axis to train faster.",
            c.fixed_batch_size,
        )


def derive_inference_graph(c: Fitting) -> None:
    """Keeps the graph that each trial's `model.onnx` will have."""
    if c.evaluation_mode:
        c.inference = c.evaluation_mode
        dropout.draw_dropout_masks(c.inference)
    else:
        c.inference = _without_dropout(c.forward)


def add_adapters(c: Fitting) -> None:
    """Under LoRA, adds the adapters to the weights, and to the graph that trains. The inference graph gets none."""
    if c.options.lora:
        initial = initial_adapters(c.adapters, c.weights, c.options.lora.rank, c.options.seed)
        c.initial |= initial
        c.weights |= {name: blank(each.dims) for name, each in initial.items()}
        c.trainable += initial
        insert_adapters(c.forward, c.adapters, c.weights)


def avoid_optimizer_faults(c: Fitting) -> None:
    """Rewrites, in both graphs, what ONNX Runtime's own optimizations would break."""
    declared = (each.type.tensor_type.shape.dim[1:] for each in c.inference.graph.input)
    has_fixed_sizes = all(axis.dim_value for axes in declared for axis in axes) and not c.of_any_length
    runs = [batch | c.weights for batch in c.sample_batches]
    with running_on_samples():
        facts = infer_facts(c.inference, runs, c.memo) if c.evaluation_mode else c.model_facts
        avoid_faults(c.inference, facts, has_fixed_sizes)
        if avoid_faults(c.forward, c.model_facts, has_fixed_sizes=True):
            c.model_facts = infer_facts(c.forward, runs, c.memo)


def name_the_length_of_labels(c: Compilation) -> None:
    """The loss has declared its inputs with any size there."""
    for model in (c.forward, c.evaluation):
        name_the_length(model, c.texts)


def add_adapters_to_evaluation(c: Compilation) -> None:
    """Under LoRA, adds the adapters to the graph that evaluates, without their dropout."""
    if c.adapters:
        insert_adapters(c.evaluation, replace(c.adapters, dropout=0), c.weights)


def route_experts_in_evaluation(c: Compilation) -> None:
    """Has the graph that evaluates run only a mixture's chosen experts. The inference graph runs them all."""
    route_experts(c.evaluation, c.facts_of)


def switch_to_training_mode(c: Compilation) -> None:
    """Turns on dropout and batch statistics, and makes the weighted loss the output that is differentiated."""
    if not c.objective.rules.has_dropout:
        dropout.remove_dropout(c.forward)
    dropout.make_draws_reproducible(c.forward, c.model_facts, c.fixed_batch_size)
    c.next_state = batch_norm.use_batch_statistics(c.forward, c.moving_batch_norms, is_unbiased=c.is_our_export)
    c.next_state |= {name: next_value(name) for name in c.carried}
    attach_objective(c.forward, list(c.next_state.values()))
    remove_unused(c.forward)
    if random := [node for node in c.forward.graph.node if node.op_type in RANDOM_OPERATORS]:
        logger.warning(
            "%s draws random numbers of its own, so a resume is not exact. Draw with RandomUniformLike instead.",
            label(random[0]),
        )


def _without_dropout(model: ModelProto) -> ModelProto:
    copy = copy_of(model)
    dropout.remove_dropout(copy)
    remove_unused(copy)
    return copy
