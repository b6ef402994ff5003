"""Lets a graph run on frozen weights that a rank holds in 16 bits only."""

from collections.abc import Collection, Mapping, Sequence

from onnx import ModelProto, NodeProto, TensorProto, helper

from ortsweep.ir.edit import attribute, remove_unused, replace_all
from ortsweep.ir.program import half_copy


def narrow_only(frozen: Mapping[str, Sequence[int]], narrow_type: str | None) -> set[str]:
    """The weights that have no float32 copy: under mixed precision, the frozen ones with two or more axes.

    Vectors take little room, and the norms that read them compute in float32.
    """
    return {name for name, shape in frozen.items() if len(shape) > 1 and narrow_type}


def read_narrow_weights(model: ModelProto, weights: Collection[str], narrow_type: str | None) -> None:
    """Replaces the graph's inputs for `weights` by their 16-bit copies. A node that needs float32 gets them widened."""
    graph = model.graph
    if not narrow_type or not (replaced := [each for each in graph.input if each.name in weights]):
        return
    narrow, widened = getattr(TensorProto, narrow_type.upper()), list[NodeProto]()
    for each in replaced:
        graph.value_info.append(each)
        widened.append(_widening(half_copy(each.name), each.name))
        each.name, each.type.tensor_type.elem_type = half_copy(each.name), narrow

    rounded: dict[str, str] = {}
    nodes: list[NodeProto] = []
    for node in graph.node:
        node.input[:] = [rounded.get(name, name) for name in node.input]
        nodes.append(node)
        if node.op_type == "Cast" and node.input[0] in weights and attribute(node, "to") == narrow:
            rounded[node.output[0]] = half_copy(node.input[0])
        elif node.op_type in ("Gather", "Slice") and node.input[0] in weights:  # only what it takes is widened
            nodes.append(_widening(half_copy(node.output[0]), node.output[0]))
            node.input[0], node.output[0] = half_copy(node.input[0]), half_copy(node.output[0])
    replace_all(graph.node, [*widened, *nodes])
    remove_unused(model)


def _widening(source: str, result: str) -> NodeProto:
    return helper.make_node("Cast", [source], [result], to=TensorProto.FLOAT)
