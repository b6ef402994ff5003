"""Replaces what does not depend on the data by constants: shape arithmetic, masks, branches and sequences."""

from collections.abc import Collection, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from ortsweep.compiler.frontend.dropout import is_part_of_large_table
from ortsweep.compiler.infer import Memo, infer_facts
from ortsweep.data.shards.pb import Batch
from ortsweep.ir.dims import LENGTH, Dim, elements_per_sample, symbols_in
from ortsweep.ir.edit import Nodes, arrange, producers, reads, remove_unused
from ortsweep.ir.facts import Facts
from ortsweep.ir.rewrite import Op, Rewrites, apply_rewrites, reshaped
from ortsweep.ir.sizes import are_at_hand, is_sizes_tensor, provide_sizes, sizes_tensor

_LARGEST_FOLDED_BYTES = 16 << 20


def fold_constants(model: ModelProto, runs: Sequence[Batch], memo: Memo, symbols: Collection[str]) -> Facts:
    """Replaces all that does not depend on the data by constants, and returns the facts of the graph's tensors."""
    while specialize(model, facts := infer_facts(model, runs, memo, symbols)):
        pass
    return facts


def specialize(model: ModelProto, facts: Facts) -> bool:
    """Replaces by constants what `facts` shows not to depend on the data.

    Returns whether there are new tensors, of which `facts` knows nothing.
    """
    made_by = producers(model)
    rewrites = Rewrites(Reshape=_constant_target, If=_taken_branch, CastLike=_cast, Cast=_cast)
    rewrites["SequenceAt"] = lambda op, n: _element(op, n, made_by[op.x])
    rewrites["ConcatFromSequence"] = lambda op, n: _concatenated(op, n, made_by[op.x])
    _store_constants(model, facts)
    changed = _name_sizes(model, facts) | apply_rewrites(model, rewrites, facts)
    remove_unused(model)
    return changed


def _store_constants(model: ModelProto, facts: Facts) -> None:
    graph, kept, folded = model.graph, [], []
    outputs = {each.name for each in graph.output}

    def is_foldable(name: str) -> bool:
        if (
            name in outputs
            or not (fact := facts.get(name))
            or not fact.is_constant
            or is_part_of_large_table(name, facts)
        ):
            return False
        return elements_per_sample(fact.shape) * fact.dtype.itemsize <= _LARGEST_FOLDED_BYTES

    for node in graph.node:
        if all(map(is_foldable, names := list(filter(None, node.output[:])))):
            folded += names
        else:
            kept.append(node)
    needed = {name for node in kept for name in reads(node)}
    values = ((name, facts[name].value) for name in folded if name in needed)
    graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in values)
    arrange(model, kept)


def _name_sizes(model: ModelProto, facts: Facts) -> bool:
    """Replaces arithmetic on shapes that hold a text's length by its result, which then needs no activation."""
    names, changed = dict[str, str](), False
    for node in model.graph.node:
        if not names.keys().isdisjoint(node.input[:]):
            node.input[:], changed = [names.get(name, name) for name in node.input], True
        fact = facts.get(name := node.output[0])
        if not (fact and fact.sizes and LENGTH in symbols_in(fact.sizes) and are_at_hand(fact.sizes)):
            continue
        if fact.shape and not is_sizes_tensor(name):
            names[name] = sizes_tensor(fact.sizes)
        elif node.op_type == "Size":
            node.op_type, node.input[0], changed = "Squeeze", sizes_tensor(fact.sizes), True
    if changed:
        provide_sizes(model)
    return changed


def _constant_target(op: Op, n: Nodes) -> str | None:
    shape = op.output_shape
    if op.constant(1) is not None or 0 in shape:
        return None
    can_be_named = LENGTH in symbols_in(shape) and are_at_hand(shape) and op.inputs[1] != sizes_tensor(shape)
    if sum(isinstance(size, Dim) for size in shape) > 1 and not can_be_named:
        return None
    return reshaped(n, op.x, op.output_shape)


def _cast(op: Op, n: Nodes) -> str | None:
    dtype = op.facts[op.node.output[0]].dtype
    if op.facts[op.x].dtype == dtype:
        return n.Identity(op.x)
    return n.Cast(op.x, to=helper.np_dtype_to_tensor_dtype(dtype)) if op.type == "CastLike" else None


def _taken_branch(op: Op, n: Nodes) -> list[str] | None:
    if (condition := op.constant(0)) is None:
        return None
    branch: GraphProto = op.get("then_branch" if condition.item() else "else_branch")
    for initializer in branch.initializer:
        n.Constant(value=initializer, output=initializer.name)
    n.made.extend(branch.node)
    return [n.Identity(each.name) for each in branch.output]


def _element(op: Op, n: Nodes, source: NodeProto) -> str | None:
    if (position := op.constant(1)) is None:
        return None
    if source.op_type == "SequenceConstruct":
        return n.Identity(source.input[position.item()])
    if source.op_type != "SplitToSequence":
        return None
    split = Op(source, op.facts)
    axis = split.axis()
    (size,) = split.fixed(split.shape()[axis : axis + 1])
    lengths = split.required_constant(1) if split.input(1) else np.array(1)
    edges = [0, *np.cumsum(lengths)] if lengths.ndim else [*range(0, size, lengths.item()), size]
    index = position.item() % (len(edges) - 1)
    piece = n.Slice(split.x, [edges[index]], [edges[index + 1]], [axis])
    return piece if split.input(1) or split.get("keepdims", 1) else n.Squeeze(piece, [axis])


def _concatenated(op: Op, n: Nodes, source: NodeProto) -> str | None:
    if source.op_type != "SequenceConstruct":
        return None
    axis = op.get("axis")
    return n.Concat(*(n.Unsqueeze(x, [axis]) if op.get("new_axis") else x for x in source.input), axis=axis)
