"""Writes the compiled graphs, and describes them for `program.json`."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import asdict

from ortsweep.compiler.compilation import Compilation, StageGraphs
from ortsweep.compiler.footprint.measure import measure_stages
from ortsweep.compiler.initial_weights import place_weights, write_checkpoint
from ortsweep.compiler.length_limit import refuse_longer_texts
from ortsweep.data.loader.feed import Feed
from ortsweep.errors import UserError
from ortsweep.files import sha256_of
from ortsweep.ir import program
from ortsweep.ir.dims import elements_per_sample, is_fixed
from ortsweep.ir.edit import replace_all
from ortsweep.ir.exported import CLASS_AXIS_KEY, LIMIT_KEY, OF_AN_EXPORT, read_metadata, write_metadata
from ortsweep.ir.program import Program, Stage, gradient_of, torch_obstacle
from ortsweep.ir.schedule import outputs_by_depth
from ortsweep.runtime.onnxruntime.cuda_kernels import nodes_without_cuda_kernel
from ortsweep.store.sources import shard_files

logger = logging.getLogger(__name__)


def write_graphs(c: Compilation) -> list[Stage]:
    """Writes the graphs that train and evaluate at one length, and returns the stages that they make."""
    folder, stages = c.paths.artifacts, _write_stages(c)
    if c.options.needs_torch and (refusal := torch_obstacle(stages)):
        raise UserError(refusal)
    graphs = {
        program.EVAL_MODEL: c.evaluation,
        program.TORCH_EVAL_MODEL: c.torch_evaluation,
        program.JUDGE_MODEL: c.judge,
    }
    for name, graph in graphs.items():
        if graph.HasField("graph"):
            (folder / name).write_bytes(graph.SerializeToString())
    return stages


def write_artifacts(c: Compilation) -> Program:
    """Writes the graphs and the initial weights, and returns the `Program` that describes them."""
    stages = write_graphs(c)
    for each in [*c.inference.graph.input, *c.inference.graph.output]:
        each.CopyFrom(c.of_any_length.get(each.name, each))
    if most := read_metadata(c.inference, LIMIT_KEY):
        refuse_longer_texts(c.inference, most)
    for key in OF_AN_EXPORT:  # a trained model may be trained further, as an ordinary file
        write_metadata(c.inference, key, None)
    write_metadata(c.inference, CLASS_AXIS_KEY, None if c.class_axis == -1 else c.class_axis)
    _write_weights(c)

    def shapes(names: Iterable[str]) -> dict[str, list[int]]:
        return {name: list(c.weights[name].shape) for name in names}

    slicings = c.partition.slicings if c.partition else {}
    assert c.identity
    model_hash = c.identity.hash(c.adapters.tokens, Feed(c.shards, c.inputs).shifts_labels)
    built = Program(
        loss=c.options.loss,
        inputs=c.inputs,
        output=c.output,
        fixed_batch_size=c.fixed_batch_size,
        trainable=shapes(c.trainable),
        frozen=shapes(c.frozen),
        state=shapes(name for name in c.statistics if name in c.weights),
        next_state=c.next_state,
        narrow_type=c.options.narrow_type,
        stages=stages,
        splits=slicings,
        obstacle=c.obstacle,
        sizes=_measure(c, stages, slicings),
        hashes={"data": sha256_of(*shard_files(c.paths.train_shards)), "model": model_hash},
        carried=c.carried,
        adapters=c.adapters,
        class_axis=c.class_axis,
        label_smoothing=c.options.label_smoothing,
        class_weights=c.class_weights,
        most_labels=c.options.most_labels,
        ends_in_probabilities=c.ends_in_probabilities,
        footprints=list(map(asdict, measure_stages(c, stages))),
    )
    for role, group in [("Trained", built.trainable), ("Frozen", built.frozen), ("State", built.state)]:
        logger.info("%s: %s", role, ", ".join(f"{name} {shape}" for name, shape in group.items()) or "none")
    missing = [node for stage in stages for node in stage.not_on_cuda]
    logger.info("Nodes that ONNX Runtime would not run on a GPU: %s", ", ".join(missing) or "none")
    return built


def _write_weights(c: Compilation) -> None:
    folder, graph = c.paths.artifacts, c.inference.graph
    place_weights(c.initial, c.paths, c.options.is_exported)
    write_checkpoint(c.initial, c.trainable, folder)
    replace_all(graph.input, (each for each in graph.input if each.name not in c.initial))
    graph.initializer.extend(c.initial.values())
    (folder / program.INFERENCE_MODEL).write_bytes(c.inference.SerializeToString())


def _write_stages(c: Compilation) -> list[Stage]:
    stages = [
        _write_stage(c, stage, "train" if len(c.stages) == 1 else f"train_stage{number}")
        for number, stage in enumerate(c.stages)
    ]
    if stages:
        # Such as those of a second output. Checkpoints hold them all the same, whatever the layout.
        unread = set(c.weights).difference(*(stage.trained + stage.untrained for stage in stages))
        stages[0].untrained.extend(sorted(unread))
    return stages


def _write_stage(c: Compilation, stage: StageGraphs, stem: str) -> Stage:
    files = {target: f"{stem}_{target}.onnx" for target in stage.targets}
    for target, graph in stage.targets.items():
        (c.paths.artifacts / files[target]).write_bytes(graph.SerializeToString())
    evaluation = {executor: f"{stem.replace('train', 'eval')}_part_{executor}.onnx" for executor in stage.evaluation}
    for executor, graph in stage.evaluation.items():
        (c.paths.artifacts / evaluation[executor]).write_bytes(graph.SerializeToString())
    weight_of = {gradient_of(name): name for name in c.trainable}
    trained = [weight_of[name] for name in outputs_by_depth(stage.gradients) if name in weight_of]
    read = [each.name for each in stage.gradients.graph.input if each.name in c.weights]
    return Stage(
        trained=trained,
        untrained=[name for name in read if name not in trained],
        graphs=files,
        not_on_cuda=nodes_without_cuda_kernel(stage.targets["cuda"]),
        not_in_torch=stage.not_in_torch,
        evaluation=evaluation,
    )


def _measure(c: Compilation, stages: list[Stage], split_weights: Collection[str]) -> dict[str, int]:
    """Returns the sizes from which a cluster job's memory is estimated."""
    ranks = c.options.tensor_parallel_size
    own = {name: each.size // (ranks if name in split_weights else 1) for name, each in c.weights.items()}
    activation_bytes = 0
    for fact in (fact for name, fact in c.model_facts.items() if name not in c.weights and not fact.is_constant):
        if c.fixed_batch_size or not is_fixed(fact.shape):
            activation_bytes += 4 * elements_per_sample(fact.shape) // (c.fixed_batch_size or 1)
    return {
        "weights": sum(each.size for each in c.weights.values()),
        "largest_share": max((sum(map(own.__getitem__, each.trained + each.untrained)) for each in stages), default=0),
        "activation_bytes": activation_bytes,
        "samples": len(c.shards),
    }
