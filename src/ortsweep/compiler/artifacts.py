"""The artifacts rule: a model and shards become the graphs that train and evaluate, tried on real samples."""

import hashlib
import logging
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from onnx import ModelProto

from ortsweep.compiler.autodiff.verify import disagreeing_gradients
from ortsweep.compiler.backend.lower import lower
from ortsweep.compiler.backend.targets import write_stages, write_torch_evaluation
from ortsweep.compiler.compiler import Compiler, Partition
from ortsweep.compiler.frontend import batch_norm, dropout
from ortsweep.compiler.frontend.batch_size import declared_batch_size, with_free_batch_size
from ortsweep.compiler.frontend.inputs import failing_as, model_inputs
from ortsweep.compiler.frontend.load import load_model
from ortsweep.compiler.frontend.loss import attach_loss, attach_objective, labels_for, scores_of
from ortsweep.compiler.frontend.weights import choose_weights
from ortsweep.compiler.observe import observe
from ortsweep.compiler.options import CompileOptions, CompilePaths
from ortsweep.data.loader.feed import LABELS, Feed, Input
from ortsweep.data.loader.randomness import dropout_keys
from ortsweep.data.shards.pb import Batch
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.files import sha256_of
from ortsweep.ir import program
from ortsweep.ir.edit import copy_of, initializers_to_inputs, label, remove_unused
from ortsweep.ir.facts import RANDOM_OPERATORS, Facts, elements_for_a_sample
from ortsweep.ir.model_file import write_model
from ortsweep.ir.program import Program, Stage, torch_obstacle
from ortsweep.runtime.onnxruntime import sessions
from ortsweep.store.sources import shard_files

logger = logging.getLogger(__name__)

_PROBE_SIZES = (2, 3)


def compile_model(options: CompileOptions, paths: CompilePaths) -> Program:
    """Writes the artifacts, and returns the `Program` that describes them."""
    folder, threads = paths.artifacts, options.threads
    shards = Shards(paths.train_shards)
    model = load_model(paths.model)
    hashes = {"data": sha256_of(*shard_files(paths.train_shards)), "model": _hash_of(model)}
    trainable, frozen, constants = choose_weights(model, options.weights_to_train, options.weights_not_to_train)
    inputs, label_feature = model_inputs(model, shards, options.input_name_map, options.loss != "model")
    exported_size = declared_batch_size(model)
    # From here on the graph is small, and cheap to copy and to open.
    statistics = batch_norm.running_statistics(model)
    weights = initializers_to_inputs(model, {*trainable, *frozen, *statistics})
    batch_norm.use_running_statistics(model)
    model, fixed_size = _freed(model, exported_size, weights, Feed(shards, inputs))
    sizes = [fixed_size] if fixed_size else _PROBE_SIZES

    inference = _for_inference(model)
    output = scores_of(model, options.loss)
    batches = _first_batches(Feed(shards, inputs), sizes)
    with failing_as("The model does not run on the training data", "Check its inputs, and export it again"):
        facts = observe(model, [batch | weights for batch in batches], threads)
    labels = labels_for(options.loss, label_feature, facts[output], fixed_size)
    if labels:
        inputs = [*(each for each in inputs if each.name != LABELS), labels]
    _check_values(options, shards, inputs)

    attach_loss(model, options.loss, labels, output)
    remove_unused(model)
    evaluation = _for_inference(model)
    dropout.make_dropout_reproducible(model, facts, fixed_size)
    next_state = batch_norm.use_batch_statistics(model)
    attach_objective(model, list(next_state.values()))
    remove_unused(model)

    folder.mkdir(parents=True, exist_ok=True)
    batches = _first_batches(Feed(shards, inputs), sizes)
    compiler = Compiler(model, trainable, _copies(weights, next_state), batches, threads)
    gradients = compiler.whole(folder)
    if options.checks_gradients:
        _try_out(model, lower(gradients), trainable, batches[-1] | _copies(weights, next_state), threads)
    partition, obstacle = Partition([gradients], {}), None
    if (layout := (options.tensor_parallel_size, options.pipeline_parallel_size)) != (1, 1):
        try:
            partition = compiler.partitioned(*layout, options.pipeline_partition_cut_list)
        except UserError as error:
            logger.warning("%s", obstacle := str(error))
    narrow_type = options.narrow_type
    stages = [] if obstacle else write_stages(partition.stages, weights, trainable, narrow_type, folder)
    if stages:
        lacking = write_torch_evaluation(compiler.with_facts(evaluation), folder)
        stages[0].not_in_torch.extend(node for node in lacking if node not in stages[0].not_in_torch)
    if options.needs_torch and (refusal := torch_obstacle(stages)):
        raise UserError(refusal)
    # This replaces generate_artifacts' own eval model, in which our dropout would stay on.
    (folder / program.EVAL_MODEL).write_bytes(evaluation.SerializeToString())
    offsets = write_model(inference, weights, folder / program.INFERENCE_MODEL)

    def shapes(names: Iterable[str]) -> dict[str, list[int]]:
        return {name: list(weights[name].shape) for name in names}

    built = Program(
        loss=options.loss,
        inputs=inputs,
        output=output,
        fixed_batch_size=fixed_size,
        trainable=shapes(trainable),
        frozen=shapes(frozen),
        state=shapes(name for name in statistics if name in weights),
        next_state=next_state,
        narrow_type=narrow_type,
        stages=stages,
        splits=partition.splits,
        obstacle=obstacle,
        sizes=_sizes(weights, stages, partition.splits, layout[0], facts, fixed_size) | {"samples": len(shards)},
        offsets=offsets,
        hashes=hashes,
    )
    for role, group in [("Trained", built.trainable), ("Frozen", built.frozen), ("Running statistics", built.state)]:
        logger.info("%s: %s", role, ", ".join(f"{name} {shape}" for name, shape in group.items()) or "none")
    logger.info("Constants, which `weights_to_train` can name: %s", ", ".join(constants) or "none")
    missing = [node for stage in stages for node in stage.not_on_cuda]
    logger.info("Nodes that ONNX Runtime would not run on a GPU: %s", ", ".join(missing) or "none")
    built.save(folder)
    return built


def _sizes(
    weights: Batch, stages: list[Stage], splits: Collection[str], height: int, facts: Facts, fixed_size: int | None
) -> dict[str, int]:
    """From which a cluster job's memory is estimated."""
    own = {name: each.size // (height if name in splits else 1) for name, each in weights.items()}
    activation_bytes = 0
    for fact in (fact for name, fact in facts.items() if name not in weights and fact.value is None):
        if fixed_size or not all(isinstance(size, int) for size in fact.shape):
            activation_bytes += 4 * elements_for_a_sample(fact.shape) // (fixed_size or 1)
    return {
        "weights": sum(each.size for each in weights.values()),
        "largest_share": max((sum(map(own.__getitem__, each.trained + each.untrained)) for each in stages), default=0),
        "activation_bytes": activation_bytes,
    }


def _hash_of(model: ModelProto) -> str:
    """Of the graph alone, so that another version of the exporter gives the same."""
    return hashlib.sha256(model.graph.SerializeToString(deterministic=True)).hexdigest()


def _copies(weights: Mapping[str, np.ndarray], state: Iterable[str]) -> Batch:
    """BatchNorm writes into its inputs."""
    return {**weights, **{name: weights[name].copy() for name in state}}


def _for_inference(model: ModelProto) -> ModelProto:
    inference = copy_of(model)
    dropout.remove_dropout(inference)
    remove_unused(inference)
    return inference


def _freed(model: ModelProto, size: int | None, weights: Batch, feed: Feed) -> tuple[ModelProto, int | None]:
    """The model, and the batch size that it is still bound to, if any."""
    if size is None:
        return model, None
    with failing_as("The model does not run on the training data", "Check its inputs, and export it again"):
        free = with_free_batch_size(
            model, size, weights, lambda numbers: feed.batch(numbers % len(feed)), _for_inference
        )
    if free:
        return free, None
    logger.warning(
        "The model only runs batches of %d, so larger ones go through it in pieces. "
        "Export it with a dynamic batch axis to train faster.",
        size,
    )
    return model, size


def _first_batches(feed: Feed, sizes: Iterable[int]) -> list[Batch]:
    """With the inputs that the training graph adds."""
    return [
        feed.batch(positions % len(feed))
        | {
            program.LOSS_WEIGHT: np.array(1, np.float32),
            program.DROPOUT_KEYS: dropout_keys(0, 1, positions),
            program.UPDATE_KEY: dropout_keys(0, 1, positions[:1]),
        }
        for positions in map(np.arange, sizes)
    ]


def _check_values(options: CompileOptions, shards: Shards, inputs: list[Input]) -> None:
    """Reads every label and token now, so that one out of range does not end a trial after hours."""
    classes = options.class_names
    loss = options.loss
    if classes and (loss in ("mse", "l1") or (loss == "bce_with_logits" and len(classes) > 2)):
        raise UserError(f"`loss: {loss}` does not fit labels that name {len(classes)} classes. Use cross_entropy.")
    Feed(shards, inputs).check_whole_numbers()


def _try_out(forward: ModelProto, lowered: ModelProto, trainable: list[str], values: Batch, threads: int) -> None:
    with failing_as(
        "The training graph does not run", "Replace the operator named there, or freeze the weights before"
    ):
        results = sessions.run(sessions.open_session(lowered, threads), values)
    if random := [node for node in forward.graph.node if node.op_type in RANDOM_OPERATORS]:
        logger.warning(
            "%s draws random numbers of its own, so the gradients are not checked and a resume is not exact.",
            label(random[0]),
        )
        return
    session = sessions.watching(forward, [program.LOSS_SUM], threads)
    disagreeing_gradients(
        lambda changed: sessions.run(session, {**values, **changed})[program.LOSS_SUM].item(),
        values,
        {name: results[program.gradient_of(name)] for name in trainable},
    )
