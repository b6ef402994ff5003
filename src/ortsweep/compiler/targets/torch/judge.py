"""Makes a forward graph one that torch's autograd can differentiate, as the guard's judge."""

from onnx import ModelProto

from ortsweep.compiler.tidy import nan_guard
from ortsweep.ir.edit import attribute
from ortsweep.ir.exported import stops_gradient
from ortsweep.ir.links import Links
from ortsweep.ir.program import TORCH_DOMAIN


def fit_to_autograd(model: ModelProto) -> None:
    """Renames the nodes whose plain translation would have another gradient, or none."""
    links = Links(model)
    for node in model.graph.node:
        if stops_gradient(node):
            node.op_type, node.domain = "Detach", TORCH_DOMAIN
        elif node.op_type == "Softmax" and nan_guard(links, node.output[0]):
            node.op_type, node.domain = "SafeSoftmax", TORCH_DOMAIN
        elif node.op_type == "BatchNormalization" and attribute(node, "training_mode"):
            node.op_type, node.domain = "BatchNormInternal", "com.microsoft"
