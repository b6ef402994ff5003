"""Lets one product read several weights, or write their gradients, where those lie end to end in memory."""

from collections.abc import Mapping, Sequence

from onnx import ModelProto, NodeProto, ValueInfoProto
from torch import Tensor

from ortsweep.ir.edit import attribute, remove_unused, replace_all
from ortsweep.ir.links import Links


def join_adjacent(model: ModelProto, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Makes the graph use further buffers, each of which spans several of the others, and returns them."""
    graph, links, spanning, dropped = model.graph, Links(model), dict[str, Tensor](), set[str]()
    for node in graph.node:
        if node.op_type == "Joined" and attribute(node, "axis") == 0:
            if (whole := _spanning(node.input, buffers)) is not None:
                spanning[node.output[0]] = whole
                dropped.add(node.output[0])
        elif node.op_type == "Parts" and not attribute(node, "diagonal"):
            product = links.producer(node.input[0], "Gemm")
            names, additions = zip(*(_written(links, name, buffers) for name in node.output), strict=True)
            if product and len(set(additions)) == 1 and (whole := _spanning(names, buffers)) is not None:
                spanning[result := product.output[0]] = whole
                if additions[0]:
                    product.input.append(f"{result}/so_far")
                    spanning[product.input[2]] = whole
                replace_all(graph.output, (each for each in graph.output if each.name not in names))
                graph.output.append(ValueInfoProto(name=result))
    if spanning:
        replace_all(graph.node, (node for node in graph.node if dropped.isdisjoint(node.output)))
        remove_unused(model)
    return spanning


def _written(links: Links, name: str, buffers: Mapping[str, Tensor]) -> tuple[str, bool]:
    """The output that is all that becomes of a tensor, and whether the tensor is added to what is there."""
    node: NodeProto | None
    while node := links.only_consumer(name, "Identity"):
        name = node.output[0]
    node = links.only_consumer(name, "Add")
    if node and node.input[0] in buffers and buffers[node.input[0]] is buffers.get(node.output[0]):
        return node.output[0], True
    return name if name in links.outputs and not links.consumers(name) else "", False


def _spanning(names: Sequence[str], buffers: Mapping[str, Tensor]) -> Tensor | None:
    if not all(name in buffers for name in names):
        return None
    first, end = buffers[names[0]], buffers[names[0]].storage_offset()
    for part in map(buffers.__getitem__, names):
        if (
            part.untyped_storage() is not first.untyped_storage()
            or part.storage_offset() != end
            or not part.is_contiguous()
        ):
            return None
        end += part.numel()
    return first.as_strided([end - first.storage_offset()], [1]).view(-1, *first.shape[1:])
