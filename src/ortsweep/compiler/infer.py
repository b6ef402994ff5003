"""Learns the facts of each tensor from shapes alone, by following two batches through the graph.

Each symbol has another value in the second batch, and no product of their ratios is 1. So the ratio of a size in the
two says which symbols it is made of, and whatever is the same in both, and does not depend on the data, is constant.
That finds more than symbolic shape inference does. Small constants are computed at once, since shapes depend on them.
Large ones are computed only if a pass asks for their values.
"""

import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortsweep.compiler.single_nodes import NodeKey, Spec, Specs, inferred_results, key_of, run_nodes, spec_of, stand_in
from ortsweep.errors import UserError
from ortsweep.ir.dims import (
    BATCH_SIZE,
    LENGTH,
    RANK,
    Dim,
    Shape,
    Size,
    Sizes,
    elements_per_sample,
    is_fixed,
    is_regular,
)
from ortsweep.ir.edit import label, read_in_subgraphs
from ortsweep.ir.facts import Fact, Facts, data_dependent

# From this input on, values decide the shape of the result.
_SHAPING_INPUTS = dict.fromkeys(("NonZero", "Unique", "Range", "ConstantOfShape"), 0)
_SHAPING_INPUTS |= dict.fromkeys(("Compress", "Reshape", "Expand", "Slice", "Tile", "TopK", "Split"), 1)
_MOST_ELEMENTS_KEPT = 4096
# Batches have 2 and 3 samples. The lengths are neighbours, so that no remainder is the same for both.
_TRIED = {LENGTH: (7, 8), RANK: (11, 13)}
_HIGHEST_POWER = {BATCH_SIZE: 1, LENGTH: 2, RANK: 1}
_MOST_SIZES = 16

# The results of each kind of node for inputs that it has met. A model's layers repeat, and so do the calls.
Memo = dict[tuple[NodeKey, bool, tuple[Specs, ...]], list[Specs]]


def infer_facts(
    model: ModelProto,
    batches: Sequence[Mapping[str, np.ndarray]],
    memo: Memo | None = None,
    symbols: Collection[str] = (),
) -> Facts:
    """Returns each tensor's type and shape, and its value if that is constant.

    `batches` hold arrays for the graph's inputs, of which the first has the batch as its first axis. Only their types
    and shapes are read. An axis that is declared with one of `symbols` is taken to have any size.
    """
    graph = model.graph
    varying = data_dependent(model, [each.name for each in graph.input])
    memo = {} if memo is None else memo
    stored = {each.name: each for each in graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant" and _holds_tensor(n)}
    known = {name: _stored_spec(tensor) for name, tensor in stored.items()}
    ends = [batches[0], batches[-1]]
    tried = {name: _TRIED[name] for name in symbols} | {BATCH_SIZE: tuple(len(x[graph.input[0].name]) for x in ends)}
    inputs_of = [_input_specs(model, batch, {x: tried[x][end] for x in symbols}) for end, batch in enumerate(ends)]
    walks = [_Walk(model, each, stored, known, varying, memo) for each in inputs_of]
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

    size_from, facts = functools.cache(partial(_size, tried)), {}
    for name, one in first.specs.items():
        if isinstance(one, Spec) and isinstance(other := second.specs[name], Spec):
            if len(one.shape) != len(other.shape):
                raise ValueError(f"the number of axes of '{name}' varies")
            shape, sizes = tuple(map(size_from, one.shape, other.shape)), None
            if name not in constant and one.content and other.content and _may_hold_sizes(one.dtype, shape):
                sizes = tuple(map(size_from, *(each.values().ravel().tolist() for each in (one, other))))
            known_value = partial(first.value, name) if name in constant else None
            facts[name] = Fact(one.dtype, shape, known_value, sizes if sizes and is_regular(sizes) else None)
    return facts


def _input_specs(model: ModelProto, batch: Mapping[str, np.ndarray], values: Sizes) -> dict[str, Specs]:
    specs: dict[str, Specs] = {}
    for each in model.graph.input:
        given, declared = batch[each.name], [axis.dim_param for axis in each.type.tensor_type.shape.dim]
        specs[each.name] = spec_of(given)
        if not values.keys().isdisjoint(declared):
            specs[each.name] = Spec(given.dtype, tuple(map(values.get, declared, given.shape)))
    return specs


def _may_hold_sizes(dtype: np.dtype, shape: Shape) -> bool:
    return dtype == np.int64 and len(shape) < 2 and is_fixed(shape) and elements_per_sample(shape) <= _MOST_SIZES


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


def _size(tried: Mapping[str, tuple[int, ...]], first: int, second: int) -> Size:
    """Returns the size that has these two values. An irregular one gets the nearest product as its estimate."""
    if first == second:
        return first
    candidates = []
    for powers in itertools.product(*(range(_HIGHEST_POWER[name] + 1) for name in tried)):
        symbols = tuple(sorted(name for name, power in zip(tried, powers, strict=True) for _ in range(power)))
        at_first, at_second = (math.prod(tried[name][end] for name in symbols) for end in (0, 1))
        if at_first != at_second and not any(tried[name][0] == tried[name][1] for name in symbols):
            if first > 0 and first % at_first == 0 and first * at_second == second * at_first:
                return Dim(symbols, first // at_first)
            if RANK not in symbols:
                candidates.append((abs(second / (first or 1) - at_second / at_first), symbols, first // at_first))
    _, symbols, factor = min(candidates, default=(0, (), 1))
    return Dim(symbols, max(factor, 1), f"from_{first}_to_{second}")


class _Walk:
    """One batch's way through the graph."""

    def __init__(
        self,
        model: ModelProto,
        inputs: Mapping[str, Specs],
        stored: Mapping[str, TensorProto],
        known: Mapping[str, Spec],
        varying: set[str],
        memo: Memo,
    ) -> None:
        self._opsets = {each.domain: each.version for each in model.opset_import}
        self._stored, self._varying, self._memo = stored, varying, memo
        self.specs: dict[str, Specs] = {**inputs, **known}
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
