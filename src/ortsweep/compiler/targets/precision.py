"""Mixed precision, as a pass over the forward and backward graph together.

Matrix products and convolutions run in the narrow type, and so do the cheap operators that follow them. Everything
else stays float32: the loss, normalization, softmax, reductions, and the sums of gradients.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, helper

from ortsweep.ir.edit import Nodes, optional_input, producers, remove_unused, replace_all
from ortsweep.ir.loss_function import FUNCTION_SCOPE
from ortsweep.ir.program import half_copy

NARROW_TYPES = {"float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}

PRODUCTS = ("MatMul", "Gemm", "FusedMatMul")
CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvGrad")
ELEMENTWISE = ("Add", "Concat", "Relu", "Gelu", "Tanh", "Sigmoid")
_LAYOUT = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Identity")


class Policy(NamedTuple):
    """Which operators are narrow. Those that only rearrange elements always follow their input."""

    always: Collection[str]
    following: Collection[str]  # if their operands are narrow already
    operands: Mapping[str, Sequence[int]] = {}  # where not all inputs are narrow then
    results: Mapping[str, Sequence[int]] = {}  # likewise
    cast_before: Collection[str] = ()  # if their result is needed narrow, their input is cast in its place


def narrow(model: ModelProto, dtype: str, weights: Collection[str]) -> set[str]:
    """Gives the graph real operators of this type, which read the weights' half copies. Returns the narrow tensors."""
    # ONNX has convolutions in bfloat16 only from opset 22.
    policy = Policy(PRODUCTS + (CONVOLUTIONS if dtype == "float16" else ()), ELEMENTWISE)
    return set(Narrowing(model, dtype, weights, policy).run().values())


class Narrowing:
    """Makes the nodes that a policy names compute in 16 bits, and adds the casts around them."""

    def __init__(self, model: ModelProto, dtype: str, weights: Collection[str], policy: Policy) -> None:
        self._model, self._type, self._weights, self._policy = model, NARROW_TYPES[dtype], weights, policy
        self._producers = producers(model)
        self._nodes = Nodes("ortsweep/precision")
        self._twins: dict[str, str] = {}
        self._born_narrow: set[str] = set()

    def run(self) -> dict[str, str]:
        """Returns the narrow form of each tensor that has one."""
        graph = self._model.graph
        for node in graph.node:
            if self._runs_narrow(node):
                # Readers that need float32 find the old name. Casts that nobody reads are removed below.
                for name in self._add_twin(node):
                    self._nodes.Cast(self._twins[name], to=TensorProto.FLOAT, output=name)
                    self._born_narrow.add(name)
            else:
                self._nodes.made.append(node)
                if node.op_type in ("Shape", "Size") and node.input[0] in self._born_narrow:
                    node.input[0] = self._twins[node.input[0]]
        replace_all(graph.node, self._nodes.made)
        for each in [each for each in graph.input if each.name in self._twins and each.name in self._weights]:
            shape = [size.dim_param or size.dim_value for size in each.type.tensor_type.shape.dim]
            graph.input.append(helper.make_tensor_value_info(half_copy(each.name), self._type, shape))
        remove_unused(self._model)
        return self._twins

    def _operands(self, node: NodeProto) -> list[int]:
        slots = [0] if node.op_type in _LAYOUT else self._policy.operands.get(node.op_type, range(len(node.input)))
        return [slot for slot in slots if optional_input(node, slot)]

    def _runs_narrow(self, node: NodeProto) -> bool:
        if node.name.startswith(FUNCTION_SCOPE):  # the user's loss, and its gradient
            return False
        if node.op_type in self._policy.always:
            return True
        follows = node.op_type in _LAYOUT or node.op_type in self._policy.following
        data = [node.input[slot] for slot in self._operands(node)] if follows else []
        narrow_already = [name in self._born_narrow for name in data]
        # A bias or an incoming gradient is rounded to match.
        may_be_wide = [node.op_type == "Add" and name in self._weights for name in data]
        may_be_wide[:1] = [node.op_type.endswith("Grad") or any(may_be_wide[:1])]
        return any(narrow_already) and all(map(max, narrow_already, may_be_wide))

    def _add_twin(self, node: NodeProto) -> list[str]:
        """Returns the outputs that have a narrow form now."""
        twin = NodeProto()
        twin.CopyFrom(node)
        twin.name = f"{node.name or node.output[0]}/narrow"
        for slot in self._operands(node):
            twin.input[slot] = self._twin_of(node.input[slot])
        slots = [slot for slot in self._policy.results.get(node.op_type, range(len(node.output))) if node.output[slot]]
        for slot in slots:
            twin.output[slot] = self._twins[node.output[slot]] = f"{node.output[slot]}/narrow"
        self._nodes.made.append(twin)
        return [node.output[slot] for slot in slots]

    def _twin_of(self, name: str) -> str:
        if name not in self._twins:
            node = self._producers.get(name)
            if name in self._weights:
                self._twins[name] = half_copy(name)
            elif node and (node.op_type in self._policy.cast_before or self._is_view_of_weight(name)):
                self._add_twin(node)
            else:
                self._twins[name] = self._nodes.Cast(name, to=self._type)
        return self._twins[name]

    def _is_view_of_weight(self, name: str) -> bool:
        node = self._producers.get(name)
        if node is None or node.op_type not in _LAYOUT:
            return False
        return node.input[0] in self._weights or self._is_view_of_weight(node.input[0])


def compute_in_float32(model: ModelProto, dtype: str, narrow_tensors: Collection[str]) -> None:
    """Simulates 16 bits for the CPU, which lacks the kernels: each operator computes in float32, and then rounds.

    The tensors stay narrow, so rounding and overflow happen where they do on a GPU.
    """
    nodes = Nodes("ortsweep/rehearsal")
    for node in model.graph.node:
        rounded = []
        if node.op_type not in ("Cast", "Shape"):  # which take any type
            for slot, name in enumerate(node.input):
                if name in narrow_tensors:
                    node.input[slot] = nodes.Cast(name, to=TensorProto.FLOAT)
            rounded = [name for name in node.output if name in narrow_tensors]
            replace_all(node.output, (f"{name}/unrounded" if name in rounded else name for name in node.output))
        nodes.made.append(node)
        for name in rounded:
            nodes.Cast(f"{name}/unrounded", to=NARROW_TYPES[dtype], output=name)
    replace_all(model.graph.node, nodes.made)
