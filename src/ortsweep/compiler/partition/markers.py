"""Places in the forward graph at which ranks communicate, found again after differentiation.

A marker is a division by an input of its own. So is its gradient, and no optimization can remove either, whereas a
product would be merged with a reciprocal before it. So the gradient builder needs to know nothing of ranks.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np
from onnx import ModelProto

from ortsweep.ir.edit import Nodes, declare, replace_all
from ortsweep.ir.program import RANKS_DOMAIN
from ortsweep.ir.rewrite import Op, apply_rewrites

PREFIX = "ortsweep/marker/"
INTO_BLOCK = f"{PREFIX}into_block"  # all ranks read the same tensor, so their gradients of it are summed
OUT_OF_BLOCK = f"{PREFIX}out_of_block"  # each rank has a term of the result
STAND_IN = "ortsweep/stand_in/"  # begins the names of tensors that are replaced together, and so stay in one stage

# Takes the marked tensor, and whether it is a gradient.
Meaning = Callable[[Nodes, str, bool], str]


def _summed(when_gradient: bool) -> Meaning:
    return lambda n, x, is_gradient: (
        n.AllReduce(x, domain=RANKS_DOMAIN) if is_gradient == when_gradient else n.Identity(x)
    )


OF_BLOCKS = {INTO_BLOCK: _summed(True), OUT_OF_BLOCK: _summed(False)}


def declare_markers(model: ModelProto) -> dict[str, np.ndarray]:
    """Makes the markers inputs of the graph. Returns the values with which it computes what it did without them."""
    names = dict.fromkeys(name for node in model.graph.node for name in node.input if name.startswith(PREFIX))
    known = {each.name for each in model.graph.input}
    model.graph.input.extend(declare(name, np.float32, []) for name in names if name not in known)
    return {name: np.ones((), np.float32) for name in names}


def resolve_markers(gradients: ModelProto, forward_tensors: Collection[str], meanings: Mapping[str, Meaning]) -> None:
    """Replaces each marker in a gradient graph, forwards and backwards, by the nodes that it stands for."""

    def resolved(op: Op, n: Nodes) -> str | None:
        meaning = meanings.get(op.inputs[1])
        return meaning(n, op.x, op.node.output[0] not in forward_tensors) if meaning else None

    apply_rewrites(gradients, {"Div": resolved}, {})
    replace_all(gradients.graph.input, (each for each in gradients.graph.input if each.name not in meanings))
    left = [node.name for node in gradients.graph.node if meanings.keys() & set(node.input)]
    assert not left, f"the gradient builder changed the markers in {left}"
