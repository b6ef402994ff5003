"""Finds the weights of linear layers in a forward graph, and the places where each is applied."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.ir.edit import attribute, reads
from ortsweep.ir.exported import stops_gradient
from ortsweep.ir.facts import dependents
from ortsweep.ir.links import Links

_PRODUCTS = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "LSTM", "GRU", "RNN")


class LinearWeight(NamedTuple):
    """A matrix that the graph reads only to multiply some features by it."""

    has_outputs_first: bool  # as torch's Linear has. GPT-2's Conv1D is [inputs, outputs]
    products: list[NodeProto]  # each a MatMul or a Gemm, whose first input is the features


def linear_weight(links: Links, name: str) -> LinearWeight | str:
    """Returns the layers that a matrix is the weight of, or else says what other use the graph makes of it."""
    products, orientations = [], set()
    for node, operand, is_transposed in _readers(links, name, is_transposed=False):
        is_plain = not attribute(node, "transA") and attribute(node, "alpha", 1) == 1
        if node.op_type not in ("MatMul", "Gemm"):
            return f"a {node.op_type} reads it"
        if not is_plain or [slot for slot, each in enumerate(node.input) if each == operand] != [1]:
            return f"a {node.op_type} reads it in another way than as `x @ weight`"
        products.append(node)
        orientations.add(is_transposed != bool(attribute(node, "transB")))
    if len(orientations) > 1:
        return "it is applied both as it is and transposed"
    return LinearWeight(any(orientations), products)


def uses_of_table(links: Links, name: str) -> list[NodeProto] | None:
    """Returns the lookups in a table of tokens, and the products that score them. None if it has another use."""
    uses = []
    for node, operand, is_transposed in _readers(links, name, is_transposed=False):
        slots = [slot for slot, each in enumerate(node.input) if each == operand]
        is_lookup = node.op_type == "Gather" and slots == [0] and not (is_transposed or attribute(node, "axis"))
        is_plain = (
            node.op_type in ("MatMul", "Gemm") and not attribute(node, "transA") and attribute(node, "alpha", 1) == 1
        )
        if not (is_lookup or (is_plain and slots == [1] and is_transposed != bool(attribute(node, "transB")))):
            return None
        uses.append(node)
    return uses


def _readers(links: Links, tensor: str, is_transposed: bool) -> Iterator[tuple[NodeProto, str, bool]]:
    """Yields each node that reads the tensor's values, the name under which it does, and whether that is transposed."""
    for node in links.consumers(tensor):
        if _keeps_values(node) and node.output[0] not in links.outputs:
            turns = node.op_type == "Transpose" and attribute(node, "perm", [1, 0]) == [1, 0]
            yield from _readers(links, node.output[0], is_transposed != turns)
        elif node.op_type not in ("Shape", "Size"):
            yield node, tensor, is_transposed


def _keeps_values(node: NodeProto) -> bool:
    if node.op_type == "Cast":
        return bool(attribute(node, "to") == TensorProto.FLOAT)
    return node.op_type in ("Transpose", "Identity") and not stops_gradient(node)


def weight_behind(links: Links, operand: str) -> str:
    """Returns the tensor of which a product's operand is another name, or the transpose."""
    while (node := links.producer(operand)) and _keeps_values(node):
        operand = node.input[0]
    return operand


def last_layers(model: ModelProto, layers: Mapping[str, LinearWeight], matrices: Collection[str]) -> set[str]:
    """Returns those of `layers` whose results go through no further product with any of the weights in `matrices`."""
    of_weights = dependents(model, matrices) - dependents(model, [each.name for each in model.graph.input])
    before_a_layer = set[str]()
    for node in reversed(model.graph.node):
        is_layer = node.op_type in _PRODUCTS and not of_weights.isdisjoint(node.input)
        if is_layer or not before_a_layer.isdisjoint(node.output):
            before_a_layer.update(reads(node))
    results = {name: [node.output[0] for node in each.products] for name, each in layers.items()}
    return {name for name in layers if before_a_layer.isdisjoint(results[name])}
