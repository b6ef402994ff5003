"""Attaches a loss to a model's first output."""

import logging
from collections.abc import Collection, Sequence

import numpy as np
from onnx import ModelProto, TensorProto, helper

from ortsweep.config.values import show
from ortsweep.data.loader.feed import LABELS, fitted_shape
from ortsweep.data.shards.pb import Feature
from ortsweep.errors import UserError
from ortsweep.ir.activation import final_activation
from ortsweep.ir.dims import Dim, Size, fixed_sizes, is_fixed
from ortsweep.ir.edit import Nodes, declare, label, producers, replace_all
from ortsweep.ir.exported import OWN_LOSS
from ortsweep.ir.facts import Fact
from ortsweep.ir.inputs import Input
from ortsweep.ir.program import LOSS_SUM, LOSS_WEIGHT, OBJECTIVE
from ortsweep.objectives.objective import SCOPE, Objective
from ortsweep.objectives.two_passes import OUTPUT

logger = logging.getLogger(__name__)

_KEEPING_THE_AXES = {"Add", "Sub", "Mul", "Div", "Identity", "Cast", "Dropout", "BatchNormalization"}
_KEEPING_THE_AXES |= {"Relu", "Tanh", "Sigmoid", "LogSoftmax"}


def scores_of(model: ModelProto, objective: Objective) -> str:
    """The first output; or, if that is probabilities, the logits in the same arrangement, which the loss takes."""
    node, after = final_activation(model, objective.activation)
    if node is None:
        return str(model.graph.output[0].name)
    logger.info("The model ends in %s, so the loss is taken of that node's input.", label(node))
    scores, nodes = str(node.input[0]), Nodes("ortsweep/logits")
    for each in reversed(after):
        scores = getattr(nodes, each.op_type)(scores, *each.input[1:])
        nodes.made[-1].attribute.extend(each.attribute)
    model.graph.node.extend(nodes.made)
    return scores


def find_class_axis(model: ModelProto, scores: str, output: Fact, labels: Feature, given: int | None) -> int:
    """Returns the axis of the scores that holds the classes, or -1 if it is the last. `given` is `class_axis`."""
    shape, rank = output.shape, len(output.shape)
    if given is not None:
        if not -rank < given < rank or not given:
            raise UserError(f"{show('class_axis', given)} is no axis of classes in the model's output, {list(shape)}.")
        return -1 if given % rank == rank - 1 else given % rank
    if rank < 3 or not is_fixed(shape[1:]):
        return -1

    def fits(sizes: Sequence[Size], classes: Size) -> bool:
        wanted = Input(LABELS, LABELS, "int64", list(fixed_sizes(sizes)))
        return classes != 1 and fitted_shape(wanted, labels) is not None

    if not fits(shape[2:], shape[1]):
        return -1
    if not fits(shape[1:-1], shape[-1]):
        return 1
    if _last_layer(model, scores) not in ("MatMul", "Gemm"):
        raise UserError(
            f"The labels fit the model's output, {list(shape)}, with the classes on axis 1 and on the last axis. "
            "Set `class_axis` to 1 or to -1. PyTorch's own cross-entropy takes 1."
        )
    return -1


def _last_layer(model: ModelProto, tensor: str) -> str | None:
    """The operator that last arranged the tensor's axes."""
    made_by = producers(model)
    while (node := made_by.get(tensor)) and node.op_type in _KEEPING_THE_AXES:
        tensor = next((name for name in node.input if name in made_by and made_by[name].input), "")
    return node.op_type if node else None


def with_classes_last(model: ModelProto, scores: str, axis: int, rank: int) -> str:
    """Returns the scores with their classes on the last axis, where the loss and the metrics take them."""
    if axis == -1:
        return scores
    nodes = Nodes("ortsweep/classes")
    moved = nodes.Transpose(scores, perm=[*(each for each in range(rank) if each != axis), axis])
    model.graph.node.extend(nodes.made)
    return moved


def inputs_for(objective: Objective, feature: str, output: Fact, fixed_batch_size: int | None) -> list[Input]:
    """What the objective reads besides this output, with any labels last. `feature` holds those in the shards."""
    problem = f"{show('loss', objective.name)} does not fit the model's output, {output.dtype} {list(output.shape)}"
    if output.dtype != np.float32:
        raise UserError(f"{problem}. Export the model so that it is float32.")
    if objective.output_is_loss:
        if set(output.shape) - {1}:
            raise UserError(f"{problem}. Return one number, or choose another loss.")
        return []
    if fixed_batch_size and objective.together > 1:
        raise UserError(f"{problem}. It keeps samples together, so export the model with a dynamic batch size.")
    if (shape := shape_of_a_sample(output, fixed_batch_size)) is None:
        raise UserError(f"{problem}. Put the batch first, and only there; if it is the loss, set `loss: model`.")
    try:
        labels = [objective.labels(feature, shape)] if objective.rules.has_labels else []
    except UserError as error:
        raise UserError(f"{problem}. {error}") from None
    return [*objective.further_inputs(shape), *labels]


def shape_of_a_sample(output: Fact, fixed_batch_size: int | None) -> list[int] | None:
    """Returns None unless the first axis is the batch, or the batch merged with what follows it."""
    rows, *rest = output.shape or (0,)
    if isinstance(rows, Dim):
        per_sample: float = rows.factor if rows.is_multiple_of_batch else 0
    else:
        per_sample = rows / fixed_batch_size if fixed_batch_size else 0
    if not per_sample or per_sample % 1 or not is_fixed(rest):
        return None
    return ([int(per_sample)] if per_sample > 1 else []) + fixed_sizes(rest)


def attach_loss(
    model: ModelProto, objective: Objective, inputs: Sequence[Input], output: str, kept: Collection[str] = ()
) -> None:
    """Makes LOSS_SUM, `output` and those in `kept` the only outputs. `inputs` are the model's and the objective's."""
    graph, nodes = model.graph, Nodes(SCOPE)
    declared = {each.name for each in graph.input}
    graph.input.extend(declare(x.name, x.dtype, [None, *x.shape]) for x in inputs if x.name not in declared)
    objective.attach(graph, nodes, output, inputs[-1] if objective.rules.has_labels else None)
    graph.node.extend(nodes.made)
    scores = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
    others = [each for each in graph.output if each.name in kept]
    others += [declare(OUTPUT, np.float32, [None])] * objective.compares_with_initial
    replace_all(graph.output, [declare(LOSS_SUM, np.float32, []), scores, *others])


def add_own_loss(model: ModelProto, objective: Objective) -> None:
    """Adds the output OWN_LOSS to LOSS_SUM once for each of its terms, since that sum is divided by their number."""
    graph, nodes, of_labels = model.graph, Nodes("ortsweep/own_loss"), f"{LOSS_SUM}/of_labels"
    producers(model)[LOSS_SUM].output[0] = of_labels
    counted = nodes.Cast(objective.terms(nodes), to=TensorProto.FLOAT)
    nodes.Add(of_labels, nodes.Mul(OWN_LOSS, nodes.ReduceSum(counted, keepdims=0)), output=LOSS_SUM)
    graph.node.extend(nodes.made)


def attach_objective(model: ModelProto, further_outputs: Sequence[str]) -> None:
    """Makes LOSS_SUM * LOSS_WEIGHT the first output. The weight carries the averaging and the loss scale."""
    graph, nodes = model.graph, Nodes("ortsweep/objective")
    nodes.Mul(LOSS_SUM, LOSS_WEIGHT, output=OBJECTIVE)
    graph.node.extend(nodes.made)
    graph.input.append(declare(LOSS_WEIGHT, np.float32, []))
    names = [*further_outputs, *producers(model).keys() & {OUTPUT}]
    further = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    replace_all(graph.output, [declare(OBJECTIVE, np.float32, []), declare(LOSS_SUM, np.float32, []), *further])
