"""What a module of this package defines, and the nodes from which it builds its kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto

from ortsweep.ir.edit import Nodes
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links, replace_writers
from ortsweep.ir.program import NATIVE_DOMAIN, TORCH_DOMAIN
from ortsweep.ir.rewrite import Op

ABSENT = np.zeros(0, np.float32)  # an operand that a native kernel does without

Fuse = Callable[[ModelProto, Facts], None]  # changes the graph, and may add to the facts


@dataclass(frozen=True)
class Fusion:
    """A pattern, with the function that replaces it for each target that has a kernel for it."""

    place: int = 100  # lower ones run first
    standard: Fuse | None = None
    native: Fuse | None = None
    torch: Fuse | None = None
    tokenwise: tuple[str, ...] = ()  # its operators that work token by token, and so need no padding


def kernel(n: Nodes, name: str, outputs: int, *inputs: object) -> list[str]:
    """Adds a node that calls the native kernel `name`, and returns the names of its outputs."""
    return n.several(name, outputs, *inputs, domain=NATIVE_DOMAIN)


def fused(n: Nodes, name: str, outputs: int, *inputs: object, **attributes: Any) -> list[str]:
    """Adds a node of the torch executor's own operator `name`, and returns the names of its outputs."""
    return n.several(name, outputs, *inputs, domain=TORCH_DOMAIN, **attributes)


def at_each(operators: list[str], fuse: Callable[[Op, Links, Nodes], list[str]]) -> Fuse:
    """`fuse` gets each node of these operators, and returns the tensors that its own nodes write from now on."""

    def everywhere(model: ModelProto, facts: Facts) -> None:
        links, n = Links(model), Nodes(f"ortsweep/{fuse.__name__.strip('_')}")
        found = (node for node in model.graph.node if node.op_type in operators)
        if replaced := [name for node in found for name in fuse(Op(node, facts), links, n)]:
            replace_writers(model, replaced, n.made)

    return everywhere


def products_of(links: Links, tensor: str) -> Iterator[tuple[str, str]]:
    """Yields the other factor and the result of each Mul that reads the tensor."""
    for node in links.consumers(tensor, "Mul"):
        yield node.input[node.input[0] == tensor], node.output[0]


def are_alike(facts: Facts, *tensors: str) -> bool:
    """Whether all are float32, and of one shape."""
    known = [facts[name] for name in tensors if name in facts and facts[name].dtype == np.float32]
    return len(known) == len(tensors) and len({each.shape for each in known}) == 1
