"""Evaluation computes a large output layer for a few classes at a time."""

import numpy as np
import onnxruntime
import pytest
import torch

from ortsweep.evaluation import chunks, evaluator
from support import project
from support.project import record, run, write_data

pytestmark = pytest.mark.usefixtures("workdir", "executor")

GPT = {"model": {}, "model.factory": "ortsweep.models.gpt:gpt", "model.args": {"width": 16, "layers": 1}}
CAPPED = {"model": {}, "model.factory": f"{__file__}:Capped"}


class Capped(torch.nn.Linear):
    def __init__(self):
        super().__init__(5, 3)

    def forward(self, x):
        return 0.7 * (super().forward(x) / 0.3).tanh()


@pytest.mark.parametrize(
    ("settings", "make", "at_once"),
    [({}, project.classes, 2), (GPT, project.tokens, 4), (CAPPED, project.classes, 2)],
    ids=["bias", "tied", "capped"],
)
def test_the_figures_are_those_of_the_whole_logits(settings, make, at_once, monkeypatch):
    graphs = []

    def watched(model, *arguments):
        chunks.chunk_output_layer(model, *arguments)
        graphs.append(model.graph)

    monkeypatch.setattr(chunks, "CLASSES_AT_ONCE", at_once)
    monkeypatch.setattr(evaluator, "chunk_output_layer", watched)
    inputs, labels = write_data(make)[1].values()
    trial = run(settings)

    session = onnxruntime.InferenceSession(trial.folder / "model.onnx")
    (scores,) = session.run(None, {session.get_inputs()[0].name: inputs})
    scores, labels = scores.reshape(-1, scores.shape[-1]), labels.ravel()
    loss = torch.nn.functional.cross_entropy(torch.tensor(scores).double(), torch.tensor(labels)).item()
    found = record(trial, "evaluation.json")
    assert found["test_loss"] == pytest.approx(loss, rel=1e-6)
    assert found["accuracy"] == np.mean((scores.argmax(1) == labels)[labels != -100])
    written = {name for node in graphs[-1].node for name in node.output}
    assert chunks.PREDICTED in written
    assert session.get_outputs()[0].name not in written
