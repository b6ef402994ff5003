"""Turns each dense layer into one Gemm, whose gradient is two more with no transposed copy of the weight."""

from onnx import ModelProto, NodeProto

from ortsweep.ir.dims import Dim, is_fixed
from ortsweep.ir.edit import Nodes, attribute, remove_unused
from ortsweep.ir.facts import Facts
from ortsweep.ir.links import Links
from ortsweep.ir.rewrite import Op, Rewrites, apply_rewrites, reshaped
from ortsweep.ir.sizes import are_at_hand


def fuse_linear_layers(model: ModelProto, facts: Facts) -> None:
    """Replaces each product with a matrix of fixed shape, and the bias after it, by a Gemm. Changes the model."""
    links = Links(model)

    def is_dense(node: NodeProto) -> bool:
        if node.op_type != "MatMul":
            return False
        rows, weight = (facts[name].shape for name in node.input)
        can_be_restored = sum(isinstance(size, Dim) for size in rows) <= 1 or are_at_hand(rows)
        return len(weight) == 2 and len(rows) > 1 and can_be_restored and is_fixed(weight)

    def gemm(n: Nodes, product: NodeProto, *bias: str) -> str:
        x, weight = product.input
        rows = n.Reshape(x, [-1, facts[weight].shape[0]])
        source = links.producer(weight, "Transpose")
        if source and attribute(source, "perm", [1, 0]) == [1, 0]:
            result = n.Gemm(rows, source.input[0], *bias, transB=1)
        else:
            result = n.Gemm(rows, weight, *bias)
        return reshaped(n, result, facts[product.output[0]].shape)

    def with_bias(op: Op, n: Nodes) -> str | None:
        for product, bias in (op.inputs, op.inputs[::-1]):
            layer = links.producer(product)
            is_alone = sum(node.op_type not in ("Shape", "Size") for node in links.consumers(product)) == 1
            if is_alone and layer and is_dense(layer) and facts[bias].shape == facts[product].shape[-1:]:
                return gemm(n, layer, bias)
        return None

    apply_rewrites(
        model, Rewrites(Add=with_bias, MatMul=lambda op, n: gemm(n, op.node) if is_dense(op.node) else None), facts
    )
    remove_unused(model)
