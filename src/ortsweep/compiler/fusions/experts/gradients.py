"""The gradients of the operators in `ir/experts.py`. Each gathers, so that no sum depends on the order of threads.

The gradient builder takes only operators that it knows. Its `ATen` stands for any named one, so they pass as that.
"""

import json
from collections.abc import Iterator

from onnx import ModelProto, NodeProto, helper

from ortsweep.ir.edit import Nodes, attribute, remove_unused, replace_all
from ortsweep.ir.experts import EXPERTS_DOMAIN
from ortsweep.ir.rewrite import Op, apply_rewrites

_ATEN_DOMAIN = "org.pytorch.aten"
_BOTH = "ExpertProductGrad"


def _opaque(operator: str, inputs: list[str], outputs: list[str], **attributes: int) -> NodeProto:
    names = {"operator": operator, "overload_name": json.dumps(attributes)}
    return helper.make_node("ATen", inputs, outputs, domain=_ATEN_DOMAIN, **names)


def _key(operator: str, **attributes: int) -> str:
    return f"{_ATEN_DOMAIN}::ATen::{operator}::{json.dumps(attributes)}"


def definitions() -> Iterator[tuple[str, list[NodeProto]]]:
    """Yields the builder's key for each operator, and the nodes of its gradient."""
    for forward, backward in {"Dispatch": "Combine", "Combine": "Dispatch", "Reorder": "Reorder"}.items():
        yield _key(forward), [_opaque(backward, ["GO(0)", "I(2)", "I(1)"], ["GI(0)"])]
    for turned in (0, 1):  # as one node, since the builder takes its nth output for the gradient of the nth input
        both = _opaque(_BOTH, ["GO(0)", "I(0)", "I(1)", "I(2)", "I(3)"], ["GI(0)", "GI(1)"], transB=turned)
        yield _key("ExpertProduct", transB=turned), [both]


def _two_products(op: Op, n: Nodes) -> list[str]:
    (gradient, x, stack, ends, chosen), turned = op.inputs, op.get("transB")
    return [
        n.ExpertProduct(gradient, stack, ends, chosen, transB=1 - turned, domain=EXPERTS_DOMAIN),
        n.ExpertWeightGrad(*((gradient, x) if turned else (x, gradient)), ends, domain=EXPERTS_DOMAIN),
    ]


def disguise(model: ModelProto) -> None:
    """Turns the operators into ATen."""
    for node in (node for node in model.graph.node if node.domain == EXPERTS_DOMAIN):
        opaque = _opaque(node.op_type, node.input[:], node.output[:], **Op(node, {}).attributes)
        opaque.name = node.name
        node.CopyFrom(opaque)
    for each in (each for each in model.opset_import if each.domain == EXPERTS_DOMAIN):
        each.domain = _ATEN_DOMAIN


def reveal(model: ModelProto) -> None:
    """Turns them back, with those that the builder has added."""
    if not (nodes := [node for node in model.graph.node if node.domain == _ATEN_DOMAIN]):
        return
    for node in nodes:
        node.op_type, node.domain = attribute(node, "operator").decode(), EXPERTS_DOMAIN
        attributes = json.loads(attribute(node, "overload_name"))
        replace_all(node.attribute, (helper.make_attribute(*each) for each in attributes.items()))
    apply_rewrites(model, {_BOTH: _two_products}, {})
    remove_unused(model)
    model.opset_import.append(helper.make_opsetid(EXPERTS_DOMAIN, 1))
