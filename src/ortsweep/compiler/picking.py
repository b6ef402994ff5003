"""Finds where a model picks the largest or the smallest of a text's positions.

Whether a position of the padding wins there depends on the text, so no samples that the guard tries can rule it out.
"""

from collections.abc import Collection

from onnx import ModelProto, NodeProto

from ortsweep.ir.dims import Size
from ortsweep.ir.facts import Facts, dependents
from ortsweep.ir.links import Links

_PICKING = ("ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK", "MaxPool", "GlobalMaxPool")


def picks_along_texts(model: ModelProto, facts: Facts, weights: Collection[str]) -> bool:
    """The facts have the length as a symbol. A maximum that only steadies a softmax changes no result."""
    activations, readers = dependents(model, weights), Links(model).consumers

    def free_sizes(name: str) -> list[Size]:
        return [size for size in facts[name].shape if not isinstance(size, int)]

    def steadies(node: NodeProto) -> bool:
        uses = readers(node.output[0])
        return bool(uses) and all(
            use.op_type == "Sub" and {each.op_type for each in readers(use.output[0])} == {"Softmax"} for use in uses
        )

    return any(
        (node.op_type == "MaxPool" or free_sizes(node.input[0]) != free_sizes(node.output[0])) and not steadies(node)
        for node in model.graph.node
        if node.op_type in _PICKING and node.input[0] in activations
    )
