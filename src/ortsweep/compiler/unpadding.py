"""Has a graph work on a micro-batch's real tokens, and not on its padded rows.

A tensor with an axis for the batch and one for the text gets a second form, in which the batch is one row of all
tokens. Whatever works token by token runs on that form, with its attributes unchanged. Any other node gets its inputs
back as rows, with zeros for the padding. Whether that gives the padded result is for the guard to find out.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.compiler.fusions import all_fusions
from ortsweep.compiler.partition.operators import ELEMENTWISE
from ortsweep.ir.dims import BATCH, BATCH_SIZE, LENGTH, TOKENS, Shape, Size, bound, product, symbol, symbols_in
from ortsweep.ir.edit import Nodes, declare, reads, remove_unused, replace_all
from ortsweep.ir.facts import Fact, Facts, dependents
from ortsweep.ir.links import Links, rename_tensors
from ortsweep.ir.places import (
    COUNTED_PLACES,
    COUNTED_TOKENS,
    TEXT_STARTS,
    TOKEN_PLACES,
    declare_places,
    spread,
    spreading,
)
from ortsweep.ir.program import FROM_NEXT, FROM_PREVIOUS, TO_NEXT, TO_PREVIOUS
from ortsweep.ir.rewrite import Op
from ortsweep.ir.sizes import are_at_hand, provide_sizes, sizes_tensor

_TEXT = symbol(LENGTH)
_POSITIONS = product([BATCH, _TEXT])  # of all rows, in one axis


def _text_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if not {BATCH_SIZE, LENGTH}.isdisjoint(symbols_in([size]))]


def _has_tokens(shape: Shape) -> bool:
    """Whether the tensor can take the second form."""
    axes = _text_axes(shape)
    others_are_fixed = all(isinstance(size, int) for axis, size in enumerate(shape) if axis not in axes)
    sizes = [shape[axis] for axis in axes]
    return (shape[:1] == (_POSITIONS,) and len(axes) == 1) or (
        sizes in ([BATCH, _TEXT], [_TEXT, BATCH]) and others_are_fixed
    )


def _as_tokens(shape: Shape) -> Shape:
    return tuple(bound(size, {BATCH_SIZE: 1, LENGTH: symbol(TOKENS)}) for size in shape)


def _surroundings(shape: Shape) -> tuple[object, ...]:
    """The elements before, between and after the axes of the batch and the text, which a Reshape must leave alike."""
    axes = _text_axes(shape)
    parts = shape[: axes[0]], shape[axes[0] + 1 : axes[-1]], shape[axes[-1] + 1 :]
    return shape[axes[0]] == _TEXT, *map(product, parts)


def _across_features(shape: Shape, axes: Sequence[int] | np.ndarray | None) -> bool:
    return axes is not None and {int(axis) % len(shape) for axis in np.ravel(axes)}.isdisjoint(_text_axes(shape))


def _along_axis(default: int) -> Callable[[Op], bool]:
    return lambda op: _across_features(op.shape(), [op.get("axis", default)])


def _normalizes(op: Op) -> bool:
    return _across_features(op.shape(), range(op.axis(-1), len(op.shape())))


def _sums(op: Op) -> bool:
    """Within each token, or over all of them."""
    axes = op.constant(1)
    if axes is None or not axes.size:
        return False
    return _across_features(op.shape(), axes) or set(_text_axes(op.shape())) <= set(axes % len(op.shape()))


def _looks_up(data: Shape, indices: Shape, axis: int) -> bool:
    return not _text_axes(data) or (not _text_axes(indices) and _across_features(data, [axis]))


def _multiplies(op: Op) -> bool:
    """Tokens by a matrix, or two matrices of tokens with each other, which sums over them."""
    if _text_axes(op.shape(1)):
        return bool(op.type == "Gemm" and op.get("transA") and not op.get("transB") and not op.input(2))
    return not op.get("transA") and len(op.shape(1)) == 2 and _across_features(op.shape(), [-1])


def _is_token_major(op: Op) -> bool:
    return _surroundings(op.shape())[:3] == (False, 1, 1) and op.facts[op.inputs[2]].shape == (BATCH,)


def _attends_within_texts(op: Op) -> bool:
    layouts = op.required_constant(8).tolist()
    seen = [[op.shape(slot)[axis] for axis in layouts[slot]] for slot in range(3)]
    return all(len(each) == 4 and (each[0], each[2]) == (BATCH, _TEXT) for each in seen)


# Whether a node of the operator works token by token, given that each of its tensors has tokens or no text at all.
_TOKENWISE: dict[str, Callable[[Op], bool]] = {
    **dict.fromkeys(ELEMENTWISE, lambda op: True),
    **dict.fromkeys(("QuickGelu", "AllReduce", "Transpose", "Expand", "Unsqueeze", "Max", "Min"), lambda op: True),
    **dict.fromkeys(("GeluGrad", "FastGeluGrad", "QuickGeluGrad", "ReluGrad", "LeakyReluGrad"), lambda op: True),
    **dict.fromkeys(("SigmoidGrad", "TanhGrad", "DivGrad"), lambda op: True),
    **dict.fromkeys(("Softmax", "LogSoftmax", "SoftmaxGrad_13", "LogSoftmaxGrad_13", "TopK"), _along_axis(-1)),
    **dict.fromkeys(("Concat", "ConcatTraining", "Split", "SplitTraining"), _along_axis(0)),
    **dict.fromkeys(("GatherElements", "GatherElementsGrad", "ScatterElements"), _along_axis(0)),
    **dict.fromkeys(("LayerNormalization", "LayerNormalizationGrad"), _normalizes),
    **dict.fromkeys(("SimplifiedLayerNormalization", "SimplifiedLayerNormalizationGrad"), _normalizes),
    **dict.fromkeys(("ReduceSum", "ReduceSumTraining"), _sums),
    **dict.fromkeys(("ReduceMean", "ReduceMax"), lambda op: _across_features(op.shape(), op.constant(1))),
    **dict.fromkeys(("Gemm", "MatMul", "FusedMatMul"), _multiplies),
    **dict.fromkeys(("Attention", "AttentionGrad"), _attends_within_texts),
    **dict.fromkeys(("ByToken", "TextAttention", "TextAttentionGrad"), lambda op: True),
    "Squeeze": lambda op: bool(op.input(1)),
    "Reshape": lambda op: _surroundings(op.shape()) == _surroundings(op.output_shape),
    "Slice": lambda op: _across_features(op.shape(), op.constant(3)),
    "SliceGrad": lambda op: _across_features(op.shape(), op.constant(4)),
    "Gather": lambda op: _looks_up(op.shape(), op.shape(1), op.get("axis", 0)),
    "GatherGrad": lambda op: _looks_up(op.output_shape, op.shape(1), op.get("axis", 0)),
    "MaskedDropout": _is_token_major,
}
# The input that holds the shape of the result.
_SHAPE_SLOTS = {"Reshape": 1, "Expand": 1, "SliceGrad": 1, "GatherElementsGrad": 1, "GatherGrad": 0}
# The masks of these stay as they are, and the kernels are told where the texts lie.
_TAKING_PLACES = {"MaskedDropout": (0,), "Attention": (0, 1, 2), "AttentionGrad": (0, 1, 2, 10)}
# The only inputs that take the second form, and the number of results that do.
_OPERANDS = _TAKING_PLACES | {"Split": (0,), "SplitTraining": (0,)}
_OPERANDS |= {"TextAttention": (0, 1, 2), "TextAttentionGrad": (0, 1, 2, 7, 8)}
_RESULTS = {"AttentionGrad": 3, "ConcatTraining": 1, "TextAttention": 1}
# These broadcast an input that is the same for all texts, such as a table of positions.
_BROADCASTING = (*ELEMENTWISE, "Expand", "Rotary", "RotaryGrad")


def unpad(model: ModelProto, facts: Facts, weights: Collection[str]) -> None:
    """Changes the graph, and adds to its facts. A pipeline's messages take the second form, if they can."""
    graph = model.graph
    ends = [*graph.input, *graph.output]
    prefixes = FROM_PREVIOUS, FROM_NEXT, TO_NEXT, TO_PREVIOUS
    messages = [each.name for each in ends if each.name.startswith(prefixes)]
    activations = dependents(model, [*weights, *messages])
    as_rows = {name: f"{name}/rows" for name in messages if _has_tokens(facts[name].shape)}
    rename_tensors(graph, as_rows)
    facts |= {rows: facts[name] for name, rows in as_rows.items()}
    forms = _Forms(model, facts)
    for each, name in ((each, each.name.removesuffix("/rows")) for each in ends if each.name in as_rows.values()):
        if name.startswith(prefixes[:2]):
            forms.take(each.name, name)
        each.CopyFrom(declare(name, facts[name].dtype, _as_tokens(facts[name].shape)))
    for node in graph.node:
        if activations.isdisjoint(node.input[:]) and as_rows.keys().isdisjoint(
            x.removesuffix("/rows") for x in node.input
        ):
            forms.n.made.append(node)
        elif not forms.add_on_counted_tokens(node) and not forms.add_on_tokens(node):
            forms.add_on_rows(node)
    for each in graph.output:
        if each.name in as_rows:
            forms.n.Identity(forms.tokens(as_rows[each.name]), output=each.name)
        else:
            forms.rows(each.name)
    facts |= {name: Fact(facts[name].dtype, _as_tokens(facts[name].shape)) for name in as_rows}
    replace_all(graph.node, forms.n.made)
    declare_places(model, [TOKEN_PLACES, TEXT_STARTS, *[COUNTED_TOKENS] * forms.counts_among_tokens])
    provide_sizes(model)
    remove_unused(model)


class _Forms:
    """Builds the new graph's nodes, and converts a tensor when a node first needs the form that it lacks."""

    def __init__(self, model: ModelProto, facts: Facts) -> None:
        self._model, self._facts, self.n = model, facts, Nodes("ortsweep/unpadded")
        fused = (name for fusion in all_fusions() for name in fusion.tokenwise)
        self._tokenwise = _TOKENWISE | dict.fromkeys(fused, lambda op: True)
        self._links, self.counts_among_tokens = Links(model), False
        self._tokens: dict[str, str] = {}
        self._lacking_rows: set[str] = set()
        self._positions = self.n.Mod(TOKEN_PLACES, sizes_tensor([_TEXT]))
        self._texts = self.n.Concat(sizes_tensor([_TEXT]), TEXT_STARTS, axis=0)

    def take(self, name: str, twin: str) -> None:
        """Notes that the tensor exists only in the second form, as `twin`."""
        self._tokens[name] = twin
        self._lacking_rows.add(name)

    def add_on_rows(self, node: NodeProto) -> None:
        for name in reads(node):
            self.rows(name)
        self.n.made.append(node)

    def add_on_counted_tokens(self, node: NodeProto) -> bool:
        """Returns False, and adds nothing, unless the node takes the rows whose labels count or puts them back."""
        is_taking = node.op_type == "Gather" and node.input[1] == COUNTED_PLACES
        if not is_taking and spreading(self._links, node) != (COUNTED_PLACES, sizes_tensor([_POSITIONS])):
            return False
        name = node.input[0] if is_taking else node.output[0]
        if name not in self._facts or self._facts[name].shape[0] != _POSITIONS:
            return False
        if is_taking:
            self.n.Gather(self.tokens(name), COUNTED_TOKENS, output=node.output[0])
        else:
            twin = spread(self.n, node.input[2], COUNTED_TOKENS, symbol(TOKENS), self._facts[name].dtype)
            self.take(name, self._declared(twin, name))
        self.counts_among_tokens = True
        return True

    def add_on_tokens(self, node: NodeProto) -> bool:
        """Returns False, and adds nothing, unless the node works token by token."""
        op, facts, shape_slot = Op(node, self._facts), self._facts, _SHAPE_SLOTS.get(node.op_type)
        slots = _OPERANDS.get(op.type) or [slot for slot, name in enumerate(op.inputs) if name and slot != shape_slot]
        results = [name for name in node.output[: _RESULTS.get(op.type)] if name]
        operands = [op.inputs[slot] for slot in slots]
        if op.type not in self._tokenwise or not all(name in facts for name in [*operands, *results]):
            return False
        with_text = [name for name in [*operands, *results] if _text_axes(facts[name].shape)]
        by_position = [
            name for name in with_text if name in operands and op.type in _BROADCASTING and self._is_table(name)
        ]
        if not any(name in operands for name in with_text) or (
            shape_slot is not None and not are_at_hand(op.output_shape)
        ):
            return False
        if not all(_has_tokens(facts[name].shape) or name in by_position for name in with_text):
            return False
        if not self._tokenwise[op.type](op):
            return False
        twin = NodeProto()
        twin.CopyFrom(node)
        for slot in slots:
            twin.input[slot] = self.tokens(op.inputs[slot]) if op.inputs[slot] in with_text else op.inputs[slot]
        if shape_slot is not None and node.output[0] in with_text:
            twin.input[shape_slot] = self._target(op)
        if op.type in _TAKING_PLACES:
            twin.input.append(TOKEN_PLACES if op.type == "MaskedDropout" else self._texts)
        for slot, name in enumerate(node.output):
            if name in with_text:
                twin.output[slot] = self._declared(f"{name}/tokens", name)
                self.take(name, twin.output[slot])
        self.n.made.append(twin)
        return True

    def _target(self, op: Op) -> str:
        shape = _as_tokens(op.output_shape)
        if op.type == "Reshape":
            return self.n.constant(np.array([size if isinstance(size, int) else -1 for size in shape], np.int64))
        return sizes_tensor(shape)

    def _is_table(self, name: str) -> bool:
        shape = self._facts[name].shape
        return [shape[axis] for axis in _text_axes(shape)] == [_TEXT]

    def _declared(self, twin: str, name: str, shape: Sequence[Size] | None = None) -> str:
        known = self._facts[name]
        self._facts[twin] = fact = Fact(known.dtype, _as_tokens(known.shape) if shape is None else tuple(shape))
        self._model.graph.value_info.append(declare(twin, fact.dtype, fact.shape))
        return twin

    def _order(self, name: str) -> list[int]:
        """The axes with the batch and the text first."""
        shape = self._facts[name].shape
        first = [shape.index(BATCH), shape.index(_TEXT)]
        return [*first, *(axis for axis in range(len(shape)) if axis not in first)]

    def _transposed(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else self.n.Transpose(x, perm=list(order))

    def tokens(self, name: str) -> str:
        """Returns the tensor's second form."""
        if name not in self._tokens:
            n, shape = self.n, self._facts[name].shape
            if self._is_table(name):
                twin = n.Gather(name, self._positions, axis=shape.index(_TEXT))
            elif shape[0] == _POSITIONS:
                twin = n.Gather(name, TOKEN_PLACES)
            else:
                order = self._order(name)
                features = [shape[axis] for axis in order[2:]]
                flat = n.Reshape(self._transposed(name, order), sizes_tensor([_POSITIONS, *features]), allowzero=1)
                taken = n.Gather(flat, TOKEN_PLACES)
                twin = self._transposed(n.Unsqueeze(taken, [0]), np.argsort(order).tolist())
            self._tokens[name] = self._declared(twin, name)
        return self._tokens[name]

    def rows(self, name: str) -> None:
        """Makes sure that the tensor exists under its own name."""
        if name not in self._lacking_rows:
            return
        self._lacking_rows.remove(name)
        n, fact, twin = self.n, self._facts[name], self._tokens[name]
        if fact.shape[0] == _POSITIONS:
            spread(n, twin, TOKEN_PLACES, _POSITIONS, fact.dtype)
            n.made[-1].output[0] = name
            return
        order = self._order(name)
        shape = [fact.shape[axis] for axis in order]
        flat = spread(n, n.Squeeze(self._transposed(twin, order), [0]), TOKEN_PLACES, _POSITIONS, fact.dtype)
        rows = n.Reshape(self._declared(flat, name, [_POSITIONS, *shape[2:]]), sizes_tensor(shape), allowzero=1)
        self._transposed(rows, np.argsort(order).tolist())
        n.made[-1].output[0] = name
