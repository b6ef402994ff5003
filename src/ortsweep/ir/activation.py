"""Finds the output that the loss reads, and any Softmax or Sigmoid that has turned it into probabilities."""

from collections.abc import Sequence

from onnx import ModelProto, NodeProto

from ortsweep.config.values import show
from ortsweep.errors import UserError, suggest
from ortsweep.ir.edit import producers

_REARRANGING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


def choose_output(names: Sequence[str], wanted: str | None, is_loss: bool) -> str:
    """Returns the output that `model.output` names. Without one, that is `logits` or `loss`, or else the first."""
    if wanted is None:
        usual = "loss" if is_loss else "logits"
        return usual if usual in names else names[0]
    if wanted in names:
        return wanted
    if wanted.isdecimal() and int(wanted) < len(names):
        return names[int(wanted)]
    raise UserError(f"{show('model.output', wanted)} is not an output of the model. {suggest(wanted, names)}")


def final_activation(model: ModelProto, activation: str | None) -> tuple[NodeProto | None, list[NodeProto]]:
    """Returns the node before the first output if it is that operator, and those after it, last first."""
    made_by = producers(model)
    node, after = made_by.get(model.graph.output[0].name), []
    while node is not None and node.op_type in _REARRANGING:
        after.append(node)
        node = made_by.get(node.input[0])
    return node if node is not None and node.op_type == activation else None, after


def ends_in_probabilities(model: ModelProto, activation: str | None) -> bool:
    """Whether the model itself applies the Softmax or Sigmoid that its loss stands for."""
    return final_activation(model, activation)[0] is not None
