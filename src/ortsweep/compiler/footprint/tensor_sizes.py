"""The bytes of every tensor in a graph that is ready to run.

The gradient graph declares its tensors. Those that lowering and fusion have added since are worked out here.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ortsweep.ir.dims import Dim, size_of
from ortsweep.ir.edit import attribute

_TESTS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf", "Not", "And", "Or", "Xor")
_OF_NO_SIZE = ("Shape", "Size", "ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin")
_LIKE_THE_FIRST_INPUT = ("Gather", "Reshape", "Slice", "Transpose", "Squeeze", "Unsqueeze", "FusedAttention")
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
    for node in graph.node:
        for slot, name in enumerate(node.output):
            if name and name not in sizes:
                sizes[name] = _result(node, slot, sizes)
    return sizes


def _declared(declarations: Iterable[ValueInfoProto]) -> dict[str, Size]:
    sizes, known = {}, dict[bytes, Size]()
    for each in declarations:
        tensor = each.type.tensor_type
        if tensor.HasField("shape"):
            if (key := tensor.SerializeToString()) not in known:  # layers repeat a few shapes
                shape = list(map(size_of, tensor.shape.dim))
                elements = math.prod(size.factor if isinstance(size, Dim) else size for size in shape)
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
