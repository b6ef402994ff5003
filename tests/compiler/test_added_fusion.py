"""A fusion that is one module outside the package passes the guard, and trains as the nodes that it replaces do."""

import sys
from pathlib import Path

import numpy as np
import torch

from ortsweep.compiler import fusions
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.runtime.torch.operators import OPERATORS
from support import project
from support.layouts import assert_same_training
from support.targets import training_graph

WIDTH = 6


class Damped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(11, WIDTH), torch.nn.Linear(WIDTH, 11)

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        return self.head(x * (1 + x * x).sqrt().reciprocal())


def test_it_runs_on_unpadded_tokens(workdir, monkeypatch):
    random = np.random.default_rng(0)
    tokens, is_text = random.integers(0, 11, (2, 16, 20)), np.arange(20) < random.integers(3, 15, (16, 1))
    project.write_shards("train", input_ids=tokens[0], labels=np.where(is_text, tokens[1], -100))
    base = {"model": {"factory": f"{__file__}:Damped"}, "train_data_dir": "train", "batch_size": 4, "num_updates": 4}
    reference = project.prepare({"executor": "torch", "output_dir": "plain"}, base)
    train(reference)

    monkeypatch.setitem(OPERATORS, "InverseRoot", None)  # so that the kernel which it registers goes with the test
    monkeypatch.setattr(fusions, "__path__", [*fusions.__path__, str(Path(__file__).with_name("added"))])
    trial = project.prepare({"executor": "torch"}, base)
    assert guard(trial).runs_unpadded
    (calls := sys.modules[f"{fusions.__name__}.inverse_root"].CALLS).clear()
    train(trial)
    assert_same_training(trial, reference)
    assert "Reciprocal" not in {node.op_type for node in training_graph(trial, "torch").graph.node}
    assert sum(tokens for _, tokens, _ in calls[1:]) == is_text.sum() and {each[::2] for each in calls} == {(1, WIDTH)}
