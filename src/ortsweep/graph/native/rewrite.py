"""Puts the native kernels into a gradient graph."""

from onnx import ModelProto, helper

from ortsweep.graph.edit import copy_of, remove_unused
from ortsweep.graph.facts import declared_facts
from ortsweep.graph.links import Links
from ortsweep.graph.native.attention import fuse_attention
from ortsweep.graph.native.operators import dropout_rules, rules_for
from ortsweep.graph.program import NATIVE_DOMAIN
from ortsweep.graph.rules import apply_rules


def with_native_kernels(gradient_graph: ModelProto) -> ModelProto:
    """What has no kernel is left for `lower`."""
    model = copy_of(gradient_graph)
    facts = declared_facts(model)
    apply_rules(model, dropout_rules(Links(model)), facts)
    fuse_attention(model, facts)
    apply_rules(model, rules_for(Links(model)), facts)
    remove_unused(model)
    model.opset_import.append(helper.make_opsetid(NATIVE_DOMAIN, 1))
    return model
