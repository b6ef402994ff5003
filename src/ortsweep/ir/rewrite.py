"""Rewrites: small functions, one for each operator, that build a node's replacement."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.errors import UserError
from ortsweep.ir.dims import Dim, Shape, Size, fixed_sizes, is_fixed
from ortsweep.ir.edit import Nodes, arrange, attribute, label, optional_input
from ortsweep.ir.facts import Facts
from ortsweep.ir.sizes import are_at_hand, provide_sizes, sizes_tensor


class Op:
    """The node that a rewrite replaces, and what is known of its tensors."""

    def __init__(self, node: NodeProto, facts: Facts) -> None:
        self.node, self.facts = node, facts
        self.type: str = node.op_type
        self.inputs: list[str] = list(node.input)
        self.x = self.input(0)

    def input(self, slot: int) -> str:
        return optional_input(self.node, slot)

    def wants(self, output_slot: int) -> bool:
        return output_slot < len(self.node.output) and bool(self.node.output[output_slot])

    def get(self, name: str, default: Any = None) -> Any:
        value = attribute(self.node, name, default)
        return value.decode() if isinstance(value, bytes) else value

    def real(self, name: str, default: float) -> np.float32:
        return np.float32(self.get(name, default))

    @property
    def attributes(self) -> dict[str, Any]:
        return {each.name: self.get(each.name) for each in self.node.attribute}

    def shape(self, slot: int = 0) -> Shape:
        return self.facts[self.inputs[slot]].shape

    @property
    def output_shape(self) -> Shape:
        return self.facts[self.node.output[0]].shape

    def fixed(self, sizes: Sequence[Size]) -> list[int]:
        """Returns the sizes as numbers. None of them may vary."""
        if not is_fixed(sizes):
            raise self.unsupported("works along an axis whose size depends on the batch or on a text's length")
        return fixed_sizes(sizes)

    def axis(self, default: int = 0, slot: int = 0) -> int:
        return int(self.get("axis", default)) % len(self.shape(slot))

    def constant(self, slot: int) -> np.ndarray | None:
        """Returns the value of an input, or None if it is absent or not constant."""
        fact = self.facts.get(self.input(slot))
        return None if fact is None else fact.value

    def is_constant(self, slot: int, values: Sequence[int]) -> bool:
        return (found := self.constant(slot)) is not None and found.tolist() == list(values)

    def required_constant(self, slot: int) -> np.ndarray:
        if (value := self.constant(slot)) is None:
            raise self.unsupported(f"needs a constant as its input {slot}")
        return value

    def unsupported(self, what: str) -> UserError:
        return UserError(
            f"No gradient flows through {label(self.node)}: it {what}. "
            "Change that part of the model, or freeze the weights before it with `weights_not_to_train`."
        )


# Returns the tensors that replace the node's outputs, or None to leave it.
Rewrite = Callable[[Op, Nodes], str | Sequence[str | None] | None]


class Rewrites(dict[str, Rewrite]):
    """The rewrite for each operator type. Register one with the decorator `of`."""

    def of(self, *operators: str) -> Callable[[Rewrite], Rewrite]:
        def register(rewrite: Rewrite) -> Rewrite:
            self.update(dict.fromkeys(operators, rewrite))
            return rewrite

        return register


def apply_rewrites(
    model: ModelProto, rewrites: dict[str, Rewrite], facts: Facts, only: Collection[str] | None = None
) -> bool:
    """Replaces each node by what its operator's rewrite builds, and returns whether any was replaced.

    With `only`, it considers just the nodes with those first outputs.
    """
    result: list[NodeProto] = []
    changed = False
    graph = model.graph
    if not any(node.op_type in rewrites for node in graph.node):
        return False
    names = [*(name for node in graph.node for name in node.output[:]), *(each.name for each in graph.initializer)]
    taken = {name.rpartition("/")[0] for name in [*names, *(each.name for each in graph.value_info)]}
    for node in graph.node:
        if node.op_type not in rewrites or (only is not None and not any(name in only for name in node.output)):
            result.append(node)
            continue
        prefix = f"{next(filter(None, node.output))}/{node.op_type}"
        while prefix in taken:  # by an earlier pass over the same node
            prefix += "_"
        nodes = Nodes(prefix)
        if (made := rewrites[node.op_type](Op(node, facts), nodes)) is None:
            result.append(node)
            continue
        changed = True
        for old, new in zip(node.output, [made] if isinstance(made, str) else made, strict=False):
            if old and new:
                nodes.rename(new, old)
        result += nodes.made
    if changed:
        arrange(model, result)
        provide_sizes(model)
    return changed


def reshaped(n: Nodes, x: str, shape: Sequence[Size]) -> str:
    """Adds a Reshape of `x` to `shape`. Outside a rewrite, call `provide_sizes` afterwards."""
    if sum(isinstance(size, Dim) for size in shape) > 1:
        if not are_at_hand(shape):
            raise UserError(f"The shape {list(shape)} varies irregularly. Keep the sizes of the model's tensors fixed.")
        return n.Reshape(x, sizes_tensor(shape))
    return n.Reshape(x, np.array([size if isinstance(size, int) else -1 for size in shape], np.int64))


def like(n: Nodes, x: str, other: str) -> str:
    """Adds the nodes that give `x` the shape of `other`."""
    return n.Reshape(x, n.Shape(other))
