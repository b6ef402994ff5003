"""What a mask's nodes say of the positions' numbers, at any length of text."""

import numpy as np

from ortsweep.ir.dims import product
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links

_SAME_NUMBERS = ("Reshape", "Unsqueeze", "Identity", "Cast", "Expand")


def number(facts: Facts, tensor: str) -> float | None:
    """Returns the value of a constant with one element."""
    value = facts[tensor].value if tensor in facts else None
    return float(value.item()) if value is not None and value.size == 1 else None


def first_position(links: Links, facts: Facts, tensor: str) -> int | None:
    """Returns the first element of a tensor that counts up by one along its only long axis."""
    if not (known := facts.get(tensor)) or known.dtype != np.int64 or product(known.shape) not in known.shape:
        return None
    if known.value is not None:
        return int(known.value.flat[0]) if (np.diff(known.value.ravel()) == 1).all() else None
    if (node := links.producer(tensor, "Range", "Add", "Sub", *_SAME_NUMBERS)) is None:
        return None
    if node.op_type == "Range":
        start = number(facts, node.input[0])
        return int(start) if start is not None and number(facts, node.input[2]) == 1 else None
    step = 0 if node.op_type in _SAME_NUMBERS else number(facts, node.input[1])
    if step is None or (start := first_position(links, facts, node.input[0])) is None:
        return None
    return start + int(-step if node.op_type == "Sub" else step)


def holds_everywhere(links: Links, facts: Facts, tensor: str) -> bool:
    """Whether it is `positions >= 0`, from which transformers starts the mask of an encoder."""
    if (node := links.producer(tensor, "GreaterOrEqual")) is None:
        return False
    first, least = first_position(links, facts, node.input[0]), number(facts, node.input[1])
    return first is not None and least is not None and first >= least
