"""Hashes a graph by what it computes, whatever the order of its nodes and the names of the tensors between them."""

import hashlib
from collections.abc import Iterator, Mapping

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto

from ortsweep.ir.edit import reads
from ortsweep.ir.exported import stops_gradient
from ortsweep.ir.facts import RANDOM_OPERATORS
from ortsweep.ir.hollow import reference_of, values_of
from ortsweep.store.tensor_digests import digests_of_tensors


def fingerprint(graph: GraphProto, as_in_evaluation: bool = False, with_stops: bool = False) -> list[bytes]:
    """Returns a hash of how each output is computed from the inputs and initializers, which count by their names.

    With `as_in_evaluation`, that of the graph without dropout, and with BatchNorm on its running statistics.
    With `with_stops`, each `detach()` counts too.
    """
    given = {each.name: each.name.encode() for each in [*graph.input, *graph.initializer]}
    return _of_outputs(graph, given, as_in_evaluation, with_stops)


def hash_of_tensor(tensor: TensorProto) -> bytes:
    """Hashes its type, shape and values, wherever they are stored."""
    return hashlib.sha256(f"{tensor.data_type} {[*tensor.dims]} {digest_of_values(tensor)}".encode()).digest()


def digest_of_values(tensor: TensorProto) -> str:
    """Returns the SHA-256 of its bytes. For a reference to fewer bits it is that of those, after their type."""
    if not (stored := reference_of(tensor)):
        values = values_of(tensor)
        content = repr(values.tolist()).encode() if values.dtype == object else values.reshape(-1).view(np.uint8).data
        return hashlib.sha256(content).hexdigest()
    parts = [digests_of_tensors(file)[name] for file, name in stored.parts()]
    digest = hashlib.sha256("".join(parts).encode()).hexdigest() if parts[1:] else parts[0]
    return digest if stored.kind == "float32" else f"{stored.kind}:{digest}"


def _of_outputs(
    graph: GraphProto, given: Mapping[str, bytes], as_in_evaluation: bool, with_stops: bool, depth: int = 0
) -> list[bytes]:
    hashes, draws = {"": b"", **given}, 0

    def of_attribute(each: AttributeProto) -> bytes:
        if each.HasField("g"):
            inner = {x.name: f"input {depth} {slot}".encode() for slot, x in enumerate(each.g.input)}
            inner |= {x.name: hash_of_tensor(x) for x in each.g.initializer}
            outputs = _of_outputs(each.g, hashes | inner, as_in_evaluation, with_stops, depth + 1)
            return b"".join([each.name.encode(), *outputs])
        return each.name.encode() + hash_of_tensor(each.t) if each.HasField("t") else each.SerializeToString()

    for node in _from_the_outputs(graph):
        is_copy = node.op_type == "Identity" and not (with_stops and stops_gradient(node))
        if is_copy or (node.op_type == "Dropout" and as_in_evaluation):
            hashes |= dict.fromkeys(node.output, hashes[node.input[0]])
            continue
        attributes = sorted(node.attribute, key=lambda each: each.name)
        if node.op_type == "BatchNormalization" and (as_in_evaluation or len(node.output) == 1):
            attributes = [each for each in attributes if each.name == "epsilon"]
        parts = [f"{node.domain}.{node.op_type}".encode(), *(hashes.get(name, b"") for name in node.input)]
        if node.op_type in (*RANDOM_OPERATORS, "Dropout"):  # two draws differ, even from the same input
            parts.append(str(draws := draws + 1).encode())
        parts += [f"of {len(node.output)}".encode()] * (node.op_type == "Split")
        digest = hashlib.sha256(b"\0".join([*parts, *map(of_attribute, attributes)])).digest()
        hashes |= {name: digest + str(slot).encode() for slot, name in enumerate(node.output) if name}
    return [hashes.get(each.name, b"") for each in graph.output]


def _from_the_outputs(graph: GraphProto) -> Iterator[NodeProto]:
    """Yields each node that counts after those that it reads, in an order that only the connections decide."""
    unvisited = {name: node for node in graph.node for name in node.output if name}
    stack: list[tuple[NodeProto | None, Iterator[str]]] = [(None, (each.name for each in graph.output))]
    while stack:
        if node := next((unvisited[name] for name in stack[-1][1] if name in unvisited), None):
            for name in node.output:
                unvisited.pop(name, None)
            stack.append((node, reads(node)))
        elif finished := stack.pop()[0]:
            yield finished
