"""Turns each dense layer into one Gemm, whose gradient is two more with no transposed copy of the weight."""

from collections import defaultdict

from onnx import ModelProto, NodeProto

from ortsweep.ir.edit import Nodes, attribute, producers, remove_unused
from ortsweep.ir.facts import Facts
from ortsweep.ir.rules import Op, Rules, apply_rules, reshaped


def fuse_linear_layers(model: ModelProto, facts: Facts) -> None:
    made_by = producers(model)
    readers: dict[str, list[NodeProto]] = defaultdict(list)
    for node in model.graph.node:
        for name in node.input if node.op_type not in ("Shape", "Size") else []:
            readers[name].append(node)

    def is_dense(node: NodeProto | None) -> bool:
        if node is None or node.op_type != "MatMul":
            return False
        rows, weight = (facts[name].shape for name in node.input)
        varying = [isinstance(size, str) for size in rows]
        return len(weight) == 2 and len(rows) > 1 and sum(varying) <= 1 and all(isinstance(s, int) for s in weight)

    def gemm(n: Nodes, product: NodeProto, *bias: str) -> str:
        x, weight = product.input
        rows = n.Reshape(x, [-1, facts[weight].shape[0]])
        source = made_by.get(weight)
        if source and source.op_type == "Transpose" and attribute(source, "perm", [1, 0]) == [1, 0]:
            result = n.Gemm(rows, source.input[0], *bias, transB=1)
        else:
            result = n.Gemm(rows, weight, *bias)
        return reshaped(n, result, facts[product.output[0]].shape)

    def with_bias(op: Op, n: Nodes) -> str | None:
        for product, bias in (op.inputs, op.inputs[::-1]):
            is_alone = len(readers[product]) == 1
            if is_alone and is_dense(made_by.get(product)) and facts[bias].shape == facts[product].shape[-1:]:
                return gemm(n, made_by[product], bias)
        return None

    apply_rules(
        model, Rules(Add=with_bias, MatMul=lambda op, n: gemm(n, op.node) if is_dense(op.node) else None), facts
    )
    remove_unused(model)
