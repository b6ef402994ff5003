"""Replaces the training-only operators of a gradient graph, so that any ONNX Runtime runs it."""

from onnx import ModelProto

from ortsweep.compiler.targets.standard import activations, convolution, indexing, normalization
from ortsweep.compiler.tidy import remove_identities, silence_empty_rows
from ortsweep.errors import UserError
from ortsweep.ir.edit import copy_of, label, remove_unused, replace_all
from ortsweep.ir.facts import declared_facts
from ortsweep.ir.rewrite import apply_rewrites

PORTABLE = activations.REWRITES | convolution.REWRITES | indexing.REWRITES | normalization.REWRITES
# The one operator outside the standard that stays. Every stock build has it, for the CPU and for CUDA.
_CONTRIB = ("FusedMatMul",)


def lower(gradient_graph: ModelProto) -> ModelProto:
    """Returns a copy of the graph that stock ONNX Runtime runs. Raises UserError for a node that has no such form."""
    model = copy_of(gradient_graph)
    silence_empty_rows(model)
    apply_rewrites(model, PORTABLE, declared_facts(model))
    remove_identities(model)
    remove_unused(model)
    for node in model.graph.node:
        if node.domain == "com.microsoft" and node.op_type not in _CONTRIB:
            raise UserError(
                f"The gradient graph needs {label(node)}, which only onnxruntime-training has. "
                "Change that part of the model, or freeze the weights before it with `weights_not_to_train`."
            )
    used = {"", *(node.domain for node in model.graph.node)}
    replace_all(model.opset_import, (each for each in model.opset_import if each.domain in used))
    return model
