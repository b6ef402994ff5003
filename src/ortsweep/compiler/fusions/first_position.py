"""Where a head reads only each text's first position, as a classifier does, the layers before it compute only that.

This reaches back to the last node that mixes positions, which is the last attention. Backwards, the gradients up to
there are zero at all other positions. So a tensor of that region gets a twin, in which the text has one position.
"""

from collections.abc import Sequence

import numpy as np
from onnx import ModelProto, NodeProto

from ortsweep.compiler.fusions.fusion import Fusion
from ortsweep.compiler.partition.operators import ELEMENTWISE
from ortsweep.ir.dims import BATCH, Shape, Size, is_fixed, is_regular, product
from ortsweep.ir.edit import Nodes, declare, reads, remove_unused, replace_all
from ortsweep.ir.facts import Fact, Facts
from ortsweep.ir.places import spread
from ortsweep.ir.rewrite import Op, reshaped
from ortsweep.ir.sizes import provide_sizes, sizes_tensor

_OF_ACTIVATIONS = ("GeluGrad", "FastGeluGrad", "QuickGeluGrad", "ReluGrad", "SigmoidGrad", "TanhGrad")
_NORMS = ("LayerNormalization", "LayerNormalizationGrad")
# These give zeros where their first input has zeros.
_LINEAR = (*_OF_ACTIVATIONS, "LayerNormalizationGrad", "MaskedDropout", "Reshape", "Identity", "Neg")
# How many of their first inputs may have positions. For other operators, all may.
_OPERANDS = {"MaskedDropout": 1, "Reshape": 1, "Gather": 1, "GatherGrad": 0}


def _keep_first_position(model: ModelProto, facts: Facts) -> None:
    ops = (Op(node, facts) for node in model.graph.node if node.op_type == "Gather")
    if head := next((op for op in ops if _takes_first(op, op.x)), None):
        _Region(model, facts, head.shape()[1]).narrow()


def _takes_first(op: Op, whole: str) -> bool:
    """Whether a Gather, or its gradient, is of `whole[:, 0]`."""
    known, index = op.facts.get(whole), op.constant(1)
    if not known or known.dtype != np.float32 or len(known.shape) < 3 or not is_regular(known.shape):
        return False
    is_first = index is not None and index.ndim == 0 and index == 0 and op.get("axis", 0) == 1
    return bool(is_first) and known.shape[0] == BATCH and known.shape[1] != 1 and is_fixed(known.shape[2:])


class _Region:
    """The nodes that can work on the first of `length` positions."""

    def __init__(self, model: ModelProto, facts: Facts, length: Size) -> None:
        self._model, self._facts, self._length, self._positions = model, facts, length, product([BATCH, length])
        self._n, self._twins = Nodes("ortsweep/first_position"), dict[str, str]()
        end, step = (self._n.Squeeze(sizes_tensor([size])) for size in (self._positions, length))
        self._places = self._declared(self._n.Range(0, end, step), (BATCH,), np.dtype(np.int64))

    def narrow(self) -> None:
        ops = [Op(node, self._facts) for node in self._model.graph.node]
        inside, sparse = set[int](), set[str]()  # the second are zero at all other positions
        for number, op in enumerate(ops):
            if self._is_edge(op, "GatherGrad", op.node.output[0]) or self._keeps_zeros(op, sparse):
                inside.add(number)
                sparse.update(filter(self._axes, op.node.output))
        needed_whole = {each.name for each in self._model.graph.output}
        for number, op in reversed(list(enumerate(ops))):
            if self._is_edge(op, "Gather", op.x) or (needed_whole.isdisjoint(op.node.output) and self._is_local(op)):
                inside.add(number)
            narrowed = set(filter(self._axes, self._operands(op))) if number in inside else set()
            needed_whole.update(set(reads(op.node)) - narrowed)
        if not any(ops[number].type == "Gemm" for number in inside):
            return
        for number, op in enumerate(ops):
            if number not in inside:
                self._n.made.append(op.node)
                continue
            self._add_twin(op)
            for name in op.node.output:
                if name in sparse and name in needed_whole:
                    self._add_whole(name)
        replace_all(self._model.graph.node, self._n.made)
        provide_sizes(self._model)
        remove_unused(self._model)

    def _axes(self, tensor: str) -> int:
        """How many leading axes number the tensor's positions. It is 0 for one without them."""
        shape = self._facts[tensor].shape if tensor in self._facts else ()
        return 2 if shape[:-1][:2] == (BATCH, self._length) else int(shape[:1] == (self._positions,))

    def _is_edge(self, op: Op, operator: str, whole: str) -> bool:
        return op.type == operator and _takes_first(op, whole) and self._axes(whole) == 2

    def _is_local(self, op: Op) -> bool:
        """Whether each position of the node's first result comes from that position of its inputs alone."""
        axes, operands = self._axes(op.node.output[0]), [x for x in self._operands(op) if x]
        if not axes or not all(name in self._facts for name in [*operands, *filter(None, op.node.output)]):
            return False
        if op.type in ("MaskedDropout", "Reshape"):
            return bool(self._axes(op.x)) and is_fixed(op.output_shape[axes:])
        if op.type == "Gemm":
            is_plain = not op.get("transA") and not self._axes(op.inputs[1])
            return is_plain and (not op.input(2) or len(op.shape(2)) < 2)
        if op.type in _NORMS:
            return op.axis(-1) >= axes and all(self._axes(x) or len(self._facts[x].shape) == 1 for x in operands)
        features = len(op.output_shape) - axes
        return op.type in (*ELEMENTWISE, *_OF_ACTIVATIONS, "QuickGelu") and all(
            self._fits(name, axes, features) for name in operands
        )

    def _fits(self, operand: str, axes: int, features: int) -> bool:
        """Whether it has the positions of an elementwise node's result, or is the same for all of them."""
        shape = self._facts[operand].shape
        if self._axes(operand):
            return (self._axes(operand), len(shape)) == (axes, axes + features)
        return len(shape) <= features or shape[-features - 1] == 1

    def _keeps_zeros(self, op: Op, sparse: set[str]) -> bool:
        """Whether the other positions give only zeros, or add nothing to a sum."""
        if sparse.isdisjoint(op.inputs):
            return False
        if op.type == "ReduceSum":
            axes = op.constant(1)
            return axes is not None and set(range(self._axes(op.x))) <= set(axes.tolist())
        if op.type == "Gemm" and op.get("transA"):
            is_plain = not op.get("transB") and not op.input(2) and not self._axes(op.node.output[0])
            return is_plain and all(self._axes(name) == 1 for name in op.inputs[:2])
        if not self._is_local(op):
            return False
        if op.type in ("Add", "Sub"):
            return sparse.issuperset(op.inputs)
        return op.type == "Mul" or (op.x in sparse and (op.type in _LINEAR or (op.type == "Gemm" and not op.input(2))))

    def _operands(self, op: Op) -> Sequence[str]:
        return op.inputs[: _OPERANDS.get(op.type)]

    def _add_twin(self, op: Op) -> None:
        n, result = self._n, op.node.output[0]
        if op.type == "Gather":
            n.Squeeze(self._twin(op.x), [1], output=result)
        elif op.type == "GatherGrad":
            self._note_twin(result, n.Unsqueeze(op.inputs[2], [1]))
        elif op.type == "Reshape":
            self._note_twin(result, reshaped(n, self._twin(op.x), self._narrowed(result)))
        else:
            twin = NodeProto()
            twin.CopyFrom(op.node)
            for slot, name in enumerate(self._operands(op)):
                twin.input[slot] = self._twin(name) if self._axes(name) else name
            if op.type == "MaskedDropout":  # whose mask stays that of all positions
                twin.input.append(self._places)
            twin.output[:] = [self._note_twin(x, f"{x}/first") if self._axes(x) else x for x in op.node.output]
            n.made.append(twin)

    def _twin(self, name: str) -> str:
        if name not in self._twins:
            places, axis = ([0], 1) if self._axes(name) == 2 else (self._places, 0)
            self._note_twin(name, self._n.Gather(name, places, axis=axis))
        return self._twins[name]

    def _add_whole(self, name: str) -> None:
        n, (dtype, shape), twin = self._n, (self._facts[name].dtype, self._facts[name].shape), self._twins[name]
        if self._axes(name) == 1:
            spread(n, twin, self._places, self._positions, dtype)
        else:
            flat = spread(n, n.Squeeze(twin, [1]), self._places, self._positions, dtype)
            sizes = n.Concat(sizes_tensor(shape[:2]), n.Shape(twin, start=2), axis=0)
            n.Reshape(self._declared(flat, (self._positions, *shape[2:]), dtype), sizes)
        n.made[-1].output[0] = name

    def _narrowed(self, name: str) -> Shape:
        axes = self._axes(name)
        return (BATCH, 1)[:axes] + self._facts[name].shape[axes:]

    def _note_twin(self, name: str, twin: str) -> str:
        self._twins[name] = self._declared(twin, self._narrowed(name), self._facts[name].dtype)
        return twin

    def _declared(self, name: str, shape: Shape, dtype: np.dtype) -> str:
        self._facts[name] = Fact(dtype, shape)
        self._model.graph.value_info.append(declare(name, dtype, shape))
        return name


FUSION = Fusion(1000, native=_keep_first_position)  # last, since the other patterns are of whole tensors
