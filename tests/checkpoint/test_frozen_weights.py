"""Checkpoints refer to frozen weights, and whoever starts from one still gets their exact values."""

import shutil

import numpy as np
import pytest
import torch

from ortsweep.checkpoint.format import Checkpoint
from ortsweep.errors import UserError
from ortsweep.jobs.train import train
from ortsweep.training.learner import Learner
from support import project
from support.layouts import layout
from support.project import final_weights, same_bits, weights_in

pytestmark = pytest.mark.usefixtures("data")

FIRST_LAYER = ["1.weight", "1.bias"]
FROZEN = {"weights_not_to_train": FIRST_LAYER, "training_optimizer_name": "Adam", "num_updates": 2}
NARROW = {"use_mixed_precision": True, "use_bfloat16": True}


@pytest.fixture
def data(workdir):
    project.write_data()


def last_checkpoint(trial):
    return Checkpoint.all_in(trial.paths.checkpoints)[0]


def continuing(trial):
    return {"checkpoint_to_load_path": str(last_checkpoint(trial).folder), "num_updates": 4}


def first_layer(weights):
    return {name: weights[name] for name in FIRST_LAYER}


def test_only_16_bits_are_held_and_nothing_is_saved_but_the_model_is_exact(executor, monkeypatch):
    types, apply = {}, Learner.apply_gradients

    def noting(learner, update, stop):
        types.update({name: each.dtype for name, each in learner.state.buffers().items() if name.startswith("1.")})
        return apply(learner, update, stop)

    monkeypatch.setattr(Learner, "apply_gradients", noting)
    trial = project.run(FROZEN | NARROW)
    assert types == {"1.weight/half": torch.bfloat16, "1.bias": torch.float32}
    checkpoint = last_checkpoint(trial)
    assert not [key for key in checkpoint.tensors() if "/1." in key]
    assert checkpoint.reference()["weights"].keys() == set(FIRST_LAYER)
    initial = weights_in(trial.inputs.artifacts / "inference_model.onnx")
    assert same_bits(first_layer(final_weights(trial)), first_layer(initial))

    # The first update sees the same numbers whether the layer is frozen or not.
    everything = project.run(FROZEN | NARROW | {"weights_not_to_train": []})
    assert project.metrics(trial, "loss")[0] == pytest.approx(project.metrics(everything, "loss")[0], rel=5e-3)


def test_another_seed_gets_the_frozen_weights_of_the_checkpoint(workdir):
    parent, unshuffled = project.run(FROZEN | {"shuffle_data": False}), FROZEN | {"shuffle_data": False}
    expected = final_weights(project.run(unshuffled | {"num_updates": 4}))
    assert same_bits(final_weights(project.run(unshuffled | continuing(parent) | {"seed": 1})), expected)

    thawed = unshuffled | continuing(parent) | {"weights_not_to_train": [], "num_updates": 2, "seed": 2}
    assert same_bits(final_weights(project.run(thawed)), final_weights(parent))

    (workdir / "results").rename("moved")
    moved = {
        "checkpoint_to_load_path": f"moved/trials/{parent.name}/checkpoints/checkpoint_2",
        "num_updates": 4,
        "seed": 1,
    }
    assert same_bits(final_weights(project.run(unshuffled | moved)), expected)


def test_without_its_artifacts_a_checkpoint_needs_a_model_with_the_same_frozen_weights():
    parent = project.run(FROZEN | {"output_dir": "earlier"})
    shutil.rmtree(parent.inputs.artifacts)
    expected = final_weights(project.run(FROZEN | {"num_updates": 4}))
    assert same_bits(final_weights(project.run(FROZEN | continuing(parent))), expected)
    with pytest.raises(UserError, match=r"refers to the frozen weights .*1\.weight.* no longer has them"):
        project.run(FROZEN | continuing(parent) | {"seed": 1})


@pytest.mark.parametrize("settings", [{}, NARROW | layout(dp=2, zero=3) | {"batch_size": 4}], ids=["plain", "zero3"])
def test_a_weight_that_was_trained_and_then_frozen_outlives_its_source(settings):
    parent = project.run({"training_optimizer_name": "Adam", "num_updates": 2})
    trained = first_layer(final_weights(parent))
    initial = weights_in(parent.inputs.artifacts / "inference_model.onnx")
    assert not np.array_equal(trained["1.weight"], initial["1.weight"])
    child = FROZEN | settings | continuing(parent)
    expected = final_weights(project.run(child | {"output_dir": "undisturbed"}))
    assert same_bits(first_layer(expected), trained)

    trial = project.prepare(child | {"checkpoints_dir": "saved", "checkpoint_period": 3})
    project.crash_at(trial, 4)
    shutil.rmtree(parent.folder)
    train(trial)
    assert same_bits(final_weights(trial), expected)
    grandchild = project.run(FROZEN | continuing(trial) | {"num_updates": 5})
    assert same_bits(first_layer(final_weights(grandchild)), trained)


def test_initial_values_that_a_checkpoint_holds_are_referred_to_from_then_on():
    """As after a checkpoint of the first format, which held all frozen weights."""
    parent = project.run({"lr_params.initial_lr": 0, "num_updates": 2})
    assert "weights/1.weight" in last_checkpoint(parent).tensors()
    checkpoint = last_checkpoint(project.run(FROZEN | continuing(parent)))
    assert "weights/1.weight" not in checkpoint.tensors()
    assert checkpoint.reference()["weights"].keys() == set(FIRST_LAYER)
