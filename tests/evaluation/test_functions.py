"""The metrics under `metrics`: their values, in every layout, and what an edit of one makes again."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.evaluation.ranking_metrics import roc_auc
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.train import train
from ortsweep.report import charts
from ortsweep.report.leaderboard import read_leaderboard
from ortsweep.report.results import evaluations_of
from ortsweep.report.summary import summarize
from ortsweep.store import products
from ortsweep.store.compiled import is_language_model
from ortsweep.sweep.expand import plan_sweep
from ortsweep.sweep.halving import rivals_at, stopped_at
from ortsweep.sweep.promotion import promote
from ortsweep.training.learner import Learner
from support import project, split_models
from support.layouts import layout, trained
from support.sweeps import RATE, planned, results_of, swept

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

CODE = """
import numpy as np

def chosen(outputs, labels):
    return outputs[np.arange(len(labels)), labels]

def margin(outputs, labels):
    return np.mean(chosen(outputs, labels) - outputs.mean(1))

def by_place(outputs, labels):
    return chosen(outputs, labels) @ np.arange(len(labels))

def error(outputs, labels):
    return np.abs(outputs - labels).mean()

def several(outputs, labels):
    return {"a": 1}
"""
OWN = {"margin": "own.py:margin", "by_place": "own.py:by_place"}


@pytest.fixture(autouse=True)
def own_file(workdir, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own.py").write_text(CODE)


def edit(old, new):
    Path("own.py").write_text(Path("own.py").read_text().replace(old, new))


@pytest.mark.parametrize(
    ("words", "ranks"), [(50, layout(dp=2, tp=2, pp=2, zero=3)), (2053, layout(tp=2))], ids=["in layout", "split"]
)
def test_functions_get_every_counted_label_in_order(words, ranks):
    split_models.write_text(words)
    metrics = OWN | {"auc": "roc_auc", "top5_accuracy": "top5_accuracy"}
    evaluate(trial := trained(ranks | {"metrics": metrics}, split_models.config("Words", words=words)))
    test = Shards(Path("test")).read(np.arange(7), ["input_ids", "labels"])
    (scores,) = onnxruntime.InferenceSession(trial.paths.weights).run(None, {"input_ids": test["input_ids"]})
    counted = test["labels"] != -100
    scores, labels = scores[counted].astype(float), test["labels"][counted]
    chosen, probabilities = scores[np.arange(len(labels)), labels], softmax(scores, 1)
    expected = {
        "by_place": chosen @ np.arange(len(labels)),
        "auc": np.mean([roc_auc_score(labels == each, probabilities[:, each]) for each in set(labels)]),
        "top5_accuracy": np.mean((scores > chosen[:, None]).sum(1) < 5),
        "accuracy": np.mean(scores.argmax(1) == labels),
    }
    for found in (project.record(trial, "evaluation.json"), project.table(trial.folder / "evaluations.csv")[-1]):
        assert {name: float(found[name]) for name in expected} == pytest.approx(expected, rel=1e-4)
    assert is_language_model(trial.inputs.artifacts, None)


def test_roc_auc_is_that_of_scikit_learn():
    random = np.random.default_rng(0)
    scores, classes, tags = random.normal(size=(60, 3)), random.integers(0, 3, 60), random.integers(0, 2, (60, 3))
    assert roc_auc(scores, classes) == pytest.approx(roc_auc_score(classes, softmax(scores, 1), multi_class="ovr"))
    assert roc_auc(scores[:, :2], tags[:, 0]) == pytest.approx(roc_auc_score(tags[:, 0], scores[:, 1] - scores[:, 0]))
    assert roc_auc(scores[:, 0], tags[:, 0]) == pytest.approx(roc_auc_score(tags[:, 0], scores[:, 0]))
    assert roc_auc(scores, tags) == pytest.approx(roc_auc_score(tags, scores))
    assert np.isnan(roc_auc(scores, 0 * classes))


def test_a_regression_has_its_original_units():
    Path("a.csv").write_text("x,y\n" + "".join(f"{x},{1000 + 50 * x}\n" for x in range(30)))
    data = {"data": {"train": "a.csv", "standardize": True, "standardize_labels": True}, "loss": "mse"}
    trial = project.run(data | {"train_data_dir": None, "test_data_dir": None, "metrics.error": "own.py:error"})
    found = project.record(trial, "evaluation.json")
    assert found["error"] == pytest.approx(found["mae"], rel=1e-5)


def jobs_of_a_rerun(settings, monkeypatch):
    """Runs the jobs that the store finds due. Returns the plan, and the numbers of updates and of evaluations."""
    plan, made, evaluated, compute = planned(settings), [], 0, Learner.compute_gradients
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "compute_gradients", lambda *arguments: made.append(compute(*arguments)))
        for stop in plan.stops:
            for trial in (each for each in rivals_at(plan, stop) if products.training(each, stop).fault()):
                train(trial, stop=stop)
            promote(plan, stop)
        for trial in (each for each in plan.trials.values() if not stopped_at(plan, each)):
            if products.training(trial).fault():
                train(trial)
            if products.evaluation(trial).fault():
                evaluated += 1
                evaluate(trial)
    return plan, len(made), evaluated


def test_a_metric_ranks_a_search_and_an_edit_trains_only_what_it_steered(monkeypatch):
    project.write_data()
    project.write_shards("validation", **project.classes(30, seed=2))
    search = {"grid": {RATE: [1e-3, 0.3]}, "halving": {"stops": [0.5], "keep": 0.5}}
    settings = {"validation_data_dir": "validation", "evaluation_period": 1, "early_stopping.patience": 4}
    settings |= {"metrics": OWN, "sweep": search | {"metric": "margin", "direction": "max"}}
    summarize(plan := swept(settings))
    best, stopped = before = project.table(plan.output_dir / "summary.csv")
    assert (best[RATE], stopped["status"]) == ("0.3", "stopped")
    assert float(best["validation_margin"]) > float(stopped["validation_margin"])
    assert {"margin", "by_place", "perplexity"} <= best.keys()
    assert "Validation by place" in [chart["title"] for chart in charts.curves(read_leaderboard(plan))]
    assert not is_language_model(results_of(plan)[0].trial.inputs.artifacts, None)

    edit("import numpy", "# A remark\nimport numpy")
    assert jobs_of_a_rerun(settings, monkeypatch)[1:] == (0, 0)

    edit("chosen(outputs, labels) @", "-chosen(outputs, labels) @")
    plan, *jobs = jobs_of_a_rerun(settings, monkeypatch)
    assert jobs == [0, 1]
    for result, row in zip(results_of(plan), before, strict=True):
        assert result.found["validation_by_place"] == -float(row["validation_by_place"])
        *earlier, last = evaluations_of(result.trial)
        assert "validation_by_place" in last
        assert all("validation_by_place" not in each and "validation_margin" in each for each in earlier)

    edit("return outputs[", "return -outputs[")  # which `margin` calls
    plan, updates, _ = jobs_of_a_rerun(settings, monkeypatch)
    assert updates >= 2 * 3
    assert results_of(plan)[0].trial.settings.lr_params.initial_lr == 1e-3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"metrics.accuracy": "own.py:margin"}, "cannot have that name"),
        ({"metrics": ["f1"]}, "write `name: file.py:function`"),
        ({"metrics.a": "none.py:margin"}, "names no Python file"),
        ({"metrics": OWN, "sweep.metric": "margin"}, "needs `sweep.direction`"),
        ({"sweep.metric": "roc_auc", "loss": "mse"}, "cannot be measured with `loss: mse`"),
        ({"metrics": OWN, "test_data_dir": None}, "without test or validation data"),
    ],
)
def test_mistakes_in_the_config(given, message):
    project.write_data()
    with pytest.raises(UserError, match=message):
        project.trial_of(given)


@pytest.mark.parametrize("name", ["answer_f1", "reward_margin"])
def test_a_function_may_have_the_name_of_a_figure_that_its_trial_lacks(name):
    project.write_data()
    trial = project.run({"metrics": OWN | {name: OWN["margin"]}, "sweep": {"metric": name, "direction": "max"}})
    summarize(plan_sweep(trial.config))
    assert Path("results/summary.csv").read_text().splitlines()[0].split(",").count(name) == 1
    (row,) = project.table("results/summary.csv")
    assert float(row[name]) == float(row["margin"])


def test_mistakes_in_the_function_lose_no_training():
    project.write_data()
    for function, message in [("own.py:margni", "Did you mean 'margin'"), ("top5_accuracy", "always 1")]:
        with pytest.raises(UserError, match=message):
            trained({"metrics.a": function}, project.MLP)
    for function, message in [("own.py:several", "returned a dict"), ("own.py:error", r"failed \(ValueError")]:
        trial = trained({"metrics.a": function}, project.MLP)
        with pytest.raises(UserError, match=message):
            evaluate(trial)
    assert project.trial_of({"sweep.metric": "roc_auc"}).settings.metric.direction == "max"
    assert trial.name == project.trial_of().name
