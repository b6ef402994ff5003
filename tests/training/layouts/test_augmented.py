"""`data.augment` in whole trials: against PyTorch, across layouts, and after a crash."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from ortsweep.data.loader.augmentation.mixup import PARTNER_SHARE
from ortsweep.data.loader.feed import Feed
from ortsweep.data.shards.reader import Shards
from ortsweep.ir.program import INFERENCE_MODEL
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.takeover import take_over_from_twin
from ortsweep.jobs.train import train
from ortsweep.models.mlp import mlp
from ortsweep.store.programs import load_program
from ortsweep.sweep.expand import plan_sweep
from ortsweep.training.transforms import choose_transform
from support import project
from support.layouts import assert_same_training, layout, prepared, trained
from support.project import crash_at, final_weights, load_into, metrics, record, same_bits, weights_in

# So many that the output layer would be fused with a plain loss, and split over tensor-parallel ranks.
CLASSES = 1024
WEIGHTS = np.random.default_rng(0).uniform(0.2, 3, CLASSES).round(2).tolist()
BASE = {
    "model": {"factory": "ortsweep.models.mlp:mlp", "args": {"hidden": [8], "num_outputs": CLASSES}},
    "data": {
        "train": "train.npz",
        "test": "test.npz",
        "standardize": True,
        "augment": {"crop": 0.4, "flip": True, "color_jitter": 0.3, "mixup": 1},
    },
    "global_batch_size": 8,
    "batch_size": 2,
    "num_updates": 6,
    "shuffle_data": False,
    "lr_params": {"initial_lr": 0.5},
}
SMOOTHED = {"label_smoothing": 0.1}
WEIGHTED = SMOOTHED | {"class_weights": WEIGHTS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("augmented"), np.random.default_rng(0)
    for name in ("train", "test"):
        labels = np.where(np.arange(24) % 7 == 3, -100, random.integers(0, CLASSES, 24))
        np.savez(folder / name, x=random.integers(0, 256, (24, 3, 5, 6), np.uint8), labels=labels)
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def module_with(weights):
    return load_into(mlp([3, 5, 6], CLASSES, [8]), weights)


@pytest.mark.parametrize("recipe", [{}, SMOOTHED, WEIGHTED], ids=["plain", "smoothed", "weighted"])
def test_the_loss_over_two_labels_is_pytorchs(executor, recipe):
    trial = trained(recipe, BASE)
    program, shards = load_program(trial.inputs.artifacts), Shards(trial.inputs.data.train)
    transform, feed = choose_transform(trial.settings, trial.inputs.data, shards, program), Feed(shards, program.inputs)
    module = module_with(weights_in(trial.inputs.artifacts / INFERENCE_MODEL))
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.5), []
    options = {"label_smoothing": recipe.get("label_smoothing", 0)}
    options |= {"weight": torch.tensor(WEIGHTS)} if "class_weights" in recipe else {}
    for update in range(6):
        stored = feed.batch(np.arange(8 * update, 8 * update + 8) % 24)
        batch = transform(lambda places, of=stored: {k: x[places] for k, x in of.items()}, update + 1, np.arange(8))
        logits, labels = module(torch.tensor(batch[program.inputs[0].name])), torch.tensor(stored["labels"])
        own, partners = (functional.cross_entropy(logits, each, **options) for each in (labels, labels.roll(1)))
        loss = torch.lerp(own, partners, float(batch[PARTNER_SHARE][0]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(metrics(trial, "loss"), losses, rtol=1e-5)
    for name, values in module.state_dict().items():
        np.testing.assert_allclose(final_weights(trial)[name], values, atol=1e-5)


def test_evaluation_and_the_guard_see_plain_images():
    guard(trial := trained(SMOOTHED, BASE), 1)
    evaluate(trial)
    test = Shards(trial.inputs.data.test).read(np.arange(24), ["x", "labels"])
    expected = functional.cross_entropy(
        module_with(final_weights(trial))(torch.tensor(test["x"])), torch.tensor(test["labels"])
    )
    assert record(trial, "evaluation.json")["test_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    "settings", [{"batch_size": 8}, layout(dp=4, zero=2) | {"batch_size": 1}, layout(dp=2, tp=2, pp=2)], ids=str
)
def test_layouts_agree(settings):
    assert_same_training(trained(SMOOTHED | settings, BASE), trained(SMOOTHED, BASE))


def test_a_resume_gives_the_same_bits():
    shuffled = SMOOTHED | layout(dp=2) | {"shuffle_data": True}
    trial = prepared(shuffled | {"output_dir": "crashed", "checkpoints_dir": "saved", "checkpoint_period": 3}, BASE)
    train(crash_at(trial, 5))
    assert same_bits(final_weights(trial), final_weights(trained(shuffled, BASE)))


def test_an_onnx_file_trains_as_its_factory_does():
    of_factory = trained(SMOOTHED, BASE)
    trial = trained(SMOOTHED | {"model": {}, "model_path": str(of_factory.inputs.model)}, BASE)
    guard(trial, 1)
    assert_same_training(trial, of_factory)


def test_a_trial_takes_over_only_from_one_with_the_same_augmentation():
    trained({}, BASE)
    plan_sweep(BASE).freeze()
    renamed = {"data.test": "train.npz"}
    assert not take_over_from_twin(project.prepare(renamed | {"data.augment.flip": False}, BASE))
    assert take_over_from_twin(project.prepare(renamed, BASE))
