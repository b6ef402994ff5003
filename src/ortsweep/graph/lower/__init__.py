"""Replaces the training-only operators of a gradient graph, so that any ONNX Runtime runs it."""

from onnx import ModelProto

from ortsweep.errors import UserError
from ortsweep.graph.edit import copy_of, label, remove_unused, replace_all
from ortsweep.graph.facts import declared_facts
from ortsweep.graph.lower import activations, convolution, indexing, normalization
from ortsweep.graph.rules import Rule, apply_rules

PORTABLE = activations.RULES | convolution.RULES | indexing.RULES | normalization.RULES
# The one operator outside the standard that stays. Every stock build has it, for the CPU and for CUDA.
_CONTRIB = ("FusedMatMul",)


def lower(gradient_graph: ModelProto, first: dict[str, Rule] | None = None) -> ModelProto:
    """The rules in `first` take precedence where they apply."""
    model = copy_of(gradient_graph)
    facts = declared_facts(model)
    indexing.name_pooled_inputs(model)
    apply_rules(model, first or {}, facts)
    apply_rules(model, {name: _unless_lowered(rule) for name, rule in PORTABLE.items()}, facts)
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


def _unless_lowered(rule: Rule) -> Rule:
    return lambda op, n: rule(op, n) if op.node.domain in ("", "com.microsoft") else None
