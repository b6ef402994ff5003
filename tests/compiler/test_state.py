"""Dropout, BatchNorm and a fixed batch size, in files that ortsweep did not export."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from ortsweep.jobs.train import train
from ortsweep.store.programs import load_program
from support import project, user_files
from support.project import crash_at, final_weights, metrics, prepare, record, relative_error, run, same_bits
from support.user_files import BATCH, PATH, SETTINGS, UPDATES, after_sgd, as_tensor, parsed, predictions, random_weights

pytestmark = pytest.mark.filterwarnings("ignore")

WEIGHTS = random_weights(u=(5, 16), v=(16, 3))
RESUMED = {"output_dir": "resumed", "checkpoints_dir": "saved", "checkpoint_period": 2}


@pytest.fixture(autouse=True)
def data(workdir, executor):
    return project.write_data()


def assert_resumes_exactly(trial):
    resumed = crash_at(prepare(SETTINGS | RESUMED), 4)
    train(resumed)
    assert same_bits(final_weights(resumed), final_weights(trial))


@pytest.mark.parametrize(
    ("opset", "constants", "node"),
    [
        (11, "", "Dropout<ratio = 0.4>(h)"),
        (17, "<float r = {0.4}>", "Dropout(h, r)"),
        (17, "<float r = {0.4}, bool on = {1}>", "Dropout<seed = 1>(h, r, on)"),
    ],
)
def test_dropout_is_on_in_training_off_in_evaluation_and_exact_across_a_resume(data, opset, constants, node):
    onnx.save(parsed(f"{constants} {{ h = MatMul(x, u) d = {node} y = MatMul(d, v) }}", WEIGHTS, opset), PATH)
    same_batch = run(SETTINGS | {"batch_size": 40, "lr_params.initial_lr": 0})
    assert len(set(metrics(same_batch, "loss"))) == UPDATES

    trial, test = run(SETTINGS), data[1]
    scores = test["x"] @ final_weights(trial)["u"] @ final_weights(trial)["v"]
    assert relative_error(predictions(trial, test), scores) < 1e-5
    loss = functional.cross_entropy(torch.tensor(scores), torch.tensor(test["labels"])).item()
    assert record(trial, "evaluation.json")["test_loss"] == pytest.approx(loss, rel=1e-5)
    assert_resumes_exactly(trial)


@pytest.mark.parametrize(
    "options",
    [{"dynamo": False}, {"dynamo": True}, {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING}],
    ids=["torchscript", "dynamo", "training mode"],
)
def test_batch_norms_statistics_move_reach_the_model_and_survive_a_resume(data, options):
    """No exporter folds a BatchNorm that follows an activation. The two start with equal tensors, which get merged."""
    torch.manual_seed(0)
    layers = [nn.Linear(5, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4)]
    module = nn.Sequential(*layers, nn.Linear(4, 3))
    user_files.export(module.eval(), torch.zeros(2, 5), **options)
    norms = [module[2], module[5]]
    variances = [norm.running_var.clone() for norm in norms]  # tracing in training mode has moved them
    trial = run(SETTINGS)

    def forward(x, **weights):
        return torch.func.functional_call(module, weights, x)

    initial = {name: weight.detach().numpy().copy() for name, weight in module.named_parameters()}
    module.double().train()
    project.load_into(module, after_sgd(forward, initial, data[0]))
    for norm, variance in zip(norms, variances, strict=True):  # ONNX averages the biased one, PyTorch the unbiased
        left = 0.9**UPDATES * variance
        norm.running_var = (norm.running_var - left) * (BATCH - 1) / BATCH + left
    assert len(load_program(trial.inputs.artifacts).state) == 4
    expected = module.eval()(as_tensor(data[1]["x"])).detach().numpy()
    assert relative_error(predictions(trial, data[1]), expected) < 1e-5
    assert_resumes_exactly(trial)


def test_a_model_that_is_bound_to_its_batch_size_counts_every_sample_once(data, caplog):
    """Neither the 8 samples of a batch nor the 21 of the test set divide by 5."""
    rows = "<int64[5] rows = {0, 1, 2, 3, 4}> { h = MatMul(x, u) g = Gather(h, rows) y = MatMul(g, v) }"
    onnx.save(parsed(rows, WEIGHTS, inputs="float[5, 5] x", output="float[5, 3] y"), PATH)
    trial = run(SETTINGS)
    assert load_program(trial.inputs.artifacts).fixed_batch_size == 5
    assert "only runs batches of 5" in caplog.text

    expected, test = after_sgd(lambda x, u, v: x @ u @ v, WEIGHTS, data[0]), data[1]
    for name, found in final_weights(trial).items():
        assert name not in WEIGHTS or relative_error(found - WEIGHTS[name], expected[name] - WEIGHTS[name]) < 1e-4
    scores = test["x"] @ expected["u"] @ expected["v"]
    figures = record(trial, "evaluation.json")
    loss = functional.cross_entropy(torch.tensor(scores), torch.tensor(test["labels"])).item()
    assert figures["test_loss"] == pytest.approx(loss, rel=1e-5)
    assert figures["accuracy"] == pytest.approx(np.mean(scores.argmax(1) == test["labels"]))
