"""Makes a delivered model refuse the texts that are too long for its graph to hold."""

import re

import numpy as np
from onnx import ModelProto, TensorProto

from ortsweep.ir.edit import Nodes, replace_all
from ortsweep.ir.exported import SEQUENCE

_MESSAGE = "this model takes at most {} tokens"


def refuse_longer_texts(model: ModelProto, most: int) -> None:
    """ONNX has no assertion. So a longer text gives an index out of range, in a node whose name is the message."""
    graph, n = model.graph, Nodes("ortsweep/length_limit")
    text = next(x.name for x in graph.input if any(axis.dim_param == SEQUENCE for axis in x.type.tensor_type.shape.dim))
    shape = n.Shape(text)
    is_longer = n.Cast(n.Greater(n.Gather(shape, 1), most), to=TensorProto.INT64)
    zero = n.Gather(np.zeros(1, np.int64), is_longer)
    n.made[-1].name = _MESSAGE.format(most)
    checked = n.Reshape(text, n.Add(shape, zero))
    for node in graph.node:
        node.input[:] = [checked if name == text else name for name in node.input]
    replace_all(graph.node, [*n.made, *graph.node])


def limit_in(model: ModelProto) -> int | None:
    """Returns the length beyond which a delivered model refuses texts, if it does."""
    found = (re.fullmatch(_MESSAGE.format(r"(\d+)"), node.name) for node in model.graph.node)
    return next((int(each[1]) for each in found if each), None)
