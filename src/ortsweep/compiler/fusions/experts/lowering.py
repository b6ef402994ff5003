"""Gives the operators of `ir/experts.py` the form that a target runs."""

from onnx import ModelProto, helper

from ortsweep.compiler.fusions.experts.standard import PaddedProducts, route
from ortsweep.compiler.fusions.fusion import fused, kernel
from ortsweep.ir.edit import Nodes, remove_unused, replace_all
from ortsweep.ir.experts import EXPERTS_DOMAIN, ROUTED_KEY, is_routed
from ortsweep.ir.exported import write_metadata
from ortsweep.ir.facts import declared_facts
from ortsweep.ir.program import NATIVE_DOMAIN, TORCH_DOMAIN
from ortsweep.ir.rewrite import Op, Rewrite, apply_rewrites


def _reordered(op: Op, n: Nodes) -> str:
    return n.Gather(n.Flatten(op.x, axis=2), op.inputs[1])


_STANDARD: dict[str, Rewrite] = {
    "Route": route,
    "Dispatch": lambda op, n: n.Gather(*op.inputs[:2]),
    "Reorder": _reordered,
    "Combine": lambda op, n: n.ReduceSum(_reordered(op, n), [1], keepdims=0),
}
_NATIVE: dict[str, Rewrite] = {
    "Combine": lambda op, n: kernel(n, "SumOfPicks", 1, *op.inputs[:2]),
    "ExpertProduct": lambda op, n: kernel(n, op.type, 1, *op.inputs[:3], [op.get("transB")]),
    "ExpertWeightGrad": lambda op, n: kernel(n, op.type, 1, *op.inputs),
}


def lower_experts(model: ModelProto, natively: bool) -> None:
    """For ONNX Runtime, with our CPU kernels or without. Changes the model."""
    if is_routed(model):
        padded = PaddedProducts(model)
        products: dict[str, Rewrite] = {"ExpertProduct": padded.product, "ExpertWeightGrad": padded.weight_gradient}
        _lower(model, _STANDARD | (_NATIVE if natively else products), NATIVE_DOMAIN if natively else "com.microsoft")


def lower_experts_for_torch(model: ModelProto, narrow_type: str | None) -> None:
    """For a graph that has its precision already. All but the sort and the products becomes ordinary nodes."""

    def product(op: Op, n: Nodes) -> list[str]:
        return fused(n, op.type, 1, *op.inputs[:3], **op.attributes, kind=narrow_type or "float32")

    if is_routed(model):
        own: dict[str, Rewrite] = {"ExpertProduct": product, "ExpertWeightGrad": product}
        own["Route"] = lambda op, n: fused(n, op.type, 5, op.x, **op.attributes)
        own["Combine"] = lambda op, n: n.ReduceSum(_reordered(op, n), [1], keepdims=0, widens=1)
        _lower(model, _STANDARD | own, TORCH_DOMAIN)


def _lower(model: ModelProto, rewrites: dict[str, Rewrite], domain: str) -> None:
    apply_rewrites(model, rewrites, declared_facts(model))
    remove_unused(model)
    write_metadata(model, ROUTED_KEY, True)
    others = [each for each in model.opset_import if each.domain not in (EXPERTS_DOMAIN, domain)]
    replace_all(model.opset_import, [*others, helper.make_opsetid(domain, 1)])
