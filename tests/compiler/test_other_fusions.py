"""Graphs in which RMSNorm and cross-entropy stand in unusual company."""

from unittest import mock

import numpy as np
import onnx
import pytest

from ortsweep.errors import UserError
from support import project, user_files
from support.gradients import gradients_of, torch_operators
from support.project import relative_error

pytestmark = pytest.mark.usefixtures("workdir")


def agreeing_operators(model, loss):
    onnx.save(model, "model.onnx")
    trial, found = gradients_of("model.onnx", project.classes(5), loss, weights_to_train=["w?"])
    for name, expected in found["cpu"].items():
        assert relative_error(found["torch"][name], expected) < 1e-5, name
    return torch_operators(trial)


def test_two_norms_of_one_tensor():
    norm = "a{0} = Add(m, e{0}) r{0} = Sqrt(a{0}) n{0} = Div(h, r{0}) y{0} = Mul(n{0}, w{0})"
    body = f"""<float two = {{2}}, float e1 = {{0.001}}, float e2 = {{0.1}}> {{
        h = MatMul(x, w0) s = Pow(h, two) m = ReduceMean<axes = [1]>(s)
        {norm.format(1)} {norm.format(2)} y = Mul(y1, y2) }}"""
    weights = user_files.random_weights(w0=(5, 3), w1=(3,), w2=(3,))
    assert "RmsNormGrad" in agreeing_operators(user_files.parsed(body, weights), "cross_entropy")


def test_a_product_of_two_losses():
    loss = "s{0} = MatMul(x, w{0}) l{0} = SoftmaxCrossEntropyLoss(s{0}, labels)"
    header = '<ir_version: 10, opset_import: ["": 17]> g (float[n, 5] x, int64[n] labels) => (float y)'
    model = onnx.parser.parse_model(f"{header} {{ {loss.format(1)} {loss.format(2)} y = Mul(l1, l2) }}")
    weights = user_files.random_weights(w1=(5, 3), w2=(5, 3))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in weights.items())
    assert "LogSoftmaxGrad_13" in agreeing_operators(model, "model")


def test_a_pass_that_fails_stops_only_the_torch_executor(monkeypatch):
    monkeypatch.setattr("ortsweep.compiler.targets.building.finish_for_torch", mock.Mock(side_effect=KeyError("k")))
    project.write_data()
    assert np.isfinite(project.metrics(project.run({"executor": "onnxruntime"}), "loss")).all()
    with pytest.raises(UserError, match="its compiler failed with KeyError"):
        project.prepare({"executor": "torch"})
