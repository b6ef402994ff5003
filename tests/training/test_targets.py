"""Label smoothing and class weights against PyTorch's cross-entropy, in every form that the loss takes."""

import contextlib

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional

from ortsweep.errors import UserError
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.models.mlp import mlp
from ortsweep.runtime.torch.operators.loss import cross_entropy
from ortsweep.runtime.torch.operators.registry import tracing
from ortsweep.store.programs import load_program
from ortsweep.sweep.expand import plan_sweep
from support import project, split_models
from support.layouts import layout, trained
from support.project import final_weights, load_into, metrics, relative_error, weights_in

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]


def assert_trains_as_pytorch(trial, module, inputs, labels, **options):
    settings = trial.settings
    load_into(module.double().eval(), weights_in(trial.inputs.model))
    optimizer, losses = torch.optim.SGD(module.parameters(), settings.lr_params.initial_lr), []
    for rows in torch.arange(settings.num_updates * settings.global_batch_size).view(settings.num_updates, -1):
        optimizer.zero_grad()
        loss = functional.cross_entropy(module(inputs[rows]).flatten(0, -2), labels[rows].flatten(), **options)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(metrics(trial, "loss"), losses, rtol=1e-5)
    for name, weight in module.named_parameters():
        assert relative_error(final_weights(trial)[name], weight.detach().numpy()) < 1e-5, name


@pytest.mark.parametrize(
    ("smoothing", "weights", "others"),
    [
        (0.2, [], {"executor": "torch"}),
        (0, "balanced", layout(dp=2)),
        (0.2, [0.5, 0, 3], layout(pp=2)),
    ],
)
def test_a_classifier_trains_as_in_pytorch_and_is_evaluated_plainly(smoothing, weights, others):
    data = project.classes(40)
    data["labels"][::7] = -100
    project.write_shards("train", **data)
    test = project.write_shards("test", **project.classes(9, seed=1))
    sizes = {"batch_size": 2, "global_batch_size": 8, "num_updates": 5, "shuffle_data": False}
    given = {"label_smoothing": smoothing, "class_weights": weights, "lr_params.initial_lr": 0.3}
    trial = trained(sizes | given | others, project.MLP)
    if weights == "balanced":
        weights = compute_class_weight("balanced", classes=np.arange(3), y=data["labels"][data["labels"] >= 0]).tolist()
    options = {"label_smoothing": smoothing, "weight": torch.tensor(weights).double() if weights else None}
    module = mlp([5], 3, [8])
    assert_trains_as_pytorch(trial, module, torch.tensor(data["x"]).double(), torch.tensor(data["labels"]), **options)

    evaluate(trial)
    plain = functional.cross_entropy(module(torch.tensor(test["x"]).double()), torch.tensor(test["labels"]))
    assert project.record(trial, "evaluation.json")["test_loss"] == pytest.approx(plain.item(), rel=1e-5)
    assert guard(trial).judge == "PyTorch"


@pytest.mark.parametrize("form", [contextlib.nullcontext, tracing])
def test_smoothing_leaves_out_the_classes_with_which_a_gpu_pads(form):
    logits, labels = torch.randn(4, 5, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 4, 2, 2])
    expected = functional.cross_entropy(logits.requires_grad_(), labels, label_smoothing=0.5, reduction="sum")
    expected.backward()
    padded = functional.pad(logits.detach(), [0, 3])
    with form():
        gains, gradient = cross_entropy(padded, labels[:, None], torch.full([4, 1], -0.5), floor=1 / 5, classes=5)
    torch.testing.assert_close(-0.5 * gains.sum(), expected.detach())
    torch.testing.assert_close(gradient[:, :5], logits.grad)


def undropped(words):
    module = split_models.Words(words, tied=False, bias=True)
    module.drop = torch.nn.Identity()
    return module


@pytest.mark.parametrize(("smoothing", "is_weighted"), [(0.3, False), (0, True), (0.3, True)])
def test_a_split_vocabulary(smoothing, is_weighted):
    words, random = 1031, np.random.default_rng(0)
    tokens, labels = random.integers(0, words, (2, 8, split_models.LENGTH))
    labels[::3, ::2], labels[0, 1] = -100, words - 1
    project.write_shards("train", input_ids=tokens, labels=labels)
    weights = random.random(words)
    base = {"model": {"factory": f"{__file__}:undropped", "args": {"words": words}}, "train_data_dir": "train"}
    base |= {"batch_size": 2, "global_batch_size": 4, "num_updates": 2, "shuffle_data": False}
    given = {"label_smoothing": smoothing, "class_weights": weights.tolist() * is_weighted, "lr_params.initial_lr": 1}
    trial = trained(given | layout(tp=2), base)
    options = {"label_smoothing": smoothing, "weight": torch.tensor(weights) if is_weighted else None}
    assert_trains_as_pytorch(trial, undropped(words), torch.tensor(tokens), torch.tensor(labels), **options)
    assert ("head" in load_program(trial.inputs.artifacts).splits) == (not (smoothing and is_weighted))


def test_mistakes():
    project.write_data()
    for weights in ([1, -1, 1], [0, 0, 0], "inverse", {"a": 1}):
        with pytest.raises(UserError, match="must be `balanced`, or a list"):
            project.trial_of({"class_weights": weights})
    with pytest.raises(UserError, match="has no effect without `loss: cross_entropy`"):
        project.trial_of({"label_smoothing": 0.1, "loss": "mse"})
    with pytest.raises(UserError, match="training losses cannot be compared"):
        plan_sweep(project.MLP | {"sweep": {"grid": {"label_smoothing": [0, 0.1]}, "metric": "train_loss"}})
    with pytest.raises(UserError, match="has 2 numbers, but the model has 3 classes"):
        project.prepare({"class_weights": [1, 2]})
