"""Every graph computes a large output layer and its loss in chunks, also where the logits are scaled or capped."""

import numpy as np
import pytest
import torch
from torch import nn

from ortsweep.ir.dims import Dim
from ortsweep.ir.facts import declared_facts
from support.gradients import gradients_of, learner_on
from support.project import relative_error
from support.targets import training_graph

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

SAMPLES, LENGTH, CLASSES = 6, 101, 4099


class Head(nn.Module):
    def __init__(self, shaping, is_tied):
        super().__init__()
        self.shaping, self.table, self.head = shaping, nn.Embedding(CLASSES, 7), nn.Linear(7, CLASSES, not is_tied)
        if is_tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.shaping(self.head(self.table(tokens).sin()))


def exported(module, unlabelled=0, smoothing=0.0):
    tokens, labels = np.random.default_rng(0).integers(0, CLASSES, (2, SAMPLES, LENGTH))
    labels[:, ::7] = labels[:unlabelled] = -100
    options = {"do_constant_folding": False, "dynamo": False, "dynamic_axes": {"tokens": {0: "n"}}}
    torch.onnx.export(module, torch.tensor(tokens), "model.onnx", input_names=["tokens"], **options)
    nn.functional.cross_entropy(
        module.double()(torch.tensor(tokens)).flatten(0, 1), torch.tensor(labels).flatten(), label_smoothing=smoothing
    ).backward()
    return {"tokens": tokens, "labels": labels}


def most_logits_at_once(trial, target):
    """For each sample, in the order in which the graph's nodes run."""
    model = training_graph(trial, target)
    facts, live, most = declared_facts(model), {}, 0
    last_reader = {name: number for number, node in enumerate(model.graph.node) for name in node.input}
    for number, node in enumerate(model.graph.node):
        shapes = {name: facts[name].shape for name in node.output if name in facts}
        for name, shape in shapes.items():
            if shape[-1:] == (CLASSES,) and isinstance(shape[0], Dim):
                live[name] = shape[0].factor * (shape[1] if len(shape) == 3 else 1)
        live = {name: rows for name, rows in live.items() if last_reader.get(name, 0) > number}
        most = max(most, sum(live.values()))
    return most


@pytest.mark.parametrize(
    ("shaping", "is_tied", "trained"),
    [
        (lambda z: z, True, []),
        (lambda z: z, False, ["head.weight"]),
        (lambda z: z / 4, False, ["table.weight"]),
        (lambda z: (z / 1.5).tanh() * 1.5, False, []),
    ],
    ids=["tied", "only the head", "scaled and frozen", "capped"],
)
def test_gradients_against_float64_autograd(shaping, is_tied, trained):
    torch.manual_seed(0)
    module = Head(shaping, is_tied)
    trial, found = gradients_of("model.onnx", exported(module), "cross_entropy", batch_size=3, weights_to_train=trained)
    expected = module.state_dict(keep_vars=True)
    for target in ("cpu", "native", "torch"):
        assert len(found[target]) == len(trained or list(module.parameters()))
        for name, gradient in found[target].items():
            assert relative_error(gradient, expected[name].grad.numpy()) < 1e-5, (target, name)
    assert most_logits_at_once(trial, "native") == most_logits_at_once(trial, "torch") == 0
    # Of three chunks, one is held. A cap needs a few tensors of that size.
    assert most_logits_at_once(trial, "cpu") <= 34 * (2 if len(expected) == 3 and not trained else 1)


@pytest.mark.parametrize("shaping", [lambda z: z, lambda z: (z / 1.5).tanh() * 1.5], ids=["plain", "capped"])
def test_label_smoothing_keeps_the_chunks(shaping):
    torch.manual_seed(0)
    module = Head(shaping, is_tied=False)
    data = exported(module, smoothing=0.3)
    trial, found = gradients_of("model.onnx", data, "cross_entropy", batch_size=3, label_smoothing=0.3)
    scores, labels = module(torch.tensor(data["tokens"])).flatten(0, 1), torch.tensor(data["labels"]).flatten()
    loss = nn.functional.cross_entropy(scores, labels, label_smoothing=0.3).item()
    for target in ("cpu", "native", "torch"):
        for name, weight in module.named_parameters():
            assert relative_error(found[target][name], weight.grad.numpy()) < 1e-5, (target, name)
        assert most_logits_at_once(trial, target) <= 3 * 34 * (target == "cpu")
        learner = learner_on(trial, target)
        learner.compute_gradients(1)
        assert learner.apply_gradients(1).loss == pytest.approx(loss, rel=1e-5), target


@pytest.mark.parametrize("batch_size", [3, SAMPLES])
def test_samples_without_any_label(batch_size):
    torch.manual_seed(0)
    module = Head(lambda z: z, is_tied=True)
    _, found = gradients_of("model.onnx", exported(module, unlabelled=3), "cross_entropy", batch_size=batch_size)
    for target, gradients in found.items():
        (gradient,) = gradients.values()
        assert relative_error(gradient, module.table.weight.grad.numpy()) < 1e-5, target


def test_mixed_precision_with_recomputation():
    torch.manual_seed(0)
    module = Head(lambda z: (z / 1.5).tanh() * 1.5, is_tied=False)
    _, found = gradients_of(
        "model.onnx",
        exported(module),
        "cross_entropy",
        use_mixed_precision=True,
        use_bfloat16=True,
        recompute_activations=True,
    )
    for target in ("cpu", "torch"):
        for name, weight in module.named_parameters():
            assert relative_error(found[target][name], weight.grad.numpy()) < 1e-2, (target, name)
