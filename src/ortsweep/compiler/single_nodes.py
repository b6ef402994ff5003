"""What one node gives for inputs of known shape: by ONNX's rules where they say, and otherwise by running it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ortsweep.ir.edit import NEWEST_IR_VERSION, attribute, declare, label
from ortsweep.ir.experts import EXPERTS_DOMAIN, result_shapes
from ortsweep.runtime.onnxruntime import sessions

# ONNX Runtime rounds the sizes of their results in ways of its own.
_ALWAYS_RUN = ("Resize", "Upsample", "ConvTranspose", "If", "Loop", "Scan")


class Spec(NamedTuple):
    """A tensor's type and shape for one batch, with its bytes if it is a small constant."""

    dtype: np.dtype
    shape: tuple[int, ...]
    content: bytes | None = None

    def holding(self, values: np.ndarray) -> "Spec":
        return self if self.dtype.hasobject else self._replace(content=values.tobytes())

    def values(self) -> np.ndarray:
        assert self.content is not None
        return np.frombuffer(self.content, self.dtype).reshape(self.shape)


Specs: TypeAlias = Spec | tuple[Spec, ...]  # of a tensor, or of a sequence of tensors


class NodeKey(NamedTuple):
    """All that says what a node computes: everything but the names."""

    domain: str
    operator: str
    attributes: tuple[bytes, ...]
    inputs: tuple[bool, ...]  # which are given
    outputs: tuple[bool, ...]


def key_of(node: NodeProto) -> NodeKey:
    """Returns what nodes that compute the same have in common."""
    attributes = tuple(each.SerializeToString() for each in node.attribute[:])
    inputs, outputs = tuple(map(bool, node.input[:])), tuple(map(bool, node.output[:]))
    return NodeKey(node.domain, node.op_type, attributes, inputs, outputs)


def spec_of(values: np.ndarray | list[np.ndarray]) -> Specs:
    """Returns the type and shape of a tensor, or of each tensor in a sequence."""
    if isinstance(values, list):
        return tuple(Spec(each.dtype, each.shape) for each in values)
    return Spec(values.dtype, values.shape)


def stand_in(spec: Specs) -> Any:
    """Returns values of this spec that are valid for most operators: 1 for a real number, and 0 for an index."""
    if not isinstance(spec, Spec):
        return list(map(stand_in, spec))
    return (np.ones if spec.dtype.kind == "f" else np.zeros)(spec.shape, spec.dtype)


def inferred_results(node: NodeProto, inputs: Mapping[str, Specs], opsets: Mapping[str, int]) -> list[Spec] | None:
    """Returns the specs of the node's results, or None if only a run can tell them, or tell what is wrong."""
    tensors = {name: spec for name, spec in inputs.items() if isinstance(spec, Spec)}
    if len(tensors) < len(inputs) or node.op_type in _ALWAYS_RUN or attribute(node, "ceil_mode"):
        return None
    if node.op_type in ("Shape", "Size"):
        shape = tensors[node.input[0]].shape[attribute(node, "start") : attribute(node, "end")]
        sizes = np.array(shape if node.op_type == "Shape" else math.prod(shape), np.int64)
        return [Spec(sizes.dtype, sizes.shape, sizes.tobytes())]
    if node.op_type in ("Gelu", "FastGelu"):  # also in ONNX Runtime's own domain
        return [tensors[node.input[0]]._replace(content=None)]
    if node.domain == EXPERTS_DOMAIN:
        dtype = np.dtype(np.int64 if node.op_type == "Route" else np.float32)
        return [Spec(dtype, shape) for shape in result_shapes(node, [tensors[name].shape for name in node.input])]
    if node.domain:
        return None
    types = {name: declare(name, spec.dtype, spec.shape).type for name, spec in tensors.items()}
    known = {name: numpy_helper.from_array(spec.values()) for name, spec in tensors.items() if spec.content is not None}
    try:
        schema = onnx.defs.get_schema(node.op_type, opsets[""])
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, known)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError):
        return None
    results = [_complete(found.get(name)) for name in node.output if name]
    complete = [each for each in results if each]
    return complete if len(complete) == len(results) and _fits(node, tensors, complete[0]) else None


def _complete(found: onnx.TypeProto | None) -> Spec | None:
    if found is None or not (tensor := found.tensor_type).HasField("shape") or not tensor.elem_type:
        return None
    if not all(axis.HasField("dim_value") and axis.dim_value >= 0 for axis in tensor.shape.dim):
        return None
    return Spec(helper.tensor_dtype_to_np_dtype(tensor.elem_type), tuple(axis.dim_value for axis in tensor.shape.dim))


def _fits(node: NodeProto, inputs: Mapping[str, Spec], result: Spec) -> bool:
    """Checks what ONNX's rules leave to the run, and what data of the wrong shape commonly breaks."""
    shapes = [inputs[name].shape for name in node.input if name]
    if node.op_type == "Reshape":
        return math.prod(shapes[0]) == math.prod(result.shape)
    if node.op_type == "Conv":
        return bool(shapes[0][1] == shapes[1][1] * attribute(node, "group", 1)) and 0 not in result.shape
    if node.op_type == "Gemm":
        return shapes[0][1 - attribute(node, "transA", 0)] == shapes[1][attribute(node, "transB", 0)]
    if node.op_type == "Gather" and (indices := inputs[node.input[1]]).content:
        size = shapes[0][attribute(node, "axis", 0)]
        if (largest := indices.values().max()) >= size or indices.values().min() < -size:
            raise ValueError(f"{label(node)} looks up index {largest}, which is out of bounds for {size} entries")
    return True


def run_nodes(
    nodes: Sequence[NodeProto], values: Mapping[str, Any], results: Sequence[str], opsets: Mapping[str, int]
) -> list[Any]:
    """Runs the nodes in ONNX Runtime. A value is an array, or a list of arrays for a sequence."""
    inputs = [_declaration(name, each) for name, each in values.items()]
    graph = helper.make_graph(nodes, "nodes", inputs, [ValueInfoProto(name=name) for name in results])
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=NEWEST_IR_VERSION)
    return list(sessions.run(sessions.open_session(model, 1, optimize=False), values).values())


def _declaration(name: str, values: Any) -> ValueInfoProto:
    if not isinstance(values, list):
        return declare(name, values.dtype, values.shape)
    kind = helper.np_dtype_to_tensor_dtype(values[0].dtype) if values else TensorProto.FLOAT
    return helper.make_tensor_sequence_value_info(name, kind, None)
