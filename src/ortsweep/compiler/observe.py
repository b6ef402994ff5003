"""Learns the facts of each tensor by running the graph on two batches of different size.

All samples have one shape, so whatever does not change between the two runs, and does not depend on the data, is
constant. That finds more than symbolic shape inference does.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, helper

from ortsweep.errors import UserError
from ortsweep.ir.dims import Dim, Size, fixed_sizes
from ortsweep.ir.edit import copy_of, label
from ortsweep.ir.facts import Fact, Facts, data_dependent, element_types, initializer_facts
from ortsweep.runtime.onnxruntime import sessions

# From this input on, values decide the shape of the result.
_SHAPING_INPUTS = dict.fromkeys(("NonZero", "Unique", "Range", "ConstantOfShape"), 0)
_SHAPING_INPUTS |= dict.fromkeys(("Compress", "Reshape", "Expand", "Slice", "Tile", "TopK", "Split"), 1)


def observe(model: ModelProto, runs: Sequence[Mapping[str, np.ndarray]], threads: int = 1) -> Facts:
    """Runs the graph, and returns each tensor's type and shape, and its value if that is constant.

    `runs` hold the values of the graph's inputs, of which the first has the batch as its first axis.
    """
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
    facts = initializer_facts(model)
    for name, one in first.items():
        other = second[name]
        pairs = zip(fixed_sizes(one.shape), fixed_sizes(other.shape), strict=True)
        shape = tuple(_axis(a, b, *sizes) for a, b in pairs)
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


def _axis(size: int, other_size: int, batch: int, other_batch: int) -> Size:
    if size == other_size:
        return size
    if size % batch or size // batch * other_batch != other_size:
        return Dim(f"from_{size}_to_{other_size}")
    return Dim.of_batch(size // batch)


def _refuse_data_dependent_shape(node: NodeProto, varying: set[str]) -> None:
    if node.op_type in _SHAPING_INPUTS and varying.intersection(node.input[_SHAPING_INPUTS[node.op_type] :]):
        raise UserError(
            f"The shape of the result of {label(node)} depends on the data. "
            "Keep shapes fixed: multiply by a mask, or use `where`, in place of selecting elements."
        )
