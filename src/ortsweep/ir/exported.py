"""What a file from our own export holds beyond a plain graph, and how the compiler takes it apart.

The main graph is the module in training mode. Where evaluation mode computes something else, that is a local function.
"""

import json
from typing import Any

from onnx import ModelProto, NodeProto, helper

from ortsweep.ir.edit import copy_of, remove_unused, replace_all

# Model metadata, each a JSON value.
VERSION_KEY = "ortsweep.export_version"  # absent in version 1
STATE_KEY = "ortsweep.state"  # the buffers that `forward` changes. Each has the output `next_value(name)`
LENGTH_KEY = "ortsweep.traced_length"  # of the axis SEQUENCE
LIMIT_KEY = "ortsweep.most_tokens"  # set if the module treats longer texts in a way that the graph lacks
BRANCHES_KEY = "ortsweep.value_reads"  # how often `forward` turns a tensor of the data into a Python value
SIZES_KEY = "ortsweep.reads_sizes"  # set if the user's code turns a size into a Python value
OWN_LOSS_KEY = "ortsweep.adds_to_loss"  # set if training mode has the output OWN_LOSS
INDEPENDENCE_KEY = "ortsweep.independence"  # what a text's results do not depend on, if a miniature has shown that
OF_OTHER_TEXTS, OF_PADDING = "other texts", "padding"
OF_ITS_CODE = (LENGTH_KEY, LIMIT_KEY, BRANCHES_KEY, SIZES_KEY, OWN_LOSS_KEY, INDEPENDENCE_KEY)  # a miniature's too
OF_AN_EXPORT = (VERSION_KEY, STATE_KEY, *OF_ITS_CODE)
CLASS_AXIS_KEY = "ortsweep.class_axis"  # in a trained model, unless it is the last
LABELS_KEY = "ortsweep.labels_like"  # in one that was trained with a function: `LossForm.like`

VERSION = 2
SEQUENCE = "sequence"
OWN_LOSS = "own_loss"  # a number that the model adds to a micro-batch's mean loss
_DOMAIN, _EVALUATION = "ortsweep", "evaluation_mode"
_STOP = "ortsweep: no gradient flows back through this node"


def read_metadata(model: ModelProto, key: str, default: Any = None) -> Any:
    """Returns the JSON value that the model's metadata holds under this key."""
    return next((json.loads(each.value) for each in model.metadata_props if each.key == key), default)


def write_metadata(model: ModelProto, key: str, value: Any) -> None:
    """Stores a JSON value in the model's metadata. None removes the key."""
    replace_all(model.metadata_props, (each for each in model.metadata_props if each.key != key))
    if value is not None:
        model.metadata_props.add(key=key, value=json.dumps(value))


def next_value(state: str) -> str:
    """Returns the name of the output that replaces a tensor of state after a micro-batch."""
    return f"{state}/next"


def mark_as_stop(identity: NodeProto) -> None:
    """Makes an Identity stand for `detach()`. The mark is its doc string, so any ONNX runtime still runs it."""
    identity.doc_string = _STOP


def stops_gradient(node: NodeProto) -> bool:
    """Whether the node stands for `detach()`."""
    return bool(node.doc_string == _STOP)


def store_evaluation_graph(model: ModelProto, evaluation: ModelProto) -> None:
    """Adds the graph of evaluation mode as a function. Its inputs must be inputs or initializers of `model`."""
    graph = evaluation.graph
    inputs, outputs = ([each.name for each in ends] for ends in (graph.input, graph.output))
    function = helper.make_function(_DOMAIN, _EVALUATION, inputs, outputs, graph.node, evaluation.opset_import)
    model.functions.append(function)
    model.functions[-1].value_info.extend(graph.output)


def take_evaluation_graph(model: ModelProto) -> ModelProto | None:
    """Removes that function, and returns it as a model of its own. Returns None if there is none."""
    function = next((each for each in model.functions if (each.domain, each.name) == (_DOMAIN, _EVALUATION)), None)
    if function is None:
        return None
    replace_all(model.functions, (each for each in model.functions if each is not function))
    evaluation = copy_of(model)
    replace_all(evaluation.graph.node, function.node)
    replace_all(evaluation.graph.output, function.value_info)
    remove_unused(evaluation)
    return evaluation


def fix_sequence_length(model: ModelProto) -> None:
    """Gives the symbolic sequence axis of our own export the length that it was traced with."""
    if length := read_metadata(model, LENGTH_KEY):
        for each in [*model.graph.input, *model.graph.output]:
            for axis in each.type.tensor_type.shape.dim:
                if axis.dim_param == SEQUENCE:
                    axis.dim_value = length
