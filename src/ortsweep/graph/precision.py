"""Mixed precision, as a pass over the forward and backward graph together.

Matrix products and convolutions run in the narrow type, and so do the cheap operators that follow them. Everything
else stays float32: the loss, normalization, softmax, reductions, and the sums of gradients.
"""

from collections.abc import Collection

from onnx import ModelProto, NodeProto, TensorProto, helper

from ortsweep.graph.edit import Nodes, producers, remove_unused, replace_all
from ortsweep.graph.program import half_copy

NARROW_TYPES = {"float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}

_PRODUCTS = ("MatMul", "Gemm", "FusedMatMul")
_CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvGrad")  # ONNX has them in bfloat16 only from opset 22
_LAYOUT = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Identity")
_ELEMENTWISE = ("Add", "Concat", "Relu", "Gelu", "Tanh", "Sigmoid")


def narrow(model: ModelProto, dtype: str, weights: Collection[str]) -> set[str]:
    """Gives the graph real operators of this type, which read the weights' half copies. Returns the narrow tensors."""
    return _Narrowing(model, dtype, weights).run()


class _Narrowing:
    def __init__(self, model: ModelProto, dtype: str, weights: Collection[str]) -> None:
        self._model, self._type, self._weights = model, NARROW_TYPES[dtype], weights
        self._always = _PRODUCTS + (_CONVOLUTIONS if dtype == "float16" else ())
        self._producers = producers(model)
        self._nodes = Nodes("ortsweep/precision")
        self._twins: dict[str, str] = {}  # each tensor's narrow form
        self._born_narrow: set[str] = set()

    def run(self) -> set[str]:
        graph = self._model.graph
        for node in graph.node:
            if self._runs_narrow(node):
                self._add_twin(node)
                # Readers that need float32 find the old name. Casts that nobody reads are removed below.
                for name in filter(None, node.output):
                    self._nodes.Cast(self._twins[name], to=TensorProto.FLOAT, output=name)
                    self._born_narrow.add(name)
            else:
                self._nodes.made.append(node)
                if node.op_type in ("Shape", "Size") and node.input[0] in self._born_narrow:
                    node.input[0] = self._twins[node.input[0]]
        replace_all(graph.node, self._nodes.made)
        for each in [each for each in graph.input if each.name in self._twins and each.name in self._weights]:
            shape = [size.dim_value for size in each.type.tensor_type.shape.dim]
            graph.input.append(helper.make_tensor_value_info(half_copy(each.name), self._type, shape))
        remove_unused(self._model)
        return set(self._twins.values())

    def _runs_narrow(self, node: NodeProto) -> bool:
        if node.op_type in self._always:
            return True
        data = node.input[:1] if node.op_type in _LAYOUT else node.input if node.op_type in _ELEMENTWISE else []
        narrow_already = [name in self._born_narrow for name in data]
        is_bias = [node.op_type == "Add" and name in self._weights for name in data]
        return any(narrow_already) and all(map(max, narrow_already, is_bias))

    def _add_twin(self, node: NodeProto) -> None:
        twin = NodeProto()
        twin.CopyFrom(node)
        twin.name = f"{node.name or node.output[0]}/narrow"
        for slot, name in enumerate(node.input[:1] if node.op_type in _LAYOUT else node.input):
            twin.input[slot] = name and self._twin_of(name)
        for slot, name in enumerate(node.output):
            if name:
                twin.output[slot] = self._twins[name] = f"{name}/narrow"
        self._nodes.made.append(twin)

    def _twin_of(self, name: str) -> str:
        if name not in self._twins:
            if name in self._weights:
                self._twins[name] = half_copy(name)
            elif self._is_view_of_weight(name):
                self._add_twin(self._producers[name])
            else:
                self._twins[name] = self._nodes.Cast(name, to=self._type)
        return self._twins[name]

    def _is_view_of_weight(self, name: str) -> bool:
        node = self._producers.get(name)
        if node is None or node.op_type not in _LAYOUT:
            return False
        return node.input[0] in self._weights or self._is_view_of_weight(node.input[0])


def compute_in_float32(model: ModelProto, dtype: str, narrow_tensors: Collection[str]) -> None:
    """For the CPU, which lacks the kernels: each narrow operator computes in float32, and its result is rounded.

    The tensors stay narrow, so rounding and overflow happen where they do on a GPU.
    """
    nodes = Nodes("ortsweep/rehearsal")
    for node in model.graph.node:
        rounded = []
        if node.op_type not in ("Cast", "Shape", "Size"):
            for slot, name in enumerate(node.input):
                if name in narrow_tensors:
                    node.input[slot] = nodes.Cast(name, to=TensorProto.FLOAT)
            rounded = [name for name in node.output if name in narrow_tensors]
            replace_all(node.output, (f"{name}/unrounded" if name in rounded else name for name in node.output))
        nodes.made.append(node)
        for name in rounded:
            nodes.Cast(f"{name}/unrounded", to=NARROW_TYPES[dtype], output=name)
    replace_all(model.graph.node, nodes.made)
