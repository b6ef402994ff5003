"""The passes that build the gradient of the whole model."""

import logging
from functools import partial

from onnx import helper

from ortsweep.compiler.autodiff.differentiate import differentiate
from ortsweep.compiler.autodiff.expand import EXPANSIONS
from ortsweep.compiler.autodiff.expand.elementwise import DERIVATIVES, STOPS
from ortsweep.compiler.autodiff.expand.movement import split_with_unused_part
from ortsweep.compiler.autodiff.gradient_path import BUILT_IN, influences, nodes_between, refuse_unknown_gradients
from ortsweep.compiler.autodiff.linear_layers import fuse_linear_layers
from ortsweep.compiler.autodiff.verify import disagreeing_gradients
from ortsweep.compiler.backend.lower import lower
from ortsweep.compiler.compilation import Compilation
from ortsweep.compiler.tidy import tidy
from ortsweep.ir.edit import copy_of, label, remove_unused
from ortsweep.ir.facts import RANDOM_OPERATORS, declare_facts
from ortsweep.ir.program import LOSS_SUM, OBJECTIVE, gradient_of
from ortsweep.ir.rewrite import apply_rewrites
from ortsweep.runtime.onnxruntime import sessions

logger = logging.getLogger(__name__)


def expand_operators(c: Compilation) -> None:
    """Rewrites each operator between a weight and the loss as operators whose gradient is known to be right."""
    c.differentiable = model = copy_of(c.forward)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    while True:
        c.differentiable_facts = c.fold_constants(model, c.weights_for_a_run())
        on_path = {name for node in nodes_between(model, c.trainable, OBJECTIVE) for name in node.output if name}
        rewrites = EXPANSIONS | {"Split": partial(split_with_unused_part, influences(model, OBJECTIVE))}
        if not apply_rewrites(model, rewrites, c.differentiable_facts, only=on_path):
            break
        remove_unused(model)
    refuse_unknown_gradients(model, c.trainable, OBJECTIVE, BUILT_IN | DERIVATIVES.keys())
    apply_rewrites(model, STOPS, c.differentiable_facts)


def fuse_dense_layers(c: Compilation) -> None:
    """Turns each product with a weight, and its bias, into one Gemm."""
    fuse_linear_layers(c.differentiable, c.differentiable_facts)


def build_gradients(c: Compilation) -> None:
    """Has onnxruntime-training differentiate the graph, and write its own artifacts."""
    model, weights = copy_of(c.differentiable), c.weights_for_a_run()
    declare_facts(model, c.fold_constants(model, weights))
    c.paths.artifacts.mkdir(parents=True, exist_ok=True)
    c.gradients = differentiate(model, c.trainable, weights, c.paths.artifacts)
    tidy(c.gradients)


def check_gradients(c: Compilation) -> None:
    """Runs the gradient graph on samples, and warns of gradients that disagree with finite differences."""
    if not c.options.checks_gradients:
        return
    lowered, values, threads = lower(c.gradients), c.sample_batches[-1] | c.weights_for_a_run(), c.options.threads
    with sessions.failing_as(
        "The training graph does not run", "Replace the operator named there, or freeze the weights before"
    ):
        results = sessions.run(sessions.open_session(lowered, threads), values)
    if random := [node for node in c.forward.graph.node if node.op_type in RANDOM_OPERATORS]:
        logger.warning(
            "%s draws random numbers of its own, so the gradients are not checked and a resume is not exact.",
            label(random[0]),
        )
        return
    session = sessions.watching(c.forward, [LOSS_SUM], threads)
    disagreeing_gradients(
        lambda changed: sessions.run(session, {**values, **changed})[LOSS_SUM].item(),
        values,
        {name: results[gradient_of(name)] for name in c.trainable},
    )
