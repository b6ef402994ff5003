"""The operators with which a mixture runs only its chosen experts. Each target gives them a form of its own.

A token has k *picks*, each for one expert. A tensor of picks has the shape [tokens, k, width], so that it follows the
tokens as any other does. But its tokens * k rows are sorted by expert, and stand in the tokens' order within each.

Route(index, x) -> tokens, order, places, chosen, ends
    `index` has each token's experts. For each sorted row, `tokens`, `order` and `chosen` have its token, its pick and
    its expert. `places` has each pick's row, and `ends` where each expert's rows end. `x` is not read: it makes the
    node an activation's reader, also where the model routes by the token's number alone.
Dispatch(x, tokens, places)                 gives each row its token's features
Combine(rows, places, tokens)               sums each token's rows
Reorder(x, order, inverse)                  permutes the rows
ExpertProduct(x, weights, ends, chosen)     multiplies each row by its expert's matrix, or with `transB` its transpose
ExpertWeightGrad(a, b, ends)                is a^T b over each expert's rows
"""

from collections.abc import Sequence

from onnx import ModelProto, NodeProto

from ortsweep.ir.edit import attribute

EXPERTS_DOMAIN = "ortsweep.experts"
ROUTED_KEY = "ortsweep.routes_experts"  # in the metadata of a graph that has had these operators
MOVES = ("Dispatch", "Combine", "Reorder")
PRODUCTS = ("ExpertProduct", "ExpertWeightGrad")


def is_routed(model: ModelProto) -> bool:
    """Whether the graph has any of these operators."""
    return any(node.domain == EXPERTS_DOMAIN for node in model.graph.node)


def result_shapes(node: NodeProto, shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Returns those of a forward node whose inputs have these shapes. Only Route's results are not float32."""
    x, other = shapes[:2]
    match node.op_type:
        case "Route":
            return [x, x, x, x, (attribute(node, "experts"),)]
        case "Dispatch":
            return [(*other, x[1])]
        case "Combine":
            return [(x[0], x[2])]
        case "ExpertProduct":
            return [(*x[:2], other[2 - attribute(node, "transB")])]
    return [x]
