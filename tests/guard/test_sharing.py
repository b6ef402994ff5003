"""A verdict serves other data and seeds, unless the model's code reads the data's values."""

import shutil

import pytest
import torch

from ortsweep.guard import judging
from ortsweep.jobs.guard import guard
from ortsweep.training.stage_runner import StageRunner
from support import project


class Checking(torch.nn.Linear):
    def __init__(self, checks):
        super().__init__(5, 3)
        self.checks = checks

    def forward(self, x):
        if self.checks and x.isnan().any():
            raise ValueError("no number")
        return super().forward(x)


@pytest.fixture
def judged(workdir, monkeypatch):
    project.write_data()
    runs, judge = [], judging.judge
    monkeypatch.setattr(judging, "judge", lambda settings, *others: runs.append(settings) or judge(settings, *others))
    return runs


def guarded(checks=False, **settings):
    model = {"factory": f"{__file__}:Checking", "args": {"checks": checks}}
    return guard(project.prepare(settings, project.MLP | {"model": model}))


@pytest.mark.parametrize("checks", [False, True])
def test_new_data_and_seeds(judged, checks):
    first = guarded(checks)
    assert guarded(checks, seed=7) == first and len(judged) == 1
    shutil.rmtree("train")
    project.write_shards("train", **project.classes(30, seed=2))
    guarded(checks)
    assert len(judged) == 1 + checks


def test_the_kernels_that_will_train_are_judged(judged, monkeypatch):
    options, start = [], StageRunner.__init__

    def noting(runner, *arguments, **given):
        options.append((given["deterministic"], given["fuses"]))
        start(runner, *arguments, **given | {"fuses": False})

    monkeypatch.setattr(StageRunner, "__init__", noting)
    for settings in ({}, {"deterministic": False}, {"torch_compile": True}):
        guarded(executor="torch", **settings)
    assert [*dict.fromkeys(options)] == [(True, False), (False, False), (True, True)] and len(judged) == 3
