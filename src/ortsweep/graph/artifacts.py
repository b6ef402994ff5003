"""The artifacts rule: a model and shards become the graphs that train and evaluate, tried on real samples."""

import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, numpy_helper

from ortsweep.config.sources import shard_files
from ortsweep.config.trial import Trial
from ortsweep.data.convert import read_description
from ortsweep.data.feed import LABELS, Feed, Input
from ortsweep.data.randomness import dropout_keys
from ortsweep.data.shards import Shards
from ortsweep.errors import UserError
from ortsweep.files import sha256_of
from ortsweep.graph import batch_norm, dropout, precision, program, runtime
from ortsweep.graph.differentiate import differentiate
from ortsweep.graph.edit import copy_of, initializers_to_inputs, remove_unused, sort_nodes
from ortsweep.graph.inputs import PROBE_SIZES, failing_as, model_inputs, probe
from ortsweep.graph.loss import attach_loss, attach_objective, labels_for
from ortsweep.graph.program import Program
from ortsweep.graph.repair import load_model, make_differentiable
from ortsweep.graph.weights import choose_weights, refuse_dropped_gradients

logger = logging.getLogger(__name__)


def build_artifacts(trial: Trial, threads: int = 1) -> Program:
    settings, folder = trial.settings, trial.artifacts_folder
    shards = Shards(trial.train_folder)
    model = load_model(trial.model_file)
    hashes = {"data": sha256_of(*shard_files(trial.train_folder)), "model": _hash_of(model)}
    output = model.graph.output[0].name
    trainable, frozen = choose_weights(model, settings.weights_to_train, settings.weights_not_to_train)
    refuse_dropped_gradients(model, trainable, output)

    inference = copy_of(model)
    dropout.remove_dropout(inference)
    batch_norm.use_running_statistics(inference)
    remove_unused(inference)

    inputs, label_feature = model_inputs(model, shards, settings.input_name_map, settings.loss != "model")
    dropped = dropout.dropped_tensors(model)
    small, large = probe(inference, Feed(shards, inputs), [output, *dropped], threads)
    labels = labels_for(settings.loss, label_feature, small[output], PROBE_SIZES[0])
    if labels:
        inputs = [*(each for each in inputs if each.name != LABELS), labels]
    _check_values(trial, shards, inputs)

    attach_loss(model, settings.loss, labels)
    remove_unused(model)
    dropout.make_dropout_reproducible(model, {x: dropout.batch_axis(small[x].shape, large[x].shape) for x in dropped})
    next_state = batch_norm.use_batch_statistics(model)
    attach_objective(model, list(next_state.values()))
    remove_unused(model)
    make_differentiable(model)

    folder.mkdir(parents=True, exist_ok=True)
    differentiate(model, trainable, [*frozen, *next_state], folder)
    (folder / program.INFERENCE_MODEL).write_bytes(inference.SerializeToString())
    weights = {each.name: numpy_helper.to_array(each) for each in inference.graph.initializer}

    # This replaces generate_artifacts' own eval model, in which our dropout would stay on.
    attach_loss(inference, settings.loss, labels)
    remove_unused(inference)
    initializers_to_inputs(inference, {*trainable, *frozen, *next_state})
    (folder / program.EVAL_MODEL).write_bytes(inference.SerializeToString())

    def shapes(names: Iterable[str]) -> dict[str, list[int]]:
        return {name: list(weights[name].shape) for name in names}

    narrow_type = ("bfloat16" if settings.use_bfloat16 else "float16") if settings.use_mixed_precision else None
    built = Program(
        loss=settings.loss,
        inputs=inputs,
        output=output,
        trainable=shapes(trainable),
        frozen=shapes(frozen),
        state=shapes(next_state),
        next_state=next_state,
        narrow_type=narrow_type,
        segments=_write_segments(folder, narrow_type, trainable),
        hashes=hashes,
    )
    _run_one_batch(built, folder, Feed(shards, inputs), weights, threads)
    for role, group in [("Trained", built.trainable), ("Frozen", built.frozen), ("Running statistics", built.state)]:
        logger.info("%s: %s", role, ", ".join(f"{name} {shape}" for name, shape in group.items()) or "none")
    built.save(folder)
    return built


def _write_segments(folder: Path, narrow_type: str | None, trainable: list[str]) -> dict[str, list[str]]:
    model = onnx.load(folder / program.TRAINING_MODEL)
    sort_nodes(model)
    narrow_tensors = precision.narrow(model, narrow_type, trainable) if narrow_type else set()
    onnx.save(model, folder / "train_cuda.onnx")
    if narrow_type:
        precision.compute_in_float32(model, narrow_type, narrow_tensors)
    onnx.save(model, folder / "train_cpu.onnx")
    return {device: [f"train_{device}.onnx"] for device in ("cpu", "cuda")}


def _hash_of(model: ModelProto) -> str:
    """Of the graph alone, so that another version of the exporter gives the same."""
    return hashlib.sha256(model.graph.SerializeToString(deterministic=True)).hexdigest()


def _check_values(trial: Trial, shards: Shards, inputs: list[Input]) -> None:
    """Reads every label and token now, so that one out of range does not end a trial after hours."""
    classes = read_description(trial).get("classes", [])
    loss = trial.settings.loss
    if classes and (loss in ("mse", "l1") or (loss == "bce_with_logits" and len(classes) > 2)):
        raise UserError(f"`loss: {loss}` does not fit labels that name {len(classes)} classes. Use cross_entropy.")
    Feed(shards, inputs).check_whole_numbers()


def _run_one_batch(built: Program, folder: Path, feed: Feed, weights: dict[str, np.ndarray], threads: int) -> None:
    positions = np.arange(PROBE_SIZES[0])
    values = feed.batch(positions % len(feed)) | {name: weight.copy() for name, weight in weights.items()}
    values |= {program.gradient_buffer(name): np.zeros(shape, np.float32) for name, shape in built.trainable.items()}
    values |= {
        program.LOSS_WEIGHT: np.array(1, np.float32),
        program.RESET_GRADIENTS: np.array([True]),
        program.DROPOUT_KEYS: dropout_keys(0, 1, positions),
        program.UPDATE_KEY: dropout_keys(0, 1, positions[:1]),
    }
    with failing_as(
        "The training graph does not run", "Replace the operator named there, or freeze the weights before"
    ):
        for name in [program.TRAINING_MODEL, program.EVAL_MODEL]:
            values |= runtime.run(runtime.open_session(folder / name, threads), values)
