"""Puts the native kernels into a gradient graph."""

from onnx import ModelProto, helper

from ortsweep.compiler.targets.native.attention import fuse_attention
from ortsweep.compiler.targets.native.decoder import fuse_rms_norms, fuse_rotary_embeddings, fuse_swiglus
from ortsweep.compiler.targets.native.dropout import compute_tables_in_kernels
from ortsweep.compiler.targets.native.loss import fuse_output_layer
from ortsweep.compiler.targets.native.operators import dropout_rewrites, kernel_rewrites
from ortsweep.compiler.targets.native.shapes import declare_results
from ortsweep.compiler.tidy import share_constants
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
    compute_tables_in_kernels(model, facts)
    remove_unused(model)
    fuse_swiglus(model, facts)
    fuse_rotary_embeddings(model, facts)
    fuse_attention(model, facts)
    fuse_rms_norms(model, facts)
    fuse_output_layer(model, facts)
    apply_rewrites(model, kernel_rewrites(Links(model)), facts)
    remove_unused(model)
    share_constants(model)
    declare_results(model, facts)
    model.opset_import.append(helper.make_opsetid(NATIVE_DOMAIN, 1))
    return model
