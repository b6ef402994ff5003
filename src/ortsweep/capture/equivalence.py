"""Whether two exports of one module compute the same, though another exporter has written them as other graphs.

A run on a few samples can miss a difference. So this is no test of whether the user has changed the module.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto, helper

from ortsweep.capture.from_data import pair_inputs
from ortsweep.compiler.fingerprints import hash_of_tensor
from ortsweep.compiler.frontend.batch_norm import use_running_statistics
from ortsweep.compiler.frontend.dropout import remove_dropout, with_neutral_draws
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import first_line
from ortsweep.ir.edit import Nodes, copy_of, initializers_to_inputs
from ortsweep.ir.exported import LIMIT_KEY, STATE_KEY, next_value, read_metadata, stops_gradient
from ortsweep.ir.hollow import is_hollow, values_of
from ortsweep.ir.program import PARAMETERS_KEY
from ortsweep.ir.rewrite import Op, apply_rewrites
from ortsweep.runtime.onnxruntime import sessions
from ortsweep.runtime.onnxruntime.by_blocks import run_by_blocks

_ROUNDING = 1e-4  # as a share of a result's norm
_SAMPLES = 3

Modes = tuple[ModelProto, ModelProto | None]  # as `load_model` returns them


def has_same_weights(one: Modes, other: Modes) -> bool:
    """Whether the initializers have the same names, shapes and values."""
    first, second = (
        {x.name: x for mode in filter(None, modes) for x in mode.graph.initializer} for modes in (one, other)
    )

    def is_same(x: TensorProto, y: TensorProto) -> bool:
        """One may be stored in fewer bits."""
        if hash_of_tensor(x) == hash_of_tensor(y):
            return True
        return (x.data_type, x.dims) == (y.data_type, y.dims) and values_of(x).tobytes() == values_of(y).tobytes()

    return first.keys() == second.keys() and all(is_same(each, second[name]) for name, each in first.items())


def difference(one: Modes, other: Modes, shards: Shards, name_map: Mapping[str, str]) -> str | None:
    """Says what differs between two exports with the same weights, or returns None if nothing does."""
    if any(
        read_metadata(one[0], key) != read_metadata(other[0], key) for key in (PARAMETERS_KEY, STATE_KEY, LIMIT_KEY)
    ):
        return "which tensors training changes, or how long a text may be"
    for words, graph_of in {"evaluation mode": _in_evaluation, "training mode": _in_training}.items():
        try:
            old, new = (_results(graph_of(*modes), shards, name_map) for modes in (one, other))
        except Exception as error:  # ONNX Runtime's share no base class
            return f"whether they run on the data ({first_line(error)})"
        if not all(map(_agree, old, new)):
            return f"what they compute in {words}"
    return None


def _in_evaluation(forward: ModelProto, evaluation: ModelProto | None) -> ModelProto:
    model = copy_of(evaluation or forward)
    if not evaluation:
        remove_dropout(model)
        use_running_statistics(model)
    return with_neutral_draws(model)


def _in_training(forward: ModelProto, _: ModelProto | None) -> ModelProto:
    """Each dropout and each `detach()` bends its input, so that its place and its rate show in the results."""

    def bent(op: Op, n: Nodes, amount: str | np.float32) -> str:
        wave = n.Mul(n.Sin(n.Mul(n.Cast(op.x, to=TensorProto.FLOAT), np.float32(5))), amount)
        return n.Add(op.x, n.CastLike(wave, op.x))

    def dropout(op: Op, n: Nodes) -> list[str]:
        return [bent(op, n, op.input(1)), n.Expand(np.True_, n.Shape(op.x))]

    def identity(op: Op, n: Nodes) -> str | None:
        return bent(op, n, np.float32(0.3)) if stops_gradient(op.node) else None

    apply_rewrites(model := copy_of(forward), {"Dropout": dropout, "Identity": identity}, {})
    return with_neutral_draws(model)


def _results(model: ModelProto, shards: Shards, name_map: Mapping[str, str]) -> Sequence[np.ndarray]:
    """The first output, which the loss reads, and the next value of each tensor of state."""
    inputs = {each.name: each.type.tensor_type for each in model.graph.input}
    pairs = pair_inputs([*inputs], [], shards, name_map)
    batch = shards.read(np.linspace(0, len(shards) - 1, _SAMPLES).astype(int), pairs.values())
    weights = initializers_to_inputs(model, {each.name for each in model.graph.initializer if is_hollow(each)})
    values = {}
    for name, declared in inputs.items():
        given, sizes = batch[pairs[name]], [axis.dim_value for axis in declared.shape.dim[1:]]
        given = given.reshape(-1, *sizes) if math.prod(sizes) else given
        values[name] = given.astype(helper.tensor_dtype_to_np_dtype(declared.elem_type))
    opened = partial(sessions.open_session, threads=1, optimize=False)
    found = run_by_blocks(model, values, weights, lambda name: values_of(weights[name]), opened)
    following = map(next_value, read_metadata(model, STATE_KEY, []))
    return [next(iter(found.values())), *(found[name] for name in following if name in found)]


def _agree(old: np.ndarray, new: np.ndarray) -> bool:
    return old.shape == new.shape and bool(np.linalg.norm(old - new) <= _ROUNDING * np.linalg.norm(old))
