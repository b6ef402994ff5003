"""Inputs that say where a micro-batch's real tokens and counted labels are, and the nodes that move rows by them."""

from collections.abc import Collection

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.ir.dims import BATCH_SIZE, COUNTED, TOKENS, Dim, Size, symbol
from ortsweep.ir.edit import Nodes, declare
from ortsweep.ir.links import Links
from ortsweep.ir.sizes import sizes_tensor

# The first two number the positions of all rows of the micro-batch, one row after the other.
TOKEN_PLACES = "ortsweep/token_places"
COUNTED_PLACES = "ortsweep/counted_places"
COUNTED_TOKENS = "ortsweep/counted_tokens"  # the same labels, numbered among the tokens
TEXT_STARTS = "ortsweep/text_starts"  # among the tokens, and then their number

_SIZES = dict.fromkeys((COUNTED_PLACES, COUNTED_TOKENS), symbol(COUNTED))
_SIZES |= {TOKEN_PLACES: symbol(TOKENS), TEXT_STARTS: Dim((BATCH_SIZE,), 1, "starts")}


def declare_places(model: ModelProto, names: Collection[str]) -> None:
    """Makes these inputs of the graph, unless they are."""
    present = {each.name for each in model.graph.input}
    model.graph.input.extend(declare(name, np.int64, [_SIZES[name]]) for name in names if name not in present)


def places_of_tokens(texts: np.ndarray, length: int, slots: int = 0, most_filling: int = 0) -> dict[str, np.ndarray]:
    """Returns the inputs for texts of these lengths, each at the start of a row of `length` positions.

    Padding fills up a number of `slots`. It counts as further texts, and there are always enough for `most_filling`.
    """
    is_token = np.arange(length) < texts[:, np.newaxis]
    places = np.argsort(~is_token.ravel(), kind="stable")[: slots or texts.sum()]
    ends = np.append(np.cumsum(texts), texts.sum() + length + np.arange(0, most_filling, length))
    return {TOKEN_PLACES: places, TEXT_STARTS: np.append(0, ends.clip(max=len(places)))}


def places_of_labels(counts: np.ndarray, slots: int | None, tokens: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Returns the input for labels of which `counts` says whether each counts. Others fill up a number of `slots`.

    With the places of the `tokens`, all are among those.
    """
    flat = counts.ravel() if tokens is None else counts.ravel()[tokens]
    chosen = np.argsort(~flat, kind="stable")[: slots or max(1, np.count_nonzero(flat))]
    return {COUNTED_PLACES: chosen} if tokens is None else {COUNTED_PLACES: tokens[chosen], COUNTED_TOKENS: chosen}


def spread(n: Nodes, part: str, places: str, rows: Size, dtype: np.typing.DTypeLike = np.float32) -> str:
    """Adds the nodes that put the rows of `part` at their places among so many rows of zeros."""
    shape = n.Concat(sizes_tensor([rows]), n.Shape(part, start=1), axis=0)
    return n.ScatterND(n.Expand(np.zeros((), dtype), shape), n.Unsqueeze(places, [1]), part)


def spreading(links: Links, node: NodeProto) -> tuple[str, str] | None:
    """If `spread` has made the node, returns its places, and the tensor that holds its number of rows."""
    column = links.producer(node.input[1], "Unsqueeze") if node.op_type == "ScatterND" else None
    zeros = column and column.input[0] in _SIZES and links.producer(node.input[0], "Expand")
    shape = zeros and links.producer(zeros.input[1], "Concat")
    return (column.input[0], shape.input[0]) if column and shape else None
