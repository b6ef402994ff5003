"""The graphs that training runs: for each pipeline stage, one for each kind of machine."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from onnx import ModelProto

from ortsweep.compiler.backend import precision
from ortsweep.compiler.backend.lower import lower
from ortsweep.compiler.backend.native.rewrite import with_native_kernels
from ortsweep.compiler.backend.torch.coverage import untranslatable
from ortsweep.compiler.backend.torch.torch_graph import for_torch
from ortsweep.errors import first_line
from ortsweep.ir.edit import copy_of, label
from ortsweep.ir.program import TORCH_EVAL_MODEL, Stage, gradient_of
from ortsweep.ir.tidy import outputs_by_depth, schedule
from ortsweep.runtime.onnxruntime.cuda_kernels import nodes_without_cuda_kernel

logger = logging.getLogger(__name__)


def write_stages(
    graphs: Sequence[ModelProto],
    weights: Collection[str],
    trainable: Collection[str],
    narrow_type: str | None,
    folder: Path,
) -> list[Stage]:
    stems = ["train"] if len(graphs) == 1 else [f"train_stage{number}" for number in range(len(graphs))]
    stages = [
        _write_stage(graph, weights, trainable, narrow_type, folder / stem)
        for graph, stem in zip(graphs, stems, strict=True)
    ]
    # Such as those of a second output. Checkpoints hold them all the same, whatever the layout.
    unread = set(weights).difference(*(stage.trained + stage.untrained for stage in stages))
    stages[0].untrained.extend(sorted(unread))
    return stages


def _write_stage(
    gradients: ModelProto, weights: Collection[str], trainable: Collection[str], narrow_type: str | None, stem: Path
) -> Stage:
    weight_of = {gradient_of(name): name for name in trainable}
    order = outputs_by_depth(gradients)
    graphs = {"cuda": lower(gradients)}
    narrow_tensors = precision.narrow(graphs["cuda"], narrow_type, trainable) if narrow_type else set()
    graphs["cpu"] = copy_of(graphs["cuda"])
    if narrow_type:
        precision.compute_in_float32(graphs["cpu"], narrow_type, narrow_tensors)
    else:
        graphs["native"] = lower(with_native_kernels(gradients))
    graphs["torch"], lacking = _for_torch(gradients, narrow_type, trainable)
    for target, graph in graphs.items():
        schedule(graph, order)
        Path(f"{stem}_{target}.onnx").write_bytes(graph.SerializeToString())
    trained = [weight_of[name] for name in order if name in weight_of]
    return Stage(
        trained=trained,
        untrained=[each.name for each in gradients.graph.input if each.name in weights and each.name not in trained],
        graphs={target: f"{stem.name}_{target}.onnx" for target in graphs},
        not_on_cuda=nodes_without_cuda_kernel(graphs["cuda"]),
        not_in_torch=lacking,
    )


def write_torch_evaluation(evaluation: ModelProto, folder: Path) -> list[str]:
    """Takes the graph with its facts declared. Returns the nodes that the torch executor lacks."""
    graph, lacking = _for_torch(evaluation)
    (folder / TORCH_EVAL_MODEL).write_bytes(graph.SerializeToString())
    return lacking


def _for_torch(
    graph: ModelProto, narrow_type: str | None = None, trainable: Collection[str] = ()
) -> tuple[ModelProto, list[str]]:
    """With what the torch executor lacks. A failure here must not stop the trials that use the other executor."""
    try:
        fitted = for_torch(graph, narrow_type, trainable)
    except Exception as error:
        logger.info("The passes for the torch executor failed:", exc_info=True)
        return copy_of(graph), [f"this graph, on which its compiler failed with {first_line(error)}"]
    return fitted, list(map(label, untranslatable(fitted)))
