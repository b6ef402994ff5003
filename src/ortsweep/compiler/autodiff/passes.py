"""The passes that build the gradient of the whole model."""

from functools import partial

from onnx import helper

from ortsweep.compiler.autodiff.differentiate import differentiate
from ortsweep.compiler.autodiff.expand import EXPANSIONS
from ortsweep.compiler.autodiff.expand.elementwise import DERIVATIVES, STOPS
from ortsweep.compiler.autodiff.expand.movement import scatter_elements, split_with_unused_part
from ortsweep.compiler.autodiff.linear_layers import fuse_linear_layers
from ortsweep.compiler.compilation import Compilation
from ortsweep.compiler.fusions.experts.routing import route_experts
from ortsweep.compiler.tidy import tidy
from ortsweep.ir.edit import copy_of, remove_unused
from ortsweep.ir.facts import declare_facts
from ortsweep.ir.gradient_path import BUILT_IN, influences, nodes_between, refuse_unknown_gradients
from ortsweep.ir.program import OBJECTIVE
from ortsweep.ir.rewrite import apply_rewrites

# The gradient builder turns these into their training forms, even where they are frozen.
_TAKEN_FOR_TRAINED = ("BatchNormalization", "LSTM", "GRU")


def expand_operators(c: Compilation) -> None:
    """Rewrites each operator between a weight and the loss as operators whose gradient is known to be right."""
    c.differentiable = model = copy_of(c.forward)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    route_experts(model, c.facts_of)
    while True:
        c.differentiable_facts = c.fold_constants(model, c.weights)
        # A teacher needs no gradient, but the fusions and the splitting of blocks know only these operators.
        between = nodes_between(model, [*c.trainable, *c.of_teacher], OBJECTIVE)
        on_path = {name for node in between for name in node.output if name}
        rewrites = EXPANSIONS | {"ScatterElements": partial(scatter_elements, on_path | set(c.trainable))}
        on_path |= {name for node in model.graph.node if node.op_type in _TAKEN_FOR_TRAINED for name in node.output}
        rewrites |= {"Split": partial(split_with_unused_part, influences(model, OBJECTIVE))}
        if not apply_rewrites(model, rewrites, c.differentiable_facts, only=on_path):
            break
        remove_unused(model)
    refuse_unknown_gradients(model, c.trainable, OBJECTIVE, BUILT_IN | DERIVATIVES.keys())
    apply_rewrites(model, STOPS, c.differentiable_facts)


def fuse_dense_layers(c: Compilation) -> None:
    """Turns each product with a weight, and its bias, into one Gemm."""
    fuse_linear_layers(c.differentiable, c.differentiable_facts)


def build_gradients(c: Compilation) -> None:
    """Has onnxruntime-training differentiate the graph, and keeps its result as the training model."""
    model = copy_of(c.differentiable)
    declare_facts(model, c.fold_constants(model, c.weights))
    c.gradients = differentiate(model, c.trainable, c.weights, c.training_model)
    tidy(c.gradients)
