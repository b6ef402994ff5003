"""Frees the batch size of a model that was exported with a fixed one, where that is provably the same model."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, numpy_helper

from ortsweep.compiler.frontend.specialize import specialize
from ortsweep.compiler.infer import infer_facts
from ortsweep.errors import UserError
from ortsweep.ir.dims import BATCH, fixed_sizes
from ortsweep.ir.edit import Nodes, attribute, copy_of, declare, replace_all
from ortsweep.ir.facts import Facts
from ortsweep.runtime.onnxruntime import sessions

logger = logging.getLogger(__name__)

_GROWTH = 7
_INDEXING = ("Gather", "GatherND", "GatherElements", "Slice", "ScatterND", "ScatterElements", "Split")
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Where", "And", "Or", "Concat", "LSTM", "GRU", "RNN")


def declared_batch_size(model: ModelProto) -> int | None:
    """Returns the batch size that the model's inputs fix, or None if they take any."""
    for each in model.graph.input:
        if not each.type.tensor_type.shape.dim:
            raise UserError(f"The model's input '{each.name}' has no batch axis. Export it with one, as the first.")
    return next(filter(None, (each.type.tensor_type.shape.dim[0].dim_value for each in model.graph.input)), None)


def with_free_batch_size(
    model: ModelProto,
    size: int,
    weights: Mapping[str, np.ndarray],
    batch_of: Callable[[np.ndarray], dict[str, np.ndarray]],
    as_inference: Callable[[ModelProto], ModelProto],
) -> ModelProto | None:
    """The model for any batch size, or None. In `model` the weights are inputs; `batch_of` reads samples by number."""
    samples = np.arange(_GROWTH * size)
    original = sessions.open_session(as_inference(model), 1)
    results = [sessions.run(original, {**batch_of(numbers), **weights}) for numbers in samples.reshape(-1, size)]

    def agrees(candidate: ModelProto) -> bool:
        found = sessions.run(sessions.open_session(as_inference(candidate), 1), {**batch_of(samples), **weights})
        for name, values in found.items():
            parts = [result[name] for result in results]
            expected = np.mean(parts) if values.size == 1 else np.concatenate(parts)
            if values.size != expected.size or np.abs(values - expected).max() > 1e-3 * np.abs(expected).max():
                return False
        return True

    candidate = copy_of(model)
    data = [each.name for each in model.graph.input if each.name not in weights]
    try:
        while specialize(candidate, facts := infer_facts(candidate, [{**batch_of(samples[:size]), **weights}])):
            pass
        _BatchTracer(candidate, facts, data, size).run()
        return candidate if agrees(candidate) else None
    except Exception as error:  # whatever goes wrong, the model still trains at its own batch size
        logger.info("The batch size stays fixed: %s", error)
        return None


class _BatchAxis(NamedTuple):
    """Where the batch is in a tensor: in this axis, which may merge it with `outer` elements before and any after."""

    axis: int
    outer: int = 1


class _BatchTracer:
    """Follows the batch through the graph, with shapes for a larger batch, and mends each node that holds its size."""

    def __init__(self, model: ModelProto, facts: Facts, data: list[str], size: int) -> None:
        self._model, self._size, self._data = model, size, data
        self._old = {name: fixed_sizes(fact.shape) for name, fact in facts.items()}
        self._types = {name: fact.dtype for name, fact in facts.items()}
        self._values = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
        self._batch_axes = dict.fromkeys(data, _BatchAxis(0))
        self._nodes = Nodes("ortsweep/batch")

    def run(self) -> None:
        graph = self._model.graph
        for node in graph.node:
            if grown := [name for name in node.input if name in self._batch_axes]:
                self._follow(node, grown[0])
            self._nodes.made.append(node)
        replace_all(graph.node, self._nodes.made)
        for each in [*graph.input, *graph.output]:
            if each.name in self._batch_axes:
                each.type.tensor_type.shape.dim[self._batch_axes[each.name].axis].dim_param = str(BATCH)

    def _shape(self, name: str) -> list[int]:
        batch = self._batch_axes.get(name)
        return [size * (_GROWTH if batch and axis == batch.axis else 1) for axis, size in enumerate(self._old[name])]

    def _follow(self, node: NodeProto, grown: str) -> None:
        batch = self._batch_axes[grown]
        if node.op_type == "Reshape":
            self._reshape(node, batch)
            return
        if node.op_type in _INDEXING and node.input[0] in self._batch_axes and self._indexes_batch(node, batch.axis):
            raise ValueError(f"{node.name} selects samples by their number")
        if node.op_type == "Expand":
            sizes = self._old[node.output[0]].copy()
            sizes[batch.axis + len(sizes) - len(self._old[grown])] = 1
            node.input[1] = self._constant(np.array(sizes))
        if node.op_type in _BROADCASTING:
            self._repeat_constants(node, grown)

        types = {name: declare(name, self._types[name], self._shape(name)).type for name in node.input if name}
        known = {name: numpy_helper.from_array(self._values[name]) for name in types if name in self._values}
        schema = onnx.defs.get_schema(node.op_type, self._model.opset_import[0].version, node.domain)
        for name, found in onnx.shape_inference.infer_node_outputs(schema, node, types, known).items():
            sizes = [each.dim_value for each in found.tensor_type.shape.dim]
            if axes := [axis for axis, size in enumerate(sizes) if size != self._old[name][axis]]:
                (axis,) = axes
                self._batch_axes[name] = _BatchAxis(axis, batch.outer)

    def _constant(self, values: np.ndarray) -> str:
        name = self._nodes.constant(values)
        self._old[name], self._types[name], self._values[name] = list(values.shape), values.dtype, values
        return name

    def _indexes_batch(self, node: NodeProto, axis: int) -> bool:
        rank = len(self._old[node.input[0]])
        if node.op_type == "Slice":
            return len(node.input) < 4 or axis in self._values[node.input[3]] % rank
        return node.op_type.endswith("ND") or attribute(node, "axis", 0) % rank == axis

    def _reshape(self, node: NodeProto, batch: _BatchAxis) -> None:
        before = math.prod(self._old[node.input[0]][: batch.axis]) * batch.outer
        sizes = self._old[node.output[0]].copy()
        starts = [math.prod(sizes[:axis]) for axis in range(len(sizes))]
        fits = [axis for axis, start in enumerate(starts) if start * sizes[axis] % (before * self._size) == 0]
        exact = [axis for axis in fits if starts[axis] == before]
        axis = (exact or fits)[0]
        sizes[axis] = -1
        node.input[1] = self._constant(np.array(sizes))
        self._batch_axes[node.output[0]] = _BatchAxis(axis, before // starts[axis])

    def _repeat_constants(self, node: NodeProto, grown: str) -> None:
        """An operand that holds one copy for each sample gets as many as the batch has."""
        n, is_recurrent = self._nodes, node.op_type in ("LSTM", "GRU", "RNN")
        for slot, name in enumerate(node.input):
            if not name or name in self._batch_axes or (is_recurrent and slot < 5):
                continue
            axis = self._batch_axes[grown].axis + len(self._old[name]) - len(self._old[grown])
            if axis < 0 or (self._old[name][axis] == 1 and node.op_type != "Concat" and not is_recurrent):
                continue
            if name in self._values and not (self._values[name] == self._values[name].take([0], axis)).all():
                raise ValueError(f"{name} differs from sample to sample")
            count = n.Gather(n.Shape(grown), [self._batch_axes[grown].axis])
            sizes = n.Concat(*([1] if each != axis else count for each in range(len(self._old[name]))), axis=0)
            node.input[slot] = repeated = n.Expand(n.Slice(name, [0], [1], [axis]), sizes)
            self._old[repeated], self._types[repeated] = self._old[name], self._types[name]
            self._batch_axes[repeated] = _BatchAxis(axis)
