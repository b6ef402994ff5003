"""BatchNorm's two modes. Its running statistics are state: neither trained nor frozen, but moved by each batch."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.errors import UserError
from ortsweep.ir.edit import Nodes, attribute, label, replace_all, set_attribute
from ortsweep.ir.exported import next_value


def _batch_norms(model: ModelProto) -> list[NodeProto]:
    return [node for node in model.graph.node if node.op_type == "BatchNormalization"]


def moving_batch_norms(model: ModelProto, is_our_export: bool) -> set[str]:
    """Returns the results of the BatchNorms that train on batch statistics.

    A file from elsewhere was probably exported for inference, so there the node's own mode says nothing.
    """
    return {node.output[0] for node in _batch_norms(model) if attribute(node, "training_mode") or not is_our_export}


def has_frozen_batch_norm(model: ModelProto, moving: set[str]) -> bool:
    """Whether some BatchNorm stays on its running statistics in training."""
    return any(node.output[0] not in moving for node in _batch_norms(model))


def running_statistics(model: ModelProto, moving: set[str]) -> list[str]:
    """Returns the names of the running mean and variance of those BatchNorms."""
    return [name for node in _batch_norms(model) if node.output[0] in moving for name in node.input[3:]]


def use_running_statistics(model: ModelProto) -> None:
    """Puts every BatchNorm of the model into evaluation mode."""
    for node in _batch_norms(model):
        set_attribute(node, "training_mode", 0)
        del node.output[1:]


def use_batch_statistics(model: ModelProto, moving: set[str], is_unbiased: bool) -> dict[str, str]:
    """Puts those BatchNorms into training mode. Returns the tensor that holds each running statistic's next value.

    ONNX averages the batches' biased variance. With `is_unbiased` it is the unbiased one, as in PyTorch.
    """
    unclaimed = {each.name for each in model.graph.input}
    following, nodes = {}, Nodes("ortsweep/unbiased")
    for node in model.graph.node:
        if node.output[0] not in moving:
            nodes.made.append(node)
            continue
        for name in node.input[3:]:
            if name not in unclaimed:
                raise UserError(
                    f"The running statistic '{name}' of {label(node)} is shared with another node, or is computed. "
                    "Give each BatchNorm its own, and export the model in training mode."
                )
            unclaimed.remove(name)
            following[name] = next_value(name)
        set_attribute(node, "training_mode", 1)
        replace_all(node.output, [node.output[0], *(following[name] for name in node.input[3:])])
        if is_unbiased:
            _add_with_unbiased_variance(nodes, node)
        else:
            nodes.made.append(node)
    replace_all(model.graph.node, nodes.made)
    return following


def _add_with_unbiased_variance(n: Nodes, node: NodeProto) -> None:
    """The average is linear, so it is enough to convert the running variance to the biased kind, and back."""
    elements, channels = (n.ReduceProd(n.Shape(node.input[slot]), keepdims=0) for slot in (0, 4))
    count = n.Cast(n.Div(elements, channels), to=TensorProto.FLOAT)
    factor = n.Div(count, n.Max(n.Sub(count, np.float32(1)), np.float32(1)))
    unbiased = node.output[2]
    node.input[4], node.output[2] = n.Div(node.input[4], factor), f"{unbiased}/biased"
    n.made.append(node)
    n.Mul(node.output[2], factor, output=unbiased)
