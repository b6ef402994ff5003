"""Inputs that say where a micro-batch's real tokens and counted labels are, and the nodes that move rows by them."""

from collections.abc import Collection

import numpy as np
from onnx import ModelProto

from ortsweep.ir.dims import BATCH_SIZE, COUNTED, TOKENS, Dim, Size, symbol
from ortsweep.ir.edit import Nodes, declare
from ortsweep.ir.sizes import sizes_tensor

# The first two number the positions of all rows of the micro-batch, one row after the other.
TOKEN_PLACES = "ortsweep/token_places"
COUNTED_PLACES = "ortsweep/counted_places"
TEXT_STARTS = "ortsweep/text_starts"  # among the tokens, and then their number

_SIZES = {TOKEN_PLACES: symbol(TOKENS), COUNTED_PLACES: symbol(COUNTED), TEXT_STARTS: Dim((BATCH_SIZE,), 1, "starts")}


def declare_places(model: ModelProto, names: Collection[str]) -> None:
    """Makes these inputs of the graph, unless they are."""
    present = {each.name for each in model.graph.input}
    model.graph.input.extend(declare(name, np.int64, [_SIZES[name]]) for name in names if name not in present)


def places_of_tokens(texts: np.ndarray, length: int) -> dict[str, np.ndarray]:
    """Returns the inputs for texts of these lengths, each at the start of a row of `length` positions."""
    is_token = np.arange(length) < texts[:, np.newaxis]
    return {TOKEN_PLACES: np.flatnonzero(is_token), TEXT_STARTS: np.append(0, np.cumsum(texts))}


def places_of_labels(counts: np.ndarray, slots: int | None) -> dict[str, np.ndarray]:
    """Returns the input for labels of which `counts` says whether each counts. Others fill up a number of `slots`."""
    return {COUNTED_PLACES: np.argsort(~counts.ravel(), kind="stable")[: slots or max(1, np.count_nonzero(counts))]}


def spread(n: Nodes, part: str, places: str, rows: Size, dtype: np.typing.DTypeLike = np.float32) -> str:
    """Adds the nodes that put the rows of `part` at their places among so many rows of zeros."""
    shape = n.Concat(sizes_tensor([rows]), n.Shape(part, start=1), axis=0)
    return n.ScatterND(n.Expand(np.zeros((), dtype), shape), n.Unsqueeze(places, [1]), part)
