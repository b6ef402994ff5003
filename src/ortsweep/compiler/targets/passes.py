"""The passes that give each stage's gradient graph a form for each executor and device."""

import logging
from collections.abc import Collection

from onnx import ModelProto

from ortsweep.compiler.compilation import Compilation
from ortsweep.compiler.targets import precision
from ortsweep.compiler.targets.chunked_loss import with_loss_in_chunks
from ortsweep.compiler.targets.native.rewrite import with_native_kernels
from ortsweep.compiler.targets.standard import lower
from ortsweep.compiler.targets.torch.coverage import untranslatable
from ortsweep.compiler.targets.torch.judge import fit_to_autograd
from ortsweep.compiler.targets.torch.torch_graph import expand_what_torch_lacks, for_torch
from ortsweep.errors import first_line
from ortsweep.ir.edit import copy_of, label, remove_unused
from ortsweep.ir.facts import declare_facts
from ortsweep.ir.schedule import outputs_by_depth, schedule

logger = logging.getLogger(__name__)


def lower_to_standard_operators(c: Compilation) -> None:
    """Makes the graphs that any ONNX Runtime runs: the targets "cuda" and "cpu"."""
    for stage in c.stages:
        lowered = lower(with_loss_in_chunks(stage.gradients))
        stage.targets |= {"cuda": lowered, "cpu": copy_of(lowered)}


def apply_mixed_precision(c: Compilation) -> None:
    """Gives those two graphs their narrow type. ONNX Runtime's CPU lacks the kernels, so there it is simulated."""
    if narrow_type := c.options.narrow_type:
        for stage in c.stages:
            narrow_tensors = precision.narrow(stage.targets["cuda"], narrow_type, c.trainable)
            stage.targets["cpu"] = copy_of(stage.targets["cuda"])
            precision.compute_in_float32(stage.targets["cpu"], narrow_type, narrow_tensors)


def use_native_kernels(c: Compilation) -> None:
    """Makes the target "native", with our fused CPU kernels for ONNX Runtime. They exist only in float32."""
    if not c.options.narrow_type:
        for stage in c.stages:
            stage.targets["native"] = lower(with_native_kernels(stage.gradients))


def fit_to_torch(c: Compilation) -> None:
    """Makes the target "torch" and the graph that torch evaluates, and lists the nodes that it cannot run."""
    if not c.stages:
        return
    for stage in c.stages:
        stage.targets["torch"], stage.not_in_torch = _for_torch(stage.gradients, c.options.narrow_type, c.trainable)
        if stage.evaluation:
            stage.evaluation["torch"], lacking = _for_torch(stage.evaluation["onnxruntime"])
            stage.not_in_torch.extend(node for node in lacking if node not in stage.not_in_torch)
    if c.full_length and c.full_length.is_only_judged:
        return
    evaluation = copy_of(c.evaluation)
    _fold_and_expand(c, evaluation)
    c.torch_evaluation, lacking = _for_torch(evaluation)
    first = c.stages[0]
    first.not_in_torch.extend(node for node in lacking if node not in first.not_in_torch)


def order_nodes(c: Compilation) -> None:
    """Puts each graph's nodes in an order that finishes the gradients layer by layer, and frees memory early."""
    for stage in c.stages:
        outputs = outputs_by_depth(stage.gradients)
        for graph in stage.targets.values():
            schedule(graph, outputs)


def derive_judge(c: Compilation) -> None:
    """Keeps the forward graph in the operators that torch has, with none of them fused."""
    if c.stages and not c.full_length:
        c.judge = copy_of(c.forward)
        _fold_and_expand(c, c.judge)
        fit_to_autograd(c.judge)


def _fold_and_expand(c: Compilation, model: ModelProto) -> None:
    """An expansion can use operators that need one in turn."""
    while True:
        declare_facts(model, c.fold_constants(model, c.weights))
        if not expand_what_torch_lacks(model):
            return
        remove_unused(model)


def _for_torch(
    graph: ModelProto, narrow_type: str | None = None, trainable: Collection[str] = ()
) -> tuple[ModelProto, list[str]]:
    """A failure here must not stop the trials that use the other executor, so it counts as a node that torch lacks."""
    try:
        fitted = for_torch(graph, narrow_type, trainable)
    except Exception as error:
        logger.info("The passes for the torch executor failed:", exc_info=True)
        return copy_of(graph), [f"this graph, on which its compiler failed with {first_line(error)}"]
    return fitted, list(map(label, untranslatable(fitted)))
