"""Nodes that only the torch executor has. `runtime/torch/operators` defines each."""

from typing import Any

from ortsweep.ir.edit import Nodes
from ortsweep.ir.program import TORCH_DOMAIN


def fused(n: Nodes, name: str, outputs: int, *inputs: object, **attributes: Any) -> list[str]:
    return n.several(name, outputs, *inputs, domain=TORCH_DOMAIN, **attributes)
