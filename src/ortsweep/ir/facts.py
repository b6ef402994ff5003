"""What is known of each tensor, learnt by running the graph on two batches of different size.

All samples have one shape, so whatever does not change between the two runs, and does not depend on the data, is
constant. That finds more than symbolic shape inference does.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from ortsweep.errors import UserError
from ortsweep.ir.edit import copy_of, label, reads, replace_all
from ortsweep.runtime.onnxruntime import sessions

BATCH = "batch"
RANDOM_OPERATORS = (
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Bernoulli",
    "Multinomial",
)

# From this input on, values decide the shape of the result.
_SHAPING_INPUTS = dict.fromkeys(("NonZero", "Unique", "Range", "ConstantOfShape"), 0)
_SHAPING_INPUTS |= dict.fromkeys(("Compress", "Reshape", "Expand", "Slice", "Tile", "TopK", "Split"), 1)

Shape = tuple[int | str, ...]  # an axis that varies is named; `batch*12` is twelve times the batch size


@dataclass(frozen=True)
class Fact:
    dtype: np.dtype
    shape: Shape
    value: np.ndarray | None = None


Facts = dict[str, Fact]


def dependents(model: ModelProto, sources: Iterable[str]) -> set[str]:
    """The tensors whose values depend on the values of `sources`, and those themselves."""
    found = set(sources)
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and found.intersection(reads(node)):
            found.update(filter(None, node.output))
    return found


def data_dependent(model: ModelProto, sources: Collection[str]) -> set[str]:
    """The tensors whose values depend on the values of `sources`, or on chance."""
    drawn = (node.output for node in model.graph.node if node.op_type in (*RANDOM_OPERATORS, "Dropout"))
    return dependents(model, itertools.chain(sources, *drawn))


def observe(model: ModelProto, runs: Sequence[Mapping[str, np.ndarray]], threads: int = 1) -> Facts:
    """`runs` hold the values of the graph's inputs, of which the first has the batch as its first axis."""
    graph = model.graph
    varying = data_dependent(model, [each.name for each in graph.input])
    for node in graph.node:
        _refuse_data_dependent_shape(node, varying)
    probe, measured = _with_shapes_of(model, varying)
    inner = [name for node in graph.node for name in node.output if name]
    session = sessions.watching(probe, [_shape_of(name) if name in measured else name for name in inner], threads)

    def observed(values: Mapping[str, np.ndarray]) -> Facts:
        tensors = {each.name: values[each.name] for each in graph.input} | sessions.run(session, values)
        found = {name: Fact(dtype, tuple(tensors.pop(_shape_of(name)).tolist())) for name, dtype in measured.items()}
        arrays = {name: each for name, each in tensors.items() if isinstance(each, np.ndarray)}
        return found | {name: Fact(x.dtype, x.shape, None if name in varying else x) for name, x in arrays.items()}

    first, second = observed(runs[0]), observed(runs[-1])
    sizes = [len(values[graph.input[0].name]) for values in (runs[0], runs[-1])]
    facts = _of_initializers(model)
    for name, one in first.items():
        other = second[name]
        shape = tuple(_axis(int(a), int(b), *sizes) for a, b in zip(one.shape, other.shape, strict=True))
        is_constant = one.value is not None and other.value is not None and one.shape == other.shape
        is_constant = is_constant and np.asarray(one.value).tobytes() == np.asarray(other.value).tobytes()
        facts[name] = Fact(one.dtype, shape, one.value if is_constant else None)
    return facts


def _shape_of(tensor: str) -> str:
    return f"{tensor}/observed_shape"


def _with_shapes_of(model: ModelProto, tensors: Collection[str]) -> tuple[ModelProto, dict[str, np.dtype]]:
    """Adds a Shape for each whose type is known, and returns those types. A run then need not keep their values."""
    is_standard = all(not node.domain or node.op_type in ("Gelu", "FastGelu") for node in model.graph.node)
    types, probe, measured = element_types(model) if is_standard else {}, copy_of(model), {}
    del probe.graph.node[:]
    for node in model.graph.node:
        probe.graph.node.append(node)
        for name in (name for name in node.output if name in tensors and types.get(name)):
            measured[name] = helper.tensor_dtype_to_np_dtype(types[name])
            probe.graph.node.append(helper.make_node("Shape", [name], [_shape_of(name)]))
    return probe, measured


def _axis(size: int, other_size: int, batch: int, other_batch: int) -> int | str:
    if size == other_size:
        return size
    if size % batch or size // batch * other_batch != other_size:
        return f"from_{size}_to_{other_size}"
    return BATCH if size == batch else f"{BATCH}*{size // batch}"


def _refuse_data_dependent_shape(node: NodeProto, varying: set[str]) -> None:
    if node.op_type in _SHAPING_INPUTS and varying.intersection(node.input[_SHAPING_INPUTS[node.op_type] :]):
        raise UserError(
            f"The shape of the result of {label(node)} depends on the data. "
            "Keep shapes fixed: multiply by a mask, or use `where`, in place of selecting elements."
        )


def _of_initializers(model: ModelProto) -> Facts:
    arrays = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    return {name: Fact(values.dtype, values.shape, values) for name, values in arrays.items()}


def declare_facts(model: ModelProto, facts: Facts) -> None:
    """Writes every tensor's type and shape into the graph. The gradient builder then needs no shapes at run time."""

    def declared(name: str) -> object:
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(facts[name].dtype), facts[name].shape
        )

    graph = model.graph
    outputs = [each.name for each in graph.output]
    inner = [name for node in graph.node for name in node.output if name in facts and name not in outputs]
    replace_all(graph.input, [declared(each.name) for each in graph.input])
    replace_all(graph.output, map(declared, outputs))
    replace_all(graph.value_info, map(declared, inner))


def declared_facts(model: ModelProto) -> Facts:
    facts = {}
    for each in [*model.graph.value_info, *model.graph.input, *model.graph.output]:
        tensor = each.type.tensor_type
        if tensor.HasField("shape") and tensor.elem_type != TensorProto.UNDEFINED:
            shape = tuple(size.dim_value if size.HasField("dim_value") else size.dim_param for size in tensor.shape.dim)
            facts[each.name] = Fact(helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)
    return facts | _of_initializers(model)


def element_types(model: ModelProto) -> dict[str, int]:
    """Of every tensor in a lowered graph, in which ONNX's own inference would stop at the first foreign operator."""
    plain = copy_of(model)
    graph = plain.graph
    graph.input.extend(helper.make_tensor_value_info(each.name, each.data_type, None) for each in graph.initializer)
    del graph.initializer[:]
    for each in [*graph.input, *graph.output, *graph.value_info]:
        each.type.tensor_type.ClearField("shape")
    declared = {each.name for each in [*graph.output, *graph.value_info] if each.type.tensor_type.elem_type}
    for node in (node for node in graph.node if node.domain):
        if node.op_type == "FusedMatMul":  # without shapes, any operator of the same type can stand in
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
        else:
            undeclared = (name for name in node.output if name not in declared)
            graph.value_info.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in undeclared)
    graph = shape_inference.infer_shapes(plain).graph
    return {each.name: each.type.tensor_type.elem_type for each in [*graph.input, *graph.output, *graph.value_info]}


def elements_for_a_sample(shape: Shape) -> int:
    return math.prod(size if isinstance(size, int) else int(size.partition("*")[2] or 1) for size in shape)


def fix_batch_size(model: ModelProto, size: int) -> None:
    """With every shape known, ONNX Runtime computes the shape arithmetic once instead of in every run."""
    for each in [*model.graph.value_info, *model.graph.input, *model.graph.output]:
        for axis in each.type.tensor_type.shape.dim:
            name, _, factor = axis.dim_param.partition("*")
            if name == BATCH:
                axis.dim_value = size * int(factor or 1)
