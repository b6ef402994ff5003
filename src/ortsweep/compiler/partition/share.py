"""What blocks, embeddings and the output layer have in common when tensor-parallel ranks share them."""

from collections.abc import Collection

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from ortsweep.compiler.partition.markers import OUT_OF_BLOCK
from ortsweep.ir.adapters import adapter_of, is_adapter
from ortsweep.ir.edit import Nodes
from ortsweep.ir.facts import Facts, dependents
from ortsweep.ir.linear_weights import weight_behind
from ortsweep.ir.links import Links
from ortsweep.ir.program import TENSOR_RANK
from ortsweep.ir.slicing import Slicing


class Unsplittable(Exception):
    """A part of the model has no division over the tensor-parallel ranks that gives the same result."""


class WholeModel:
    """The model before it is split."""

    def __init__(self, model: ModelProto, facts: Facts, weights: Collection[str], trainable: Collection[str]) -> None:
        self.model, self.facts, self.links, self.weights = model, facts, Links(model), weights
        self.position = {name: index for index, node in enumerate(model.graph.node) for name in node.output}
        self.weighted = dependents(model, weights)
        """The tensors that depend on a weight."""
        self.trained = dependents(model, trainable)
        """Those that depend on one that is trained."""
        self.from_data = dependents(model, (each.name for each in model.graph.input if each.name not in weights))
        """Those that depend on the samples."""
        products = {node.output[0] for node in model.graph.node if node.op_type == "Gemm"}
        self.after_layers = dependents(model, products & self.weighted)
        """Those that depend on a dense layer. Any other is cheap enough for each block to compute its own."""

    def is_layer(self, node: NodeProto) -> bool:
        """Whether the node is a dense layer of the model itself, and not one half of an adapter."""
        return node.op_type == "Gemm" and not is_adapter(node.input[1])

    def adapter_beside(self, layer: NodeProto) -> NodeProto | None:
        """Returns the Gemm in which an adapter's A reads the same features as this dense layer, if there is one."""
        a, _ = adapter_of(weight_behind(self.links, layer.input[1]))
        # It follows its layer, which tells the uses of a shared weight apart.
        later = (
            x for x in self.links.consumers(a, "Gemm") if self.position[x.output[0]] > self.position[layer.output[0]]
        )
        return next(later, None)


class Share:
    """One rank's nodes for a part of the model that ends at the node `last`. It changes nothing in the model."""

    kind: str  # what it is, for a message

    def __init__(self, whole: WholeModel, last: NodeProto, ranks: int) -> None:
        self.whole, self.ranks = whole, ranks
        self.n = Nodes(f"{last.output[0]}/share")
        self.slicings: dict[str, Slicing] = {}  # of the weights
        self.members: dict[str, NodeProto] = {last.output[0]: last}  # the nodes that it replaces, by first output
        self.results = [last.output[0]]  # the model's tensors that it writes, whole, on every rank

    def reads_whole(self) -> set[str]:
        """Returns the model's tensors of which it needs more than a slice."""
        made = {name for node in self.n.made for name in node.output}
        return {name for node in self.n.made for name in node.input} - made - self.slicings.keys()


def spread(n: Nodes, own: str, ranks: int, axes: int) -> str:
    """Gives a tensor with this many axes a further first one, with a place for each rank and zeros in the others'."""
    places = np.arange(ranks).reshape(-1, *[1] * axes)
    return n.Mul(n.Cast(n.Equal(places, TENSOR_RANK), to=TensorProto.FLOAT), own)


def joined(n: Nodes, own: str, ranks: int, axes: int) -> str:
    """Stacks all ranks' tensors, on every rank. It is a sum, which is the one collective that a graph can hold."""
    return n.Div(spread(n, own, ranks, axes), OUT_OF_BLOCK)
