"""Puts the native kernels into a gradient graph."""

from onnx import ModelProto, helper

from ortsweep.compiler.targets.native.operators import kernel_rewrites
from ortsweep.compiler.targets.native.shapes import declare_results
from ortsweep.compiler.tidy import share_constants
from ortsweep.ir.edit import remove_unused
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links
from ortsweep.ir.program import NATIVE_DOMAIN
from ortsweep.ir.rewrite import apply_rewrites


def use_native_kernels(model: ModelProto, facts: Facts) -> None:
    """Gives a fused graph our CPU kernels for single operators. The rest is left for `lower`."""
    apply_rewrites(model, kernel_rewrites(Links(model)), facts)
    remove_unused(model)
    share_constants(model)
    declare_results(model, facts)
    model.opset_import.append(helper.make_opsetid(NATIVE_DOMAIN, 1))
