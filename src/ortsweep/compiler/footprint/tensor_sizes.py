"""The bytes of every tensor in a graph that is ready to run.

The gradient graph declares its tensors. ONNX infers most of those that later passes have added, and the rest, such as
the results of fused operators, follow from their inputs.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, shape_inference

from ortsweep.ir.dims import BATCH_SIZE, Dim, elements_per_sample, size_of
from ortsweep.ir.edit import attribute, subgraphs
from ortsweep.ir.program import RANKS_DOMAIN
from ortsweep.ir.sizes import bind

_TESTS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf", "Not", "And", "Or", "Xor")
_OF_NO_SIZE = ("Shape", "Size", "ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin")
_LIKE_THE_FIRST_INPUT = ("Gather", "Reshape", "Slice", "Transpose", "Squeeze", "Unsqueeze", "FusedAttention")
_PRIME = 10_007
_MOST_AXES = 16  # a longer constant is no shape
_BYTES: dict[int, int] = {TensorProto.BFLOAT16: 2, TensorProto.UNDEFINED: 4}


class Size(NamedTuple):
    """A tensor's type, and its number of elements: for each sample if it has the batch among its axes."""

    element_type: int
    elements: int
    grows: bool

    def line(self) -> tuple[int, int]:
        """Returns its bytes that do not depend on the batch, and those for each sample."""
        width = _BYTES.get(self.element_type) or helper.tensor_dtype_to_np_dtype(self.element_type).itemsize
        return (0, width * self.elements) if self.grows else (width * self.elements, 0)


NOTHING = Size(TensorProto.INT64, 0, False)


def tensor_sizes(model: ModelProto) -> dict[str, Size]:
    """Returns the size of each input, constant and result of the graph."""
    graph = model.graph
    sizes = _declared([*graph.value_info, *graph.input, *graph.output])
    sizes |= {each.name: Size(each.data_type, math.prod(each.dims), False) for each in graph.initializer}
    undeclared = [node for node in graph.node if any(name and name not in sizes for name in node.output)]
    sizes = _inferred(model, undeclared) | sizes
    for node in undeclared:
        for slot, name in enumerate(node.output):
            if name and name not in sizes:
                sizes[name] = _result(node, slot, sizes)
    return sizes


def _inferred(model: ModelProto, nodes: Sequence[NodeProto]) -> dict[str, Size]:
    """Infers shapes in a graph of only these nodes. Its batch size is a prime, by which a size shows that it grows."""
    nodes = [helper.make_node("Identity", x.input, x.output) if x.domain == RANKS_DOMAIN else x for x in nodes]
    graph, standard = model.graph, [node for node in nodes if not node.domain and not subgraphs(node)]
    wanted = {name for node in standard for name in node.input}
    declared = {each.name: each for each in [*graph.value_info, *graph.input, *graph.output] if each.name in wanted}
    constants = [each for each in graph.initializer if each.name in wanted and math.prod(each.dims) <= _MOST_AXES]
    declared |= {
        each.name: helper.make_tensor_value_info(each.name, each.data_type, each.dims)
        for each in graph.initializer
        if each.name in wanted
    }
    made = {name for node in standard for name in node.output}
    inputs = [each for name, each in declared.items() if name not in made]
    part = helper.make_model(
        helper.make_graph(standard, "part", inputs, [], constants), opset_imports=model.opset_import
    )
    bind(part, {BATCH_SIZE: _PRIME})
    sizes = {}
    for each in shape_inference.infer_shapes(part, data_prop=True).graph.value_info:
        tensor = each.type.tensor_type
        if tensor.HasField("shape") and all(axis.HasField("dim_value") for axis in tensor.shape.dim):
            elements = math.prod(axis.dim_value for axis in tensor.shape.dim)
            grows = elements % _PRIME == 0
            sizes[each.name] = Size(tensor.elem_type, elements // _PRIME if grows else elements, grows)
    return sizes


def _declared(declarations: Iterable[ValueInfoProto]) -> dict[str, Size]:
    sizes, known = {}, dict[bytes, Size]()
    for each in declarations:
        tensor = each.type.tensor_type
        if tensor.HasField("shape"):
            if (key := tensor.SerializeToString()) not in known:  # layers repeat a few shapes
                shape = list(map(size_of, tensor.shape.dim))
                elements = elements_per_sample(tuple(shape))
                known[key] = Size(tensor.elem_type, elements, any(isinstance(size, Dim) for size in shape))
            sizes[each.name] = known[key]
    return sizes


def _result(node: NodeProto, slot: int, sizes: Mapping[str, Size]) -> Size:
    operator, name = node.op_type, node.output[slot]
    if operator == "Constant":
        value = node.attribute[0].t
        return Size(value.data_type, math.prod(value.dims), False)
    operands = [sizes[each] for each in node.input if each in sizes] or [NOTHING]
    largest = max(operands, key=lambda size: (size.grows, size.elements))
    element_type = operands[-1 if operator == "Where" else 0].element_type
    if operator == "Cast":
        element_type = attribute(node, "to")
    elif operator in _TESTS or operator == "DropoutMask":
        element_type = TensorProto.BOOL

    # A pass that derives a tensor from another, such as its form in 16 bits, adds a word to that one's name.
    stem, _, word = name.rpartition("/")
    if word.isalpha() and (original := sizes.get(stem) or sizes.get(stem.rpartition("/")[0])):
        return original._replace(element_type=element_type)
    if operator == "DropoutMask":
        return Size(element_type, operands[0].elements, operands[1].grows)
    if operator == "FusedAttentionGrad":
        return operands[slot]
    if operator in ("MaxPool", "Pool", "ImagePool") and slot:
        return sizes[node.output[0]]._replace(element_type=TensorProto.INT64)
    if operator == "DenseCrossEntropy" and slot:
        return sizes.get(node.input[slot - 1], NOTHING)
    if slot or operator in _OF_NO_SIZE:  # further results are statistics, with a value for each row or channel
        return NOTHING._replace(element_type=element_type)
    return (operands[0] if operator in _LIKE_THE_FIRST_INPUT else largest)._replace(element_type=element_type)
