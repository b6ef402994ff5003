"""Finds the linear layers that one product can compute together, such as attention's queries, keys and values."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from onnx import ModelProto, NodeProto

from ortsweep.ir.adapters import adapter_of, is_adapter
from ortsweep.ir.edit import attribute, is_plain_gemm, optional_input, reads
from ortsweep.ir.links import Links
from ortsweep.ir.program import TO_PREVIOUS, gradient_of


class Layer(NamedTuple):
    """A weight that a gradient graph multiplies by once, and its products."""

    weight: str
    forward: NodeProto
    of_input: NodeProto | None
    of_weight: NodeProto | None

    @property
    def bias(self) -> str:
        return optional_input(self.forward, 2)


def before_reshaping(links: Links, tensor: str) -> str:
    """Returns the first tensor that has the same elements in the same order."""
    while node := links.producer(tensor, "Reshape", "Identity"):
        tensor = node.input[0]
    return tensor


def find_layers(model: ModelProto, links: Links, weights: Collection[str]) -> dict[str, Layer]:
    """Returns the layer of each weight that has exactly one."""
    backward = set(map(gradient_of, weights))
    forward = {name for name in links.outputs if name not in backward and not name.startswith(TO_PREVIOUS)}
    for node in reversed(model.graph.node):
        if not forward.isdisjoint(node.output):
            forward.update(reads(node))
    layers = {}
    for name in weights:
        uses = [node for node in links.consumers(name) if node.op_type != "Shape"]
        if not 0 < len(uses) < 3 or not all(is_plain_gemm(node) and node.input[1] == name for node in uses):
            continue
        if [node.output[0] in forward for node in uses] == [True, False][: len(uses)]:
            gradient = links.producer(gradient_of(name), "Gemm")
            layers[name] = Layer(name, uses[0], uses[1] if uses[1:] else None, gradient)
    return layers


def sibling_groups(links: Links, layers: dict[str, Layer], weights: Collection[str]) -> list[list[Layer]]:
    """Groups the layers of one module that read the same tensor and train alike. Each but the adapters is in one."""
    groups = defaultdict(list)
    for name, layer in sorted(layers.items()):
        if is_adapter(name):
            continue
        # Only weights of the form [outputs, inputs] make one matrix when they lie end to end.
        stands_alone = not attribute(layer.forward, "transB") or (layer.bias and layer.bias not in weights)
        kind = bool(layer.bias), bool(layer.of_input), bool(layer.of_weight), adapter_of(name)[0] in weights
        key = name.rsplit(".", 2)[0] * (name.count(".") > 1), before_reshaping(links, layer.forward.input[0]), kind
        groups[name if stands_alone else key].append(layer)
    return list(groups.values())


def with_siblings_adjacent(model: ModelProto, weights: Collection[str], *orders: Sequence[str]) -> Iterator[list[str]]:
    """Yields each order of weights with the siblings side by side, in the place of the last of them."""
    links = Links(model)
    family_of: dict[str, Sequence[str]] = {}
    for group in sibling_groups(links, find_layers(model, links, weights), weights):
        for family in zip(*((each.weight, each.bias, *adapter_of(each.weight)) for each in group), strict=True):
            family_of |= dict.fromkeys(family, family)
    for order in orders:
        present = set(order)
        backwards = (each for name in reversed(order) for each in reversed(family_of.get(name, [name])))
        yield [name for name in dict.fromkeys(backwards) if name in present][::-1]
