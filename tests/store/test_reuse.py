"""After an edit, Snakemake deletes the outputs of every job below it. Which of those must then train again?"""

import os
import shutil

import pytest

from ortsweep.jobs.prune_sweep import prune_sweep
from ortsweep.jobs.train import train
from ortsweep.training.learner import Learner
from support import project
from support.sweeps import RATE, results_of, swept

SEARCH = {
    "num_updates": 8,
    "validation_data_dir": "validation",
    "retention.keep_trials": 1,
    "sweep": {"grid": {RATE: [1e-3, 0.1, 0.3, 0.5]}, "halving": {"stops": [0.25, 0.5], "keep": 0.6}},
}
WHOLE_SEARCH = 2 + 4 + 8 + 8  # updates


@pytest.fixture
def plan(workdir):
    project.write_data()
    project.write_shards("validation", **project.classes(30, seed=2))
    prune_sweep(plan := swept(SEARCH))
    return plan


def updates_of_a_rerun(plan, monkeypatch):
    outputs = ("model.onnx", "training.json", "perf.json", "evaluation.json", "stops/*.json")
    for trial in plan.trials.values():
        project.build(trial)
        for path in [path for pattern in outputs for path in trial.folder.glob(pattern)]:
            path.unlink()
    made, compute = [], Learner.compute_gradients
    monkeypatch.setattr(Learner, "compute_gradients", lambda *arguments: made.append(compute(*arguments)))
    swept(SEARCH)
    return len(made)


def replace(folder):
    shutil.rmtree(folder)
    project.write_shards(folder, **project.classes(25, seed=7))


def test_new_test_data_trains_nothing(plan, monkeypatch):
    before = results_of(plan)
    weights = project.final_weights(before[1].trial)
    replace("test")
    assert updates_of_a_rerun(plan, monkeypatch) == 0
    after = results_of(plan)
    assert [(each.name, each.status, each.score) for each in after] == [(x.name, x.status, x.score) for x in before]
    assert after[1].found["samples"] == 25
    assert project.same_bits(project.final_weights(after[1].trial), weights)


def test_new_validation_data_is_measured_at_every_stop(plan, monkeypatch):
    def figures():
        return {project.record(trial, "stops/0.25.json")["validation_loss"] for trial in plan.trials.values()}

    before = figures()
    replace("validation")
    assert updates_of_a_rerun(plan, monkeypatch) > 0
    assert figures().isdisjoint(before)


def test_new_training_data_trains_everything(plan, monkeypatch):
    replace("train")
    assert updates_of_a_rerun(plan, monkeypatch) == WHOLE_SEARCH


def test_a_model_that_was_overwritten_is_trained_again(plan, monkeypatch):
    pruned = results_of(plan)[1].trial
    weights = project.final_weights(pruned)
    (pruned.folder / "model.onnx").write_bytes(b"edited in place")
    assert updates_of_a_rerun(plan, monkeypatch) == 8
    assert project.same_bits(project.final_weights(pruned), weights)


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 100)], ids=["deleted", "cut short"])
def test_lost_best_weights_are_trained_again(workdir, harm):
    project.write_data()
    trial = project.run({"validation_data_dir": "test", "export_best_weights": True, "evaluation_period": 2})
    weights = project.final_weights(trial)
    for path in (trial.folder / "model.onnx", trial.folder / "kept/model.onnx", *trial.folder.glob("best_weights/*")):
        harm(path)
    train(trial)
    assert project.same_bits(project.final_weights(trial), weights)
