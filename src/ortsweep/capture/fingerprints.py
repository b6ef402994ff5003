"""Compares exported graphs by what they compute, whatever the names and the order of their nodes."""

import hashlib

from onnx import ModelProto

from ortsweep.ir.edit import copy_of, initializers_to_inputs, reads, subgraphs
from ortsweep.ir.exported import stops_gradient, take_evaluation_graph


def is_same_but_for_order(one: ModelProto, other: ModelProto) -> bool:
    """Whether two exports are equal in both modes. The values of their initializers are not compared."""

    def outline(model: ModelProto) -> list[object]:
        parts: list[object] = [[*model.metadata_props], [*model.graph.input], [*model.opset_import]]
        parts += [{each.name: (each.data_type, [*each.dims]) for each in model.graph.initializer}]
        for mode in filter(None, [model := copy_of(model), take_evaluation_graph(model)]):
            initializers_to_inputs(mode, {each.name for each in mode.graph.initializer})
            shapes = [[axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in mode.graph.output]
            parts += [[each.name for each in mode.graph.output], shapes, fingerprint(mode, with_stops=True)]
            parts += [[graph for node in mode.graph.node for graph in subgraphs(node)]]
        return parts

    return outline(one) == outline(other)


def fingerprint(model: ModelProto, as_in_evaluation: bool = False, with_stops: bool = False) -> list[bytes]:
    """A hash of how each output is computed, whatever its tensors are called.

    With `as_in_evaluation`, that of the graph without dropout, and with BatchNorm on its running statistics.
    With `with_stops`, each `detach()` counts too.
    """
    hashes = {each.name: each.name.encode() for each in model.graph.input} | {"": b""}
    for node in model.graph.node:
        is_copy = node.op_type == "Identity" and not (with_stops and stops_gradient(node))
        if is_copy or (node.op_type == "Dropout" and as_in_evaluation):
            hashes |= dict.fromkeys(node.output, hashes[node.input[0]])
            continue
        attributes = list(node.attribute)
        if node.op_type == "BatchNormalization":
            is_training = not as_in_evaluation and len(node.output) > 1
            attributes = [each for each in attributes if each.name == "epsilon" or is_training]
        parts = [node.op_type.encode(), *(hashes.get(name, b"") for name in reads(node))]
        parts += [each.SerializeToString() for each in attributes if not each.HasField("g")]
        parts += [inner.op_type.encode() for graph in subgraphs(node) for inner in graph.node]
        digest = hashlib.sha256(b"\0".join(parts)).digest()
        hashes |= {name: digest + str(slot).encode() for slot, name in enumerate(node.output) if name}
    return [hashes[each.name] for each in model.graph.output]
