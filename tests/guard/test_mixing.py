"""Trials whose samples affect each other are not one recipe at different micro-batch sizes, and are ranked fairly."""

import shutil

import pytest
import torch

from ortsweep.forecasting.forecast import Forecast
from ortsweep.jobs import forecast
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.report.findings import remarks_on_ranking
from ortsweep.report.layouts import compare_layouts
from ortsweep.report.leaderboard import read_leaderboard
from ortsweep.store import products, records
from ortsweep.sweep.recipes import recipe_of
from support import modules, project, user_files
from support.layouts import layout
from support.mixers import FourAtOnce
from support.sweeps import planned, results_of

SIZES = {"batch_size": None, "global_batch_size": 16, "num_updates": 2, "sweep": {"grid": {"batch_size": [2, 16]}}}


@pytest.fixture(autouse=True)
def data(workdir):
    modules.write_data()


def config(name, **arguments):
    if hasattr(modules, name):
        return modules.config(name, **arguments)
    loss = {} if name == "LessTheMean" else {"loss": "model"}
    return modules.config(name) | {"model": {"factory": f"support.mixers:{name}", "args": arguments}} | loss


@pytest.mark.parametrize(
    ("name", "arguments", "ignored", "expected"),
    [
        ("OwnLoss", {}, slice(0), (False, None)),
        ("OwnLoss", {}, slice(0, 30), (True, 8)),
        ("Plain", {}, slice(0, 30), (False, None)),
        ("Normalized", {}, slice(0), (True, None)),
        ("Normalized", {"track_running_stats": False}, slice(0), (True, 8)),
        ("LessTheMean", {"modes": [True]}, slice(0), (True, None)),
        ("LessTheMean", {"modes": [False]}, slice(0), (False, 8)),
    ],
)
def test_the_guard_sees_whether_samples_mix(name, arguments, ignored, expected):
    for folder in ("train", "test"):
        shutil.rmtree(folder)
    modules.write_data(ignoring=ignored)
    verdict = guard(project.prepare({}, config(name, **arguments)))
    assert (verdict.mixes_samples, verdict.held_out_batch_size) == expected


def test_a_model_of_one_batch_size_is_one_recipe_at_its_multiples():
    user_files.export(FourAtOnce(), torch.zeros(4, 8), dynamo=False)
    base = config("Plain") | {"model": {}, "model_path": user_files.PATH, "global_batch_size": 16}
    assert guard(project.prepare({}, base)).mixes_samples
    two, four, eight = (recipe_of(project.trial_of({"batch_size": size}, base)) for size in (2, 4, 8))
    assert two != four == eight


def test_in_batch_negatives_are_measured_alike_and_not_called_one_point():
    plan = planned(SIZES | {"lr_params.initial_lr": 0}, config("InBatchNegatives"))
    small, large = trials = list(plan.trials.values())
    project.build(small)
    train(small)
    evaluate(small)  # as before the guard looked for it
    guard(small)
    assert products.evaluation(small).fault() == "the size of held-out batches changed"
    train(large)
    for trial in trials:
        evaluate(trial)
    assert records.training_loss(small.folder) < records.training_loss(large.folder) / 2
    assert len({each.score for each in results_of(plan)}) == 1  # since the weights are equal
    assert compare_layouts(results_of(plan)) == []
    remarks = " ".join(remarks_on_ranking(read_leaderboard(plan), plan))
    assert ("rounding" in remarks, "`batch_size` changes what is learnt" in remarks) == (False, True)


@pytest.mark.parametrize(("name", "left_out"), [("InBatchNegatives", 0), ("OwnLoss", 1)])
def test_the_forecast_leaves_out_only_trials_that_a_faster_one_stands_for(monkeypatch, name, left_out):
    plan = planned(SIZES | {"sweep.layouts": [1], "sweep.best_layouts": 1}, config(name))
    project.build(next(iter(plan.trials.values())))
    monkeypatch.setattr(forecast, "measure_network", lambda *_: True)
    monkeypatch.setattr(forecast, "forecast", lambda trials, *_: [Forecast(each, 1, 0) for each in trials])
    forecast.choose_layouts(plan, 1, None)
    assert len(records.read(plan.forecast_file)["left_out"]) == left_out


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [("Plain", {}, 1), ("Normalized", {}, 2), ("Plain", {"sharding.auto_sync_gradients": False}, 2)],
)
def test_replicas_that_go_their_own_way_make_another_recipe(name, settings, count):
    settings = settings | {"batch_size": 4, "global_batch_size": 16}
    trials = [project.trial_of(layout(dp=size) | settings, config(name)) for size in (2, 4)]
    project.build(trials[0])
    assert len(set(map(recipe_of, trials))) == count
