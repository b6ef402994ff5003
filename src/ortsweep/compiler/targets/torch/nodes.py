"""Nodes that only the torch executor has. `runtime/torch/operators` defines each."""

from typing import Any

from ortsweep.ir.edit import Nodes
from ortsweep.ir.program import TORCH_DOMAIN


def fused(n: Nodes, name: str, outputs: int, *inputs: object, **attributes: Any) -> list[str]:
    """Adds a node of the torch executor's own operator `name`, and returns the names of its outputs."""
    return n.several(name, outputs, *inputs, domain=TORCH_DOMAIN, **attributes)
