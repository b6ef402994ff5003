"""Attaches a loss to a model's first output."""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, TensorProto

from ortsweep.config.keys import show
from ortsweep.data.feed import IGNORED_LABEL, LABELS, Input
from ortsweep.errors import UserError
from ortsweep.graph.edit import Nodes, declare, replace_all
from ortsweep.graph.program import LOSS_SUM, LOSS_WEIGHT, OBJECTIVE


def labels_for(loss: str, feature: str, output: np.ndarray, samples: int) -> Input | None:
    """The labels that `loss` needs, given the model's first output for a batch of `samples`."""
    problem = f"{show('loss', loss)} does not fit the model's first output, {output.dtype} {list(output.shape)}"
    if output.dtype != np.float32:
        raise UserError(f"{problem}. Export the model so that it is float32.")
    if loss == "model":
        if output.size != 1:
            raise UserError(f"{problem} for {samples} samples. Return one number, or choose another loss.")
        return None
    if output.ndim == 0 or len(output) % samples:
        raise UserError(f"{problem} for {samples} samples. Put the batch first; if it is the loss, set `loss: model`.")
    shape = output.shape[1:] if len(output) == samples else (len(output) // samples, *output.shape[1:])
    if loss != "cross_entropy":
        return Input(LABELS, feature, "float32", shape)
    if not shape or shape[-1] < 2:
        raise UserError(f"{problem}. It needs a score for each class; for one logit use `loss: bce_with_logits`.")
    return Input(LABELS, feature, "int64", shape[:-1], choices=shape[-1])


def attach_loss(model: ModelProto, loss: str, labels: Input | None) -> None:
    """Puts LOSS_SUM before the first output, and drops the other outputs.

    The loss is summed and not averaged, because the count to divide by is that of the whole global batch.
    """
    graph, nodes = model.graph, Nodes("ortsweep/loss")
    output = graph.output[0].name
    if labels is None:
        nodes.Reshape(output, np.array([], np.int64), output=LOSS_SUM)
    else:
        if all(each.name != LABELS for each in graph.input):
            batch = graph.input[0].type.tensor_type.shape.dim[0].dim_param
            graph.input.append(declare(LABELS, labels.dtype, [batch, *labels.shape]))
        _sum_of_losses(nodes, loss, output, labels)
    graph.node.extend(nodes.made)
    replace_all(graph.output, [declare(LOSS_SUM, np.float32, []), graph.output[0]])


def _sum_of_losses(nodes: Nodes, loss: str, output: str, labels: Input) -> None:
    # Both sides are flattened, so that [batch] never broadcasts against [batch, 1].
    target = nodes.Reshape(LABELS, [-1])
    if loss == "cross_entropy":
        scores = nodes.Reshape(output, [-1, labels.choices])
        nodes.SoftmaxCrossEntropyLoss(scores, target, output=LOSS_SUM, reduction="sum", ignore_index=IGNORED_LABEL)
        return
    value = nodes.Reshape(output, [-1])
    if loss == "bce_with_logits":
        each = _binary_cross_entropy(nodes, value, target)
    else:
        error = nodes.Sub(value, target)
        each = nodes.Abs(error) if loss == "l1" else nodes.Mul(error, error)
    nodes.ReduceSum(each, output=LOSS_SUM, keepdims=0)


def _binary_cross_entropy(nodes: Nodes, logit: str, target: str) -> str:
    # max(x, 0) is written (x + |x|) / 2, which has the right gradient at a logit of exactly 0.
    size = nodes.Abs(logit)
    positive_part = nodes.Mul(nodes.Add(logit, size), np.float32(0.5))
    softplus = nodes.Add(positive_part, nodes.Log(nodes.Add(nodes.Exp(nodes.Neg(size)), np.float32(1))))
    counted = nodes.Cast(nodes.Not(nodes.Equal(target, np.float32(IGNORED_LABEL))), to=TensorProto.FLOAT)
    return nodes.Mul(nodes.Sub(softplus, nodes.Mul(logit, target)), counted)


def attach_objective(model: ModelProto, further_outputs: Sequence[str]) -> None:
    """Makes LOSS_SUM * LOSS_WEIGHT the first output. The weight carries the averaging and the loss scale."""
    graph, nodes = model.graph, Nodes("ortsweep/objective")
    nodes.Mul(LOSS_SUM, LOSS_WEIGHT, output=OBJECTIVE)
    graph.node.extend(nodes.made)
    graph.input.append(declare(LOSS_WEIGHT, np.float32, []))
    further = [declare(name, np.float32, [None]) for name in further_outputs]
    replace_all(graph.output, [declare(OBJECTIVE, np.float32, []), declare(LOSS_SUM, np.float32, []), *further])
