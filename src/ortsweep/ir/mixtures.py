"""Finds mixtures of experts in a forward graph, in the dense form that `capture/experts.py` gives them."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import ModelProto, NodeProto

from ortsweep.ir.edit import attribute
from ortsweep.ir.linear_weights import LinearWeight
from ortsweep.ir.links import Links


class Mixture(NamedTuple):
    """`sum(results * sum((picks == numbers) * shares, -1), 0)`, of which only the operators have been checked."""

    total: NodeProto
    of_shares: NodeProto  # the inner sum
    results: str  # [experts, tokens, width]
    picks: str  # [tokens, k]
    numbers: str  # [experts, 1, 1]
    shares: str  # [tokens, k]


def find_mixtures(model: ModelProto) -> Iterator[Mixture]:
    """Yields them in the graph's order."""
    if not (sums := [node for node in model.graph.node if node.op_type == "ReduceSum"]):
        return
    links = Links(model)
    for total in sums:
        weighing = links.producer(total.input[0], "Mul")
        of_shares = weighing and links.producer(weighing.input[1], "ReduceSum")
        masking = of_shares and links.producer(of_shares.input[0], "Mul")
        cast = masking and links.producer(masking.input[0], "Cast")
        test = cast and links.producer(cast.input[0], "Equal")
        if weighing and of_shares and masking and test:
            yield Mixture(total, of_shares, weighing.input[0], test.input[0], test.input[1], masking.input[1])


def inner_nodes(links: Links, mixture: Mixture) -> list[NodeProto]:
    """Returns the nodes that lead to the experts' results, from where the tokens and the biases get a third axis."""
    found, waiting = dict[str, NodeProto](), [mixture.results]
    while waiting:
        node = links.producer(waiting.pop())
        if node and node.output[0] not in found and node.op_type not in ("Unsqueeze", "Shape", "Constant"):
            found[node.output[0]] = node
            waiting += node.input[: 1 if node.op_type == "MatMul" else None]
    return list(found.values())


def stack_of(links: Links, product: NodeProto) -> tuple[str, bool]:
    """Returns the experts' matrices that a MatMul reads, and whether they are [experts, outputs, inputs]."""
    turning = links.producer(product.input[1], "Transpose")
    return (
        (turning.input[0], True) if turning and attribute(turning, "perm") == [0, 2, 1] else (product.input[1], False)
    )


def expert_weights(model: ModelProto) -> dict[str, LinearWeight]:
    """Returns each stack of experts' matrices that the graph reads in one product, and nowhere else."""
    if not (mixtures := list(find_mixtures(model))):
        return {}
    links, found = Links(model), {}
    for mixture in mixtures:
        for product in (node for node in inner_nodes(links, mixture) if node.op_type == "MatMul"):
            name, has_outputs_first = stack_of(links, product)
            if all(links.only_consumer(each, "Transpose", "MatMul") for each in (name, product.input[1])):
                found[name] = LinearWeight(has_outputs_first, [product])
    return found
