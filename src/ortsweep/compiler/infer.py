"""Learns the facts of each tensor from shapes alone, by following two batches of different size through the graph.

All samples have one shape, so whatever is the same for both batches, and does not depend on the data, is constant.
That finds more than symbolic shape inference does. Small constants are computed at once, since shapes depend on them.
Large ones, such as masks, are computed only if a pass asks for their values.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortsweep.compiler.single_nodes import NodeKey, Spec, Specs, inferred_results, key_of, run_nodes, spec_of, stand_in
from ortsweep.errors import UserError
from ortsweep.ir.dims import Dim, Size
from ortsweep.ir.edit import label, read_in_subgraphs
from ortsweep.ir.facts import Fact, Facts, data_dependent

# From this input on, values decide the shape of the result.
_SHAPING_INPUTS = dict.fromkeys(("NonZero", "Unique", "Range", "ConstantOfShape"), 0)
_SHAPING_INPUTS |= dict.fromkeys(("Compress", "Reshape", "Expand", "Slice", "Tile", "TopK", "Split"), 1)
_MOST_ELEMENTS_KEPT = 4096

# The results of each kind of node for inputs that it has met. A model's layers repeat, and so do the calls.
Memo = dict[tuple[NodeKey, bool, tuple[Specs, ...]], list[Specs]]


def infer_facts(model: ModelProto, batches: Sequence[Mapping[str, np.ndarray]], memo: Memo | None = None) -> Facts:
    """Returns each tensor's type and shape, and its value if that is constant.

    `batches` hold arrays for the graph's inputs, of which the first has the batch as its first axis. Only their types
    and shapes are read.
    """
    graph = model.graph
    varying = data_dependent(model, [each.name for each in graph.input])
    memo = {} if memo is None else memo
    stored = {each.name: each for each in graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant" and _holds_tensor(n)}
    known = {name: _stored_spec(tensor) for name, tensor in stored.items()}
    walks = [_Walk(model, batch, stored, known, varying, memo) for batch in (batches[0], batches[-1])]
    first, second = walks
    constant = set(stored)
    for node in graph.node:
        if node.output and node.output[0] in stored:
            continue
        if node.op_type in _SHAPING_INPUTS and not varying.isdisjoint(node.input[_SHAPING_INPUTS[node.op_type] :]):
            raise UserError(
                f"The shape of the result of {label(node)} depends on the data. "
                "Keep shapes fixed: multiply by a mask, or use `where`, in place of selecting elements."
            )
        key, results = key_of(node), list(filter(None, node.output[:]))
        inputs = node.input[:] + [name for name in read_in_subgraphs(node) if name in first.specs]
        for walk in walks:
            walk.visit(node, key, inputs, results)
        for name in (name for name in results if name not in varying):
            spec = first.specs[name]
            is_kept = isinstance(spec, Spec) and spec.content is not None
            if spec == second.specs[name] if is_kept else constant.issuperset(filter(None, inputs)):
                constant.add(name)

    sizes = [len(batch[graph.input[0].name]) for batch in (batches[0], batches[-1])]
    facts = {}
    for name, one in first.specs.items():
        if isinstance(one, Spec) and isinstance(other := second.specs[name], Spec):
            shape = tuple(_axis(a, b, *sizes) for a, b in zip(one.shape, other.shape, strict=True))
            facts[name] = Fact(one.dtype, shape, partial(first.value, name) if name in constant else None)
    return facts


def _holds_tensor(constant: NodeProto) -> bool:
    return bool(constant.attribute and constant.attribute[0].name == "value")


def _is_small(shape: Sequence[int]) -> bool:
    return math.prod(shape) <= _MOST_ELEMENTS_KEPT


def _stored_spec(tensor: TensorProto) -> Spec:
    spec = Spec(helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims))
    if not _is_small(spec.shape):
        return spec
    if len(content := tensor.raw_data) == spec.dtype.itemsize * math.prod(spec.shape):  # much quicker than decoding
        return Spec(spec.dtype, spec.shape, content)
    return spec.holding(numpy_helper.to_array(tensor))


def _axis(size: int, other_size: int, batch: int, other_batch: int) -> Size:
    if size == other_size:
        return size
    if size % batch or size // batch * other_batch != other_size:
        return Dim(f"from_{size}_to_{other_size}")
    return Dim.of_batch(size // batch)


class _Walk:
    """One batch's way through the graph."""

    def __init__(
        self,
        model: ModelProto,
        batch: Mapping[str, np.ndarray],
        stored: Mapping[str, TensorProto],
        known: Mapping[str, Spec],
        varying: set[str],
        memo: Memo,
    ) -> None:
        self._opsets = {each.domain: each.version for each in model.opset_import}
        self._stored, self._varying, self._memo = stored, varying, memo
        self.specs: dict[str, Specs] = {each.name: spec_of(batch[each.name]) for each in model.graph.input} | {**known}
        self._recipes: dict[str, tuple[NodeProto, list[str]]] = {}  # for the constants that are not kept

    def visit(self, node: NodeProto, key: NodeKey, inputs: list[str], results: list[str]) -> None:
        """Finds the specs of the node's results. `inputs` end with what its subgraphs read from outside."""
        is_known = self._varying.isdisjoint(results)
        try:
            case = key, is_known, tuple(map(self.specs.__getitem__, filter(None, inputs)))
        except KeyError as missing:
            raise ValueError(f"{label(node)} reads {missing}, which nothing before it writes") from None
        if (found := self._memo.get(case)) is None:
            found, is_repeatable = self._results(node, list(filter(None, inputs)), results, is_known)
            if is_repeatable:
                self._memo[case] = found
        for name, spec in zip(results, found, strict=True):
            self.specs[name] = spec
            if name not in self._varying and not self._is_kept(name):
                self._recipes[name] = NodeProto.FromString(node.SerializeToString()), inputs  # passes edit the original

    def _is_kept(self, name: str) -> bool:
        return isinstance(spec := self.specs[name], Spec) and spec.content is not None

    def _results(
        self, node: NodeProto, inputs: list[str], results: list[str], is_known: bool
    ) -> tuple[list[Specs], bool]:
        """Also says whether the inputs' specs decide the results, which they do unless a large constant was read."""
        inferred = inferred_results(node, {name: self.specs[name] for name in inputs}, self._opsets)
        if inferred and not (is_known and any(each.content is None and _is_small(each.shape) for each in inferred)):
            return list(inferred), True
        values = {name: stand_in(self.specs[name]) if name in self._varying else self.value(name) for name in inputs}
        found = map(spec_of, arrays := run_nodes([node], values, results, self._opsets))
        specs = [
            spec.holding(each) if is_known and isinstance(spec, Spec) and _is_small(spec.shape) else spec
            for spec, each in zip(found, arrays, strict=True)
        ]
        return specs, all(name in self._varying or self._is_kept(name) for name in inputs)

    def value(self, name: str) -> np.ndarray:
        """Returns the value of a tensor that does not depend on the data."""
        if isinstance(spec := self.specs[name], Spec) and spec.content is not None:
            return spec.values()
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        nodes: dict[str, NodeProto] = {}
        given: dict[str, np.ndarray] = {}

        def collect(tensor: str) -> None:
            if tensor not in self._recipes:
                given[tensor] = self.value(tensor)
            elif (first := next(filter(None, self._recipes[tensor][0].output))) not in nodes:
                node, inputs = self._recipes[tensor]
                for each in filter(None, inputs):
                    collect(each)
                nodes[first] = node

        collect(name)
        made = {each for node in nodes.values() for each in node.output}
        given = {each: values for each, values in given.items() if each not in made}
        return run_nodes(list(nodes.values()), given, [name], self._opsets)[0]
