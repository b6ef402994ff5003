"""A mixture's routed form beside its dense one, in cases that transformers' usual models do not have."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from ortsweep.compiler.fusions.experts.lowering import lower_experts
from ortsweep.compiler.fusions.experts.routing import route_experts
from ortsweep.compiler.infer import infer_facts
from ortsweep.ir.edit import OPSET, Nodes, copy_of, declare
from ortsweep.ir.experts import is_routed
from ortsweep.runtime.onnxruntime import sessions
from support.native import normal

X, SHARES, UP, DOWN = normal((3, 6), (3, 2), (4, 6, 5), (4, 5, 6))
# One token picks an expert twice, another picks one that does not exist, and expert 1 gets no token.
INPUTS = {"x": X, "picks": np.array([[2, 2], [0, 4], [3, 0]]), "shares": SHARES, "up": UP, "down": DOWN}


def dense_and_routed(activation):
    n = Nodes("mixture")
    results = n.MatMul(activation(n, n.MatMul(n.Unsqueeze("x", [0]), "up")), "down")
    is_chosen = n.Cast(n.Equal("picks", np.arange(4).reshape(4, 1, 1)), to=TensorProto.FLOAT)
    n.ReduceSum(n.Mul(results, n.ReduceSum(n.Mul(is_chosen, "shares"), [-1])), [0], keepdims=0, output="y")
    inputs = [declare(name, each.dtype, each.shape) for name, each in INPUTS.items()]
    graph = helper.make_graph(n.made, "mixture", inputs, [declare("y", np.float32, X.shape)])
    dense = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    route_experts(routed := copy_of(dense), lambda model: infer_facts(model, [INPUTS]))
    return dense, routed


@pytest.mark.parametrize("natively", [False, True])
def test_any_picks_give_the_dense_result(natively):
    dense, routed = dense_and_routed(lambda n, x: n.Elu(x))
    assert is_routed(routed)
    lower_experts(routed, natively)
    actual, expected = (sessions.run(sessions.open_session(each, 1), INPUTS)["y"] for each in (routed, dense))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_experts_that_mix_their_tokens_stay_dense(caplog):
    dense, routed = dense_and_routed(lambda n, x: n.Softmax(x, axis=1))
    assert routed == dense
    assert "Every expert of a mixture runs on every token" in caplog.text and "Softmax" in caplog.text
