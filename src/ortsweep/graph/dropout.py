"""Dropout whose masks depend only on the seed, the update, the sample's place in the global batch and the node.

ONNX Runtime's own Dropout draws from a generator with hidden state, which a resume cannot restore.

Each element of a sample gets a random odd int32 from its index and the node. Each sample brings a random odd int32 of
its own, in DROPOUT_KEYS. Their product, wrapping around, is uniform, and is compared with a threshold (multiply-shift
hashing). So the costly mixing is done once for the whole batch, and needs no bitwise operator, which CUDA lacks.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.data.randomness import Stream, hashed
from ortsweep.errors import UserError
from ortsweep.graph.edit import Nodes, constant_value, declare, label, optional_input, rewrite
from ortsweep.graph.program import DROPOUT_KEYS, UPDATE_KEY


def dropped_tensors(model: ModelProto) -> list[str]:
    """The output of each Dropout node. These names survive `remove_dropout`."""
    return [node.output[0] for node in model.graph.node if node.op_type == "Dropout"]


def batch_axis(shape: Sequence[int], shape_at_other_batch_size: Sequence[int]) -> int | None:
    """The axis that grows with the batch. A weight, for example, has none."""
    pairs = enumerate(zip(shape, shape_at_other_batch_size, strict=True))
    return next((axis for axis, (one, other) in pairs if one != other), None)


def remove_dropout(model: ModelProto) -> None:
    rewrite(model, _pass_through, "Dropout")


def _pass_through(node: NodeProto, nodes: Nodes) -> None:
    nodes.Identity(node.input[0], output=node.output[0])
    if mask := "".join(node.output[1:]):
        nodes.Expand(np.True_, nodes.Shape(node.input[0]), output=mask)


def make_dropout_reproducible(model: ModelProto, batch_axes: Mapping[str, int | None]) -> None:
    """Every Dropout node is on, whatever its `training_mode` input says."""
    numbers = itertools.count()

    def masked(node: NodeProto, nodes: Nodes) -> None:
        if (ratio := _ratio(model, node)) == 0:
            _pass_through(node, nodes)
            return
        bits = _random_bits(nodes, node.input[0], batch_axes[node.output[0]], next(numbers))
        threshold = np.int32(min(round((1 - ratio) * 2**32), 2**32 - 1) - 2**31)
        kept = nodes.Less(bits, threshold, output="".join(node.output[1:]))
        factor = nodes.Mul(nodes.Cast(kept, to=TensorProto.FLOAT), np.float32(1 / (1 - ratio)))
        nodes.Mul(node.input[0], factor, output=node.output[0])

    rewrite(model, masked, "Dropout")
    read = {name for node in model.graph.node for name in node.input}
    batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for name, size in [(DROPOUT_KEYS, batch), (UPDATE_KEY, 1)]:
        if name in read:
            model.graph.input.append(declare(name, np.int32, [size]))


def _ratio(model: ModelProto, node: NodeProto) -> float:
    name = optional_input(node, 1)
    ratio = constant_value(model, name) if name else np.array(0.5)
    if ratio is None or not 0 <= ratio.item() < 1:
        raise UserError(f"The ratio of {label(node)} must be a constant from 0 to below 1. Export it so.")
    return float(ratio.item())


def _random_bits(nodes: Nodes, tensor: str, axis: int | None, node_number: int) -> str:
    """Uniform int32 values in the tensor's shape, viewed as [before the batch axis, sample, rest]."""
    keys = UPDATE_KEY if axis is None else DROPOUT_KEYS
    shape = nodes.Shape(tensor)
    per_sample = nodes.Div(nodes.Size(tensor), nodes.Size(keys))
    before = nodes.ReduceProd(nodes.Slice(shape, [0], [axis])) if axis else [1]
    elements = nodes.Reshape(_odd_numbers(nodes, per_sample, node_number), nodes.Concat(before, [1, -1], axis=0))
    return nodes.Reshape(nodes.Mul(elements, nodes.Reshape(keys, [1, -1, 1])), shape)


def _odd_numbers(nodes: Nodes, count: str, node_number: int) -> str:
    """The middle-square method on a Weyl sequence. Division stands in for the shift."""
    step = (hashed(Stream.NODE, node_number) | np.uint64(1)).view(np.int64)
    weyl = state = nodes.Mul(nodes.Range(1, nodes.Add(count, 1), 1), step)
    for _ in range(3):
        state = nodes.Div(nodes.Add(nodes.Mul(state, state), weyl), 2**32)
    narrow = nodes.Cast(state, to=TensorProto.INT32)
    return nodes.Add(nodes.Add(narrow, narrow), np.int32(1))
