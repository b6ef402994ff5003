"""Each operator's gradient against PyTorch autograd in float64."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from ortsweep.compiler.autodiff.expand import EXPANSIONS
from ortsweep.compiler.autodiff.expand.elementwise import DERIVATIVES
from ortsweep.evaluation.evaluator import Evaluator
from ortsweep.ir.gradient_path import BUILT_IN
from ortsweep.ir.model_file import read_weights
from ortsweep.runtime.device import Machine
from ortsweep.store.programs import load_program
from support import operator_cases
from support.gradients import gradients_of
from support.operator_cases import CASES, SHAPE
from support.portable import training_only_operators
from support.project import relative_error
from support.targets import targets_of

SAMPLES = 5  # not one of the batch sizes that the compiler tries


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.operator)
def test_gradient(workdir, caplog, case):
    random = np.random.default_rng(0)
    shapes = {"w": SHAPE} | case.weights
    weights = {name: np.asarray(random.standard_normal(shape) * 0.7, np.float32) for name, shape in shapes.items()}
    data = random.standard_normal((SAMPLES, *SHAPE), np.float32)
    header = f'<ir_version: 10, opset_import: ["": {case.opset}]> g (float[n, 4, 6, 5] data) => (float[] y)'
    model = onnx.parser.parse_model(f"{header} {{ x = Mul(data, w) {case.body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in weights.items())
    onnx.save(model, "model.onnx")

    leaves = {name: torch.tensor(values).double().requires_grad_() for name, values in weights.items()}
    result = case.torch(torch.tensor(data) * leaves["w"], *(leaves[name] for name in case.weights))
    labels = random.standard_normal((SAMPLES, result.numel() // SAMPLES), np.float32)
    (result.reshape(labels.shape) - torch.tensor(labels)).square().mean().backward()

    trial, found = gradients_of("model.onnx", {"data": data, "labels": labels}, "mse", weights_to_train=list(weights))
    assert training_only_operators(trial) == set()
    for target, gradients in found.items():
        for name, leaf in leaves.items():
            assert relative_error(gradients[name], leaf.grad.numpy()) < 1e-4, (target, name)
    assert "finite differences" not in caplog.text

    # The graph that evaluates is translated by itself, with the operator as the user wrote it.
    program = load_program(trial.inputs.artifacts)
    assert targets_of(trial).torch_obstacle() is None
    machines = (Machine(name, None, 1) for name in ("torch", "onnxruntime"))
    actual, expected = (
        Evaluator(trial.inputs, trial.inputs.data.train, trial.settings.batch_size, program, each).measure(
            initial(trial, program)
        )
        for each in machines
    )
    assert actual == pytest.approx(expected, rel=1e-4)


def initial(trial, program):
    return read_weights(trial.inputs.artifacts / "inference_model.onnx", program)


def test_every_operator_that_is_let_through_has_a_case():
    let_through = {*BUILT_IN, *DERIVATIVES, *EXPANSIONS} - {"FastGelu"}  # which is what Gelu becomes
    assert let_through - {case.operator for case in CASES} == set()


def test_the_table_in_the_docs_is_current():
    text = (Path(__file__).parents[2] / "docs/operators.md").read_text()
    assert text == operator_cases.page(text), "run `make reference`"
