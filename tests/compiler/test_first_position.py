"""Layers whose results are read only at a text's first position compute only that, and keep their gradients."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from ortsweep.ir.dims import BATCH
from ortsweep.ir.facts import declared_facts
from support.gradients import gradients_of
from support.project import relative_error
from support.targets import training_graph

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

SAMPLES, WIDTH, INNER = 5, 16, 40
LENGTH = WIDTH  # so that the head's tensors look like rows of text
HEADS = {
    "first": lambda y, inner: y[:, 0],
    "first and mean": lambda y, inner: y[:, 0] + y.mean(1),
    "first of two layers": lambda y, inner: y[:, 0] * inner[:, 0][:, :WIDTH],
    "first, and all of an earlier layer": lambda y, inner: y[:, 0] + inner.mean(1)[:, :WIDTH],
    "second": lambda y, inner: y[:, 1],
}


class Classifier(nn.Module):
    def __init__(self, pooled, dropout=0.0):
        super().__init__()
        self.pooled, self.dropout, self.norm = pooled, nn.Dropout(dropout), nn.LayerNorm(WIDTH)
        self.embed, self.up, self.down = nn.Linear(7, WIDTH), nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH)
        self.scale, self.places = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.pooler, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, x):
        x = self.embed(x) + self.places
        x = x + (x @ x.transpose(1, 2) / WIDTH).softmax(-1) @ x
        inner = functional.gelu(self.up(x))
        y = self.norm(x + self.scale * self.dropout(self.down(inner)))
        return self.head(self.pooler(self.pooled(y, inner)).tanh())


def compiled(module, **settings):
    """The samples, each target's gradients, and whether the native graph runs the MLP on one row for each sample."""
    x, options = torch.randn(SAMPLES, LENGTH, 7), {"dynamo": False, "do_constant_folding": False}
    options |= {"training": torch.onnx.TrainingMode.TRAINING, "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(module, (x,), "model.onnx", input_names=["x"], **options)
    labels = torch.arange(SAMPLES) % 3
    trial, found = gradients_of("model.onnx", {"x": x.numpy(), "labels": labels.numpy()}, "cross_entropy", **settings)
    graph = training_graph(trial, "native")
    facts, products = declared_facts(graph), (node for node in graph.graph.node if node.op_type == "MatrixProduct")
    rows = {shape[0] for node in products if (shape := facts[node.output[0]].shape)[1] == INNER}
    return x, labels, found, rows - {WIDTH} == {BATCH}


@pytest.mark.parametrize("name", HEADS)
def test_gradients_are_those_of_autograd(name):
    torch.manual_seed(0)
    x, labels, found, is_narrowed = compiled(module := Classifier(HEADS[name]))
    functional.cross_entropy(module.double()(x.double()), labels).backward()
    for weight, expected in module.named_parameters():
        assert relative_error(found["native"][weight], expected.grad.numpy()) < 1e-5, weight
    assert is_narrowed == (name in ("first", "first of two layers"))


@pytest.mark.parametrize("largest_stored_table", [10, 1000])
def test_dropout_keeps_its_masks(largest_stored_table, monkeypatch):
    monkeypatch.setattr("ortsweep.compiler.frontend.dropout.LARGEST_STORED_TABLE", largest_stored_table)
    torch.manual_seed(0)
    *_, found, is_narrowed = compiled(Classifier(HEADS["first"], dropout=0.3), recompute_activations=True)
    assert is_narrowed
    for weight, expected in found["cpu"].items():
        assert relative_error(found["native"][weight], expected) < 1e-5, weight
