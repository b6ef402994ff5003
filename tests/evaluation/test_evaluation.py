import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ortsweep.errors import UserError
from support import project
from support.project import final_weights, record, run, same_bits, table, write_data, write_shards

pytestmark = pytest.mark.usefixtures("workdir", "executor")

GPT = {"model": {}, "model.factory": "ortsweep.models.gpt:gpt", "model.args": {"width": 16, "layers": 1}}


def predictions(trial, inputs):
    model = onnx.load(trial.folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {model.graph.input[0].name: inputs})[0]


@pytest.mark.parametrize(("settings", "make"), [({}, project.classes), (GPT, project.tokens)])
def test_every_sample_once_with_dropout_off(settings, make):
    inputs, labels = write_data(make)[1].values()
    trial = run(settings | {"model.args.dropout": 0.5})
    scores = predictions(trial, inputs)
    scores, labels = scores.reshape(-1, scores.shape[-1]), labels.ravel()
    loss = torch.nn.functional.cross_entropy(torch.tensor(scores).double(), torch.tensor(labels)).item()
    found = record(trial, "evaluation.json")
    assert found["samples"] == 21
    assert (found["test_loss"], found["perplexity"]) == pytest.approx((loss, math.exp(loss)), rel=1e-6)
    assert found["accuracy"] == (scores.argmax(1) == labels)[labels != -100].mean()


@pytest.mark.parametrize(("loss", "figures"), [("bce_with_logits", {"accuracy"}), ("mse", set())])
def test_figures_only_where_they_apply(loss, figures):
    x = project.classes(40)["x"]
    write_shards("train", x=x, labels=x[:, 0] > 0)
    trial = run({"loss": loss, "test_data_dir": "train"})
    found = record(trial, "evaluation.json")
    assert found.keys() & {"accuracy", "perplexity"} == figures
    if figures:
        assert found["accuracy"] == ((predictions(trial, x)[:, 0] > 0) == (x[:, 0] > 0)).mean()


def test_periodic_evaluation_measures_that_updates_weights_and_changes_nothing():
    write_data()
    settings = {"model.args.dropout": 0.5}
    trial = run(settings | {"evaluation_period": 2, "num_updates": 5})
    rows = table(trial.folder / "evaluations.csv")
    assert [row["update"] for row in rows] == ["2", "4"]
    assert float(rows[1]["test_loss"]) == record(run(settings | {"num_updates": 4}), "evaluation.json")["test_loss"]
    assert same_bits(final_weights(trial), final_weights(run(settings | {"num_updates": 5, "output_dir": "plain"})))


def test_without_test_data_trials_are_ranked_by_training_loss():
    write_data()
    trial = run({"test_data_dir": None})
    assert trial.settings.sweep.metric == "train_loss"
    assert record(trial, "evaluation.json")["samples"] == 0
    assert record(trial, "training.json")["train_loss"] == project.metrics(trial, "loss")[-1]


def test_test_data_that_does_not_fit_stops_the_trial_before_its_first_update():
    write_shards("train", **project.classes(40))
    write_shards("test", x=np.zeros((2, 5), np.float32), labels=np.int64([0, 3]))
    with pytest.raises(UserError, match="test: 'labels' holds 3 in sample 1"):
        run()
    assert not (project.trial_of().folder / "metrics.csv").exists()
