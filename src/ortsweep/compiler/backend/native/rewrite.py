"""Puts the native kernels into a gradient graph."""

from onnx import ModelProto, TensorProto, helper

from ortsweep.compiler.backend.native.attention import fuse_attention
from ortsweep.compiler.backend.native.operators import dropout_rewrites, kernel_rewrites
from ortsweep.ir.edit import copy_of, remove_unused
from ortsweep.ir.facts import declared_facts
from ortsweep.ir.links import Links
from ortsweep.ir.program import NATIVE_DOMAIN
from ortsweep.ir.rewrite import apply_rewrites


def with_native_kernels(gradient_graph: ModelProto) -> ModelProto:
    """Returns a copy of the graph with our CPU kernels wherever one fits. The rest is left for `lower`."""
    model = copy_of(gradient_graph)
    facts = declared_facts(model)
    apply_rewrites(model, dropout_rewrites(Links(model)), facts)
    fuse_attention(model, facts)
    apply_rewrites(model, kernel_rewrites(Links(model)), facts)
    remove_unused(model)
    # All other outputs of the kernels are float32, which is assumed of a tensor without a declaration.
    declared = {each.name for each in model.graph.value_info}
    indices = (node.output[1] for node in model.graph.node if node.op_type == "Pool" and node.output[1] not in declared)
    model.graph.value_info.extend(helper.make_tensor_value_info(name, TensorProto.INT64, None) for name in indices)
    model.opset_import.append(helper.make_opsetid(NATIVE_DOMAIN, 1))
    return model
