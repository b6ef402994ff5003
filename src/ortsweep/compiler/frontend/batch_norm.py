"""BatchNorm's two modes. Its running statistics are state: neither trained nor frozen, but moved by each batch."""

from onnx import ModelProto, NodeProto

from ortsweep.errors import UserError
from ortsweep.ir.edit import label, replace_all, set_attribute


def _batch_norms(model: ModelProto) -> list[NodeProto]:
    return [node for node in model.graph.node if node.op_type == "BatchNormalization"]


def running_statistics(model: ModelProto) -> list[str]:
    """Returns the names of the running mean and variance of every BatchNorm."""
    return [name for node in _batch_norms(model) for name in node.input[3:]]


def use_running_statistics(model: ModelProto) -> None:
    """Puts every BatchNorm of the model into evaluation mode."""
    for node in _batch_norms(model):
        set_attribute(node, "training_mode", 0)
        del node.output[1:]


def use_batch_statistics(model: ModelProto) -> dict[str, str]:
    """Puts every BatchNorm into training mode. Returns the tensor that holds each running statistic's next value."""
    unclaimed = {each.name for each in model.graph.input}
    following = {}
    for node in _batch_norms(model):
        for name in node.input[3:]:
            if name not in unclaimed:
                raise UserError(
                    f"The running statistic '{name}' of {label(node)} is shared with another node, or is computed. "
                    "Give each BatchNorm its own, and export the model in training mode."
                )
            unclaimed.remove(name)
            following[name] = f"{name}/next"
        set_attribute(node, "training_mode", 1)
        replace_all(node.output, [node.output[0], *(following[name] for name in node.input[3:])])
    return following
