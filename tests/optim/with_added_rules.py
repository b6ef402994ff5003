"""Tests that need a process of their own, in which `added_rules/` is part of the package. See test_added_rules.py."""

import pytest
import torch

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.errors import UserError
from ortsweep.jobs.train import train
from ortsweep.memory.prediction import predict
from ortsweep.models.mlp import mlp
from ortsweep.sweep.expand import plan_sweep
from support import project
from support.layouts import layout

RATE, UPDATES, BATCH = 0.02, 5, 8
BASE = project.MLP | {
    "batch_size": 4,
    "global_batch_size": BATCH,
    "num_updates": UPDATES,
    "shuffle_data": False,
    "lr_params": {"initial_lr": RATE},
    "checkpoints_dir": "checkpoints",
    "checkpoint_period": 2,
}
RMSPROP = {"training_optimizer_name": "rmsprop", "optimizer": {"centered": True, "lambda": 0.1, "no_decay": []}}


def assert_trains_as(trial, data, make_optimizer, change_gradient=lambda gradient, update: gradient):
    module = project.load_into(mlp((5,), 3, [8]), project.weights_in(trial.inputs.model)).double()
    optimizer = make_optimizer(module.parameters())
    for update in range(UPDATES):
        x, labels = (torch.tensor(data[key][update * BATCH :][:BATCH]) for key in ("x", "labels"))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(x.double()), labels).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        for weight in module.parameters():
            weight.grad = change_gradient(weight.grad, update + 1)
        optimizer.step()
    for name, found in project.final_weights(trial).items():
        assert project.relative_error(found, module.state_dict()[name].numpy()) < 1e-4, name


@pytest.mark.parametrize("split", [{}, layout(dp=2, zero=2)], ids=["alone", "zero2"])
def test_it_trains_and_resumes_as_torchs_optimizer_does(split, workdir):
    data, _ = project.write_data()
    trial = project.crash_at(project.prepare(RMSPROP | split, BASE), 4)
    train(trial)
    assert trial.name.startswith("rmsprop-")
    options = {"alpha": 0.99, "momentum": 0.5, "centered": True, "weight_decay": 0.1}
    assert_trains_as(trial, data, lambda weights: torch.optim.RMSprop(weights, RATE, **options))

    (folder,) = workdir.glob("checkpoints/**/checkpoint_4")
    assert {key.partition("/")[0] for key in Checkpoint(4, folder).tensors()} == {
        *("weights", "squares", "velocities", "means")
    }
    undisturbed = project.run(RMSPROP | split | {"output_dir": "other", "checkpoints_dir": "its_own"}, BASE)
    assert project.same_bits(project.final_weights(trial), project.final_weights(undisturbed))

    plain = project.trial_of(split, BASE)
    with_moments, without = (predict(each.settings, trial.footprint, False)[0].state for each in (trial, plain))
    assert with_moments - without == 3 * 4 * -(-trial.footprint.stages[0].trained // trial.settings.ranks) > 0


@pytest.mark.parametrize("split", [{}, layout(dp=2)], ids=["alone", "dp2"])
def test_a_rule_gets_whole_matrices(split, workdir):
    data, _ = project.write_data()
    trial = project.run({"training_optimizer_name": "Rowwise"} | split, BASE)
    normalized = lambda gradient, update: torch.nn.functional.normalize(gradient, dim=-1) / update  # noqa: E731
    assert_trains_as(trial, data, lambda weights: torch.optim.SGD(weights, RATE), normalized)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"training_optimizer_name": "Rowwise"} | layout(dp=2, zero=1),
            "whole matrices, and `deepspeed_zero.stage: 1`",
        ),
        ({"training_optimizer_name": "Rowwise"} | layout(tp=2), "whole matrices, and `horizontal_parallel_size: 2`"),
        (RMSPROP | {"optimizer.beta": 0}, "RMSprop`, optimizer.beta must be above 0"),
        (RMSPROP | {"optimizer.centered": "very"}, "must be true or false"),
        (RMSPROP | {"optimizer.alpha": 0.5}, "optimizer.alpha.* no effect"),
        (RMSPROP | {"training_optimizer_name": "Adam"}, "optimizer.centered.* no effect"),
        ({"training_optimizer_name": "rmsprob"}, "RMSprop"),
    ],
)
def test_the_config_is_checked(settings, message, workdir):
    project.write_data()
    with pytest.raises(UserError, match=message):
        project.trial_of(settings, BASE)


def test_a_new_key_can_be_swept(workdir):
    project.write_data()
    sweep = {"training_optimizer_name": "RMSprop", "sweep": {"grid": {"optimizer.centered": [False, True]}}}
    assert [len(each.settings.update_rule.moments) for each in plan_sweep(BASE | sweep).trials.values()] == [2, 3]
