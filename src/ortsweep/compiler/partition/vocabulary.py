"""Splits embeddings, and the output layer with its loss, over the vocabulary. Each rank has a range of the tokens."""

from collections.abc import Iterable
from contextlib import suppress

from onnx import NodeProto, TensorProto

from ortsweep.compiler.partition.markers import INTO_BLOCK, OUT_OF_BLOCK
from ortsweep.compiler.partition.share import Share, Unsplittable, WholeModel
from ortsweep.compiler.partition.split_loss import SplitLoss
from ortsweep.data.loader.feed import LABELS
from ortsweep.ir.dims import fixed_sizes
from ortsweep.ir.edit import attribute
from ortsweep.ir.exported import stops_gradient
from ortsweep.ir.output_layer import find_output_layer
from ortsweep.ir.program import TENSOR_RANK
from ortsweep.ir.rewrite import Op
from ortsweep.ir.slicing import Slicing
from ortsweep.objectives.cross_entropy import find_smoothing
from ortsweep.objectives.objective import SCOPE

_FEWEST_TOKENS = 1024  # a smaller table is not worth a message
_ALIGNMENT = 8  # of a slice that needs padding anyway. A GPU's 16-bit products are several times slower without it


def vocabulary_shares(whole: WholeModel, ranks: int) -> list[Share]:
    """Returns each lookup in a large table, and the output layer if it has many classes and the loss is ours."""
    shares: list[Share] = []
    for node in whole.model.graph.node:
        if kind := {"Gather": Embedding, "GatherElements": Head}.get(node.op_type):
            with suppress(Unsplittable):
                shares.append(kind(whole, node, ranks))
    return shares


def _tokens_of_a_rank(tokens: int, ranks: int) -> int:
    run = tokens // ranks if tokens % ranks == 0 else -(-tokens // (ranks * _ALIGNMENT)) * _ALIGNMENT
    if tokens < _FEWEST_TOKENS or run * (ranks - 1) >= tokens:
        raise Unsplittable
    return run


def _weight(whole: WholeModel, tensor: str, axes: int) -> str:
    """The weight that a tensor is. An export may give a tied one a second name."""
    while copy := whole.links.producer(tensor, "Identity"):
        if stops_gradient(copy):
            raise Unsplittable
        tensor = copy.input[0]
    if tensor not in whole.weights or len(whole.facts[tensor].shape) != axes:
        raise Unsplittable
    return tensor


class Embedding(Share):
    """Each rank looks up the tokens that it has, and gives zeros for the others. The ranks sum their results."""

    kind = "embedding"

    def __init__(self, whole: WholeModel, last: NodeProto, ranks: int) -> None:
        super().__init__(whole, last, ranks)
        n, op, table = self.n, Op(last, whole.facts), _weight(whole, last.input[0], axes=2)
        if op.axis() != 0 or op.inputs[1] not in whole.from_data:  # such as the positions, of which few are read
            raise Unsplittable
        size = fixed_sizes(op.shape())[0]
        run = _tokens_of_a_rank(size, ranks)
        self.slicings[table] = Slicing(0, run)
        tokens = n.Cast(op.inputs[1], to=TensorProto.INT64)
        tokens = n.Where(n.Less(tokens, 0), n.Add(tokens, size), tokens)
        is_own = n.Cast(n.Equal(n.Div(tokens, run), TENSOR_RANK), to=TensorProto.FLOAT)
        rows = n.Mul(n.Gather(table, n.Mod(tokens, run)), n.Unsqueeze(is_own, [-1]))
        n.Div(rows, OUT_OF_BLOCK, output=last.output[0])


class Head(Share):
    """The last dense layer, any scaling or capping of its logits, and the log-probability of each label.

    Its nodes only stand in for that, until `loss` replaces them.
    """

    kind = "output layer"

    def __init__(self, whole: WholeModel, choice: NodeProto, ranks: int) -> None:
        result, floor = find_smoothing(whole.links, whole.facts, choice)
        super().__init__(whole, whole.links.producer(result) or choice, ranks)
        logs = whole.links.producer(choice.input[0], "LogSoftmax")
        if not logs or not self._chooses_by_the_labels(choice) or len(whole.facts[logs.input[0]].shape) != 2:
            raise Unsplittable
        if len(whole.links.consumers(logs.output[0])) != 1 + bool(floor):  # the loss needs more of them than that
            raise Unsplittable
        classes = whole.facts[logs.input[0]].shape[1]
        if not isinstance(classes, int) or Op(logs, whole.facts).axis(-1) != 1:
            raise Unsplittable
        run = _tokens_of_a_rank(classes, ranks)
        if (layer := find_output_layer(whole.links, whole.facts, logs.input[0])) is None:
            raise Unsplittable
        dense, offsets = Op(layer.product, whole.facts), layer.offsets
        keeps_classes = all(whole.facts[name].shape[-1:] == (classes,) for name in layer.between)
        if dense.type != "Gemm" or layer.bias != dense.input(2) or not keeps_classes:
            raise Unsplittable
        if offsets is not None and (offsets.size, *offsets.shape[-1:]) != (classes, classes):
            raise Unsplittable
        class_axis, offsets = 1 - dense.get("transB", 0), None if offsets is None else offsets.ravel()
        weights = [_weight(whole, name, axes) for name, axes in zip(dense.inputs[1:], (2, 1), strict=False) if name]
        if any(whole.facts[bias].shape != (classes,) for bias in weights[1:]):
            raise Unsplittable
        self.slicings |= zip(weights, (Slicing(class_axis, run), Slicing(0, run)), strict=False)
        features = fixed_sizes(dense.shape(1))[1 - class_axis]
        self.loss = SplitLoss(
            dense.output_shape[0], features, classes, run, ranks, class_axis, layer.shaping, offsets, floor
        )
        x = self.n.Div(dense.x, INTO_BLOCK) if dense.x in whole.trained else dense.x
        self.loss.stand_in(self.n, [x, *weights], result)

    def _chooses_by_the_labels(self, choice: NodeProto) -> bool:
        """Whether this is the node of `objectives/cross_entropy.py`, and not a loss that the model has made itself."""
        counted = self.whole.links.producer(choice.input[1], "Where")
        rows = counted and self.whole.links.producer(counted.input[1], "Reshape")
        is_ours = choice.output[0].startswith(f"{SCOPE}/") and attribute(choice, "axis", 0) == 1
        return bool(is_ours and rows and rows.input[0] == LABELS)


def loss_of(shares: Iterable[Share]) -> SplitLoss | None:
    """Returns the loss of the output layer, if that is among these shares."""
    return next((share.loss for share in shares if isinstance(share, Head)), None)
