"""Whole trials against PyTorch autograd in float64 and the reference optimizer."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

from ortsweep.models.cnn import cnn
from ortsweep.models.gpt import gpt
from ortsweep.models.mlp import mlp
from ortsweep.models.vit import vit
from support import factories, project
from support.project import final_weights, load_into, metrics, relative_error, run, weights_in, write_data, write_shards
from support.reference import ReferenceOptimizer

pytestmark = pytest.mark.usefixtures("workdir", "executor")

UPDATES, BATCH = 20, 12
# In file order, in three micro-batches. The 40 samples wrap around in the middle of an update.
COMMON = {"shuffle_data": False, "batch_size": 4, "global_batch_size": BATCH, "num_updates": UPDATES}


def cross_entropy(scores, labels):
    return functional.cross_entropy(scores.reshape(-1, scores.shape[-1]), labels.reshape(-1))


def reference_run(trial, module, data, name, rate, *, loss=cross_entropy, decay=0.0, exempt=None, pieces=1, **rule):
    """Returns each update's loss and gradient norm, and leaves the final weights in `module`."""
    parameters = dict(load_into(module.double(), weights_in(trial.inputs.model)).named_parameters())
    decays = {
        key: 0.0 if (key in exempt if exempt is not None else w.ndim < 2) else decay for key, w in parameters.items()
    }
    optimizer = ReferenceOptimizer(
        name, {key: w.detach().numpy() for key, w in parameters.items()}, decays=decays, **rule
    )
    inputs, labels = (torch.tensor(values) for values in data.values())
    inputs = inputs.double() if inputs.is_floating_point() else inputs
    history = []
    for update in range(UPDATES):
        module.zero_grad()
        rows = torch.arange(update * BATCH, (update + 1) * BATCH) % len(inputs)
        value = sum(loss(module(inputs[piece]), labels[piece]) for piece in rows.chunk(pieces)) / pieces
        value.backward()
        gradients = {key: w.grad.numpy() for key, w in parameters.items()}
        history.append((value.item(), optimizer.step(gradients, rate(update + 1) if callable(rate) else rate)))
        load_into(module, optimizer.weights)
    return np.array(history).T


def assert_same_training(trial, module, history):
    np.testing.assert_allclose(metrics(trial, "loss"), history[0], rtol=1e-4)
    np.testing.assert_allclose(metrics(trial, "grad_norm"), history[1], rtol=1e-4)
    initial, final = weights_in(trial.inputs.model), final_weights(trial)
    for name, expected in module.named_parameters():
        # Relative to the change, which is stricter than to the weight, plus float32's rounding of the stored weight.
        expected = expected.detach().numpy()
        allowed = 1e-4 * np.linalg.norm(expected - initial[name]) + 2**-23 * np.linalg.norm(expected)
        assert np.linalg.norm(final[name] - expected) < allowed, name


OPTIMIZERS = [
    ("sgd", 0.3, {}),
    ("sgd", 0.3, {"max_norm": 0.2}),
    ("adam", 0.01, {}),
    ("adam", 0.01, {"alpha": 0.8, "beta": 0.9, "lambda": 0.3, "epsilon": 1e-3, "max_norm": None}),
    ("adam", 0.01, {"lambda": 0.3, "weight_decay_mode": 1, "do_bias_correction": False, "max_norm": 0.2}),
    ("lamb", 0.02, {}),
    ("lamb", 0.02, {"lambda": 0.3, "ratio_min": 0.2, "ratio_max": 0.3, "do_bias_correction": False}),
    ("lamb", 0.02, {"lambda": 0.3, "no_decay": ["1.w*"], "alpha": 0.5, "beta": 0.9, "epsilon": 1e-2}),
]


@pytest.mark.parametrize(("name", "rate", "settings"), OPTIMIZERS)
def test_twenty_updates_of_each_optimizer(name, rate, settings):
    data, _ = write_data()
    trial = run(COMMON | {"training_optimizer_name": name, "lr_params.initial_lr": rate, "optimizer": settings})
    rule = {key: value for key, value in settings.items() if key not in ("lambda", "no_decay")}
    module, exempt = mlp([5], 3, [8]), {"1.weight"} if "no_decay" in settings else None
    history = reference_run(trial, module, data, name, rate, decay=settings.get("lambda", 0), exempt=exempt, **rule)
    assert_same_training(trial, module, history)
    assert project.record(trial, "perf.json")["optimizer_ops"] == "native"


@pytest.mark.parametrize(("name", "rate"), [("sgd", 0.3), ("adam", 0.003), ("lamb", 0.01)])
def test_a_gpt_with_tied_weights_and_unevenly_ignored_labels(name, rate):
    data, _ = write_data(project.tokens)
    arguments = {"width": 16, "layers": 2, "heads": 2}
    model = {"model": {}, "model.factory": "ortsweep.models.gpt:gpt", "model.args": arguments}
    trial = run(COMMON | model | {"training_optimizer_name": name, "lr_params.initial_lr": rate})
    module = gpt([6], 11, **arguments)
    assert_same_training(trial, module, reference_run(trial, module, data, name, rate))


def test_a_vision_transformer():
    data, _ = write_data(shape=(2, 4, 4))
    arguments = {"patch": 2, "width": 8, "heads": 2}
    model = {"model": {}, "model.factory": "ortsweep.models.vit:vit", "model.args": arguments}
    trial = run(COMMON | model | {"lr_params.initial_lr": 0.1})
    module = vit([2, 4, 4], 3, **arguments)
    assert_same_training(trial, module, reference_run(trial, module, data, "sgd", 0.1))


def test_a_cnn_and_its_running_statistics():
    data, test = write_data(shape=(2, 8, 8))
    model = {"model": {}, "model.factory": "ortsweep.models.cnn:cnn", "model.args.channels": [3, 4]}
    trial = run(COMMON | model | {"lr_params.initial_lr": 0.05})
    module = cnn([2, 8, 8], 3, [3, 4])
    assert_same_training(trial, module, reference_run(trial, module, data, "sgd", 0.05, pieces=3))

    final = final_weights(trial)
    for layer in ("1", "5"):
        norm = module.get_submodule(layer)
        assert relative_error(final[f"{layer}.running_mean"], norm.running_mean.numpy()) < 1e-4
        assert relative_error(final[f"{layer}.running_var"], norm.running_var.numpy()) < 1e-4
    (scores,) = onnxruntime.InferenceSession(trial.folder / "model.onnx").run(None, {"input": test["x"]})
    expected = load_into(module, final).eval()(torch.tensor(test["x"]).double())
    assert relative_error(scores, expected.detach().numpy()) < 1e-5


def binary_cross_entropy(logits, labels):
    return functional.binary_cross_entropy_with_logits(logits[labels != -100], labels[labels != -100])


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
@pytest.mark.parametrize(
    ("loss", "function"),
    [("mse", functional.mse_loss), ("l1", functional.l1_loss), ("bce_with_logits", binary_cross_entropy)],
)
def test_elementwise_losses(loss, function, shape):
    random = np.random.default_rng(0)
    labels = random.random((40, *shape), np.float32)
    labels[::7] = -100  # ignored where it cannot be a label, and a value like any other in regression
    data = write_shards("train", x=project.classes(40)["x"], labels=labels)
    arguments = {"outputs": math.prod(shape), "zero": True}
    model = {"model": {}, "model.factory": "support.factories:linear", "model.args": arguments}
    trial = run(COMMON | model | {"loss": loss, "test_data_dir": "train", "lr_params.initial_lr": 0.1})

    module = factories.linear(**arguments)
    flat = lambda outputs, labels: function(outputs.flatten(), labels.flatten().double())  # noqa: E731
    assert_same_training(trial, module, reference_run(trial, module, data, "sgd", 0.1, loss=flat))
    expected = flat(module(torch.tensor(data["x"]).double()), torch.tensor(labels))
    assert project.record(trial, "evaluation.json")["test_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_a_models_own_loss():
    data, test = write_data()
    trial = run(COMMON | {"model": {}, "model.factory": "support.factories:OwnLoss", "loss": "model"})
    module = factories.OwnLoss()
    module.forward = module.layer.forward
    assert_same_training(trial, module, reference_run(trial, module, data, "sgd", 0.01))
    expected = cross_entropy(module(torch.tensor(test["x"]).double()), torch.tensor(test["labels"]))
    assert project.record(trial, "evaluation.json")["test_loss"] == pytest.approx(expected.item(), rel=1e-5)


DECAYS = {
    "Constant": lambda x: 1,
    "Cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "Linear": lambda x: max((x - 1) / (0.25 - 1), 0),
    "Poly": lambda x: math.sqrt(1 - x),
}


@pytest.mark.parametrize("mode", ["None", *DECAYS])
def test_schedules(mode):
    def rate(update):
        x = update / UPDATES
        return 0.2 if mode == "None" else 0.2 * x / 0.25 if x < 0.25 else 0.05 + 0.15 * DECAYS[mode](x)

    data, _ = write_data()
    trial = run(COMMON | {"lr_params": {"initial_lr": 0.2, "warmup_mode": mode, "warmup_ratio": 0.25, "min_lr": 0.05}})
    assert metrics(trial, "learning_rate") == pytest.approx([rate(update + 1) for update in range(UPDATES)])
    module = mlp([5], 3, [8])
    assert_same_training(trial, module, reference_run(trial, module, data, "sgd", rate))
