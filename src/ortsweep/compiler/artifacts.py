"""Binds compiled graphs to one model's weights, data and adapters, and describes the result for `program.json`."""

import logging
import os
from collections.abc import Collection, Iterable
from dataclasses import asdict, replace

import onnx

from ortsweep.compiler import graph_files
from ortsweep.compiler.compilation import Fitting
from ortsweep.compiler.footprint.measure import measure_stages
from ortsweep.compiler.frontend.loss_function import hash_of_loss
from ortsweep.compiler.fusions.experts.lowering import lower_experts
from ortsweep.compiler.fusions.experts.routing import chosen_shares
from ortsweep.compiler.graph_files import Graphs
from ortsweep.compiler.initial_weights import narrow_forms, place_weights, write_checkpoint
from ortsweep.compiler.length_limit import refuse_longer_texts
from ortsweep.compiler.quantizing import obstacle_to_splitting
from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.data.loader.feed import Feed
from ortsweep.errors import UserError
from ortsweep.files import sha256_of
from ortsweep.ir import program
from ortsweep.ir.dims import elements_per_sample, is_fixed
from ortsweep.ir.edit import replace_all
from ortsweep.ir.exported import CLASS_AXIS_KEY, LABELS_KEY, LIMIT_KEY, OF_AN_EXPORT, read_metadata, write_metadata
from ortsweep.ir.lengths import Lengths
from ortsweep.ir.program import Program, Stage
from ortsweep.ir.teacher import prefixed
from ortsweep.store.sources import shard_files

logger = logging.getLogger(__name__)


def write_artifacts(c: Fitting, graphs: Graphs, lengths: Lengths | None) -> Program:
    """Writes the initial weights and the whole graphs beside the compiled ones, and returns their `Program`."""
    stages, slicings, folder = graphs.stages, graphs.splits, c.paths.artifacts
    for each in [*c.inference.graph.input, *c.inference.graph.output]:
        each.CopyFrom(c.of_any_length.get(each.name, each))
    if most := read_metadata(c.inference, LIMIT_KEY):
        refuse_longer_texts(c.inference, most)
    for key in OF_AN_EXPORT:  # a trained model may be trained further, as an ordinary file
        write_metadata(c.inference, key, None)
    write_metadata(c.inference, CLASS_AXIS_KEY, None if c.class_axis == -1 else c.class_axis)
    write_metadata(c.inference, LABELS_KEY, c.loss_form and c.loss_form.like)
    narrow = narrow_forms(c.initial, c.frozen) if c.adapters else {}
    obstacle = graphs.obstacle or obstacle_to_splitting(c, slicings)
    stages = [] if obstacle else stages
    _write_weights(c, narrow)
    write_checkpoint(c.initial, c.trainable, folder)
    hashes = {"model": _hash_of(c, Feed(c.shards, c.inputs).shifts_labels)}
    if t := c.teacher:
        _write_weights(t, forms := narrow_forms(t.initial, t.frozen, always=True))
        narrow, hashes["teacher"] = narrow | prefixed(forms), _hash_of(t, shifts_labels=False)

    def shapes(names: Iterable[str]) -> dict[str, list[int]]:
        return {name: list(c.weights[name].shape) for name in names}

    hashes |= {"loss function": hash_of_loss(c.loss_form, c.loss_graph)} if c.loss_form else {}
    built = Program(
        loss=c.options.loss,
        inputs=c.inputs,
        output=graphs.output,
        fixed_batch_size=c.fixed_batch_size,
        trainable=shapes(c.trainable),
        frozen=shapes(c.frozen),
        teacher=shapes(c.of_teacher),
        state=shapes(name for name in c.statistics if name in c.weights),
        next_state=graphs.next_state,
        narrow_type=c.options.narrow_type,
        stages=stages,
        splits=slicings,
        obstacle=obstacle,
        narrow_forms=narrow,
        key=sha256_of(*sorted((folder / graph_files.FOLDER).iterdir())),
        results=os.path.relpath(c.paths.output_dir, folder) if c.paths.output_dir else ".shared",
        lengths=lengths,
        sizes=_measure(c, stages, slicings),
        hashes={"data": sha256_of(*shard_files(c.paths.train_shards)), **hashes},
        carried=c.carried,
        adapters=c.adapters,
        class_axis=c.class_axis,
        label_smoothing=c.options.label_smoothing,
        class_weights=c.class_weights,
        loss_args=dict(c.options.loss_args),
        loss_form=c.loss_form,
        together=c.objective.together,
        most_labels=c.options.most_labels,
        ends_in_probabilities=c.ends_in_probabilities,
    )
    targets = Targets(folder, built)
    if c.options.needs_torch and (refusal := targets.torch_obstacle()):
        raise UserError(refusal)
    whole = {
        program.TRAINING_MODEL: graph_files.FOR_THE_TRAINING_API,
        program.EVAL_MODEL: graph_files.of_evaluation(None),
    }
    for name, source in whole.items():
        lower_experts(graph := targets.bound(onnx.load(folder / graph_files.FOLDER / source)), natively=False)
        (folder / name).write_bytes(graph.SerializeToString())
    for role, group in [("Trained", built.trainable), ("Frozen", built.frozen), ("State", built.state)]:
        logger.info("%s: %s", role, ", ".join(f"{name} {shape}" for name, shape in group.items()) or "none")
    return replace(built, footprints=list(map(asdict, measure_stages(c, built, targets))))


def _hash_of(c: Fitting, shifts_labels: bool) -> str:
    assert c.identity
    quantized = sorted(c.quantized) + ["fp8"] * (c.options.quantization == "fp8")
    return c.identity.hash(c.adapters.tokens, shifts_labels, quantized)


def _write_weights(c: Fitting, narrow: Collection[str]) -> None:
    folder, graph = c.paths.artifacts, c.inference.graph
    place_weights(c.initial, c.paths, c.options.is_exported, narrow)
    replace_all(graph.input, (each for each in graph.input if each.name not in c.initial))
    graph.initializer.extend(c.initial.values())
    (folder / program.INFERENCE_MODEL).write_bytes(c.inference.SerializeToString())


def _measure(c: Fitting, stages: list[Stage], split_weights: Collection[str]) -> dict[str, int]:
    """Returns the sizes from which a cluster job's memory is estimated."""
    ranks = c.options.tensor_parallel_size
    own = {name: each.size // (ranks if name in split_weights else 1) for name, each in c.weights.items()}
    activation_bytes, shares = 0, dict(chosen_shares(c.forward, c.model_facts))
    for name, fact in c.model_facts.items():
        if name not in c.weights and not fact.is_constant and (c.fixed_batch_size or not is_fixed(fact.shape)):
            elements = round(elements_per_sample(fact.shape) * shares.get(name, 1))
            activation_bytes += 4 * elements // (c.fixed_batch_size or 1)
    return {
        "weights": sum(each.size for name, each in c.weights.items() if name in c.initial),
        "largest_share": max((sum(map(own.__getitem__, each.trained + each.untrained)) for each in stages), default=0),
        "activation_bytes": activation_bytes,
        "samples": len(c.shards) // c.objective.together,
    }
