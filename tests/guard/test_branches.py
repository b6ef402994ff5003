"""An `if` on the data is refused even if no sample takes it, and a mere check is not."""

import pytest
import torch

from ortsweep.capture.source import Source
from ortsweep.errors import UserError
from ortsweep.guard.branches import frozen_choice
from ortsweep.jobs.guard import guard
from support import modules
from support.project import prepare


def cleaned(x):
    return x.masked_fill(x == 999, 0.0)


def through_a_view(x):
    if (x == 999).any():
        x[:, 2].clamp_(max=998)
    return x


def both_flags(x):
    high, low = bool((x > 99).any()), bool((x < -99).any())
    return cleaned(x) if high and low else x


def asserted(x):
    assert not x.isnan().any() and x.abs().max().item() < 99
    return x


def rejected(x):
    if (x == 999).any():
        raise ValueError(f"{int((x == 999).sum())} values are missing")
    return x


def reported(x):
    if (x == 999).any():
        print("the largest is", x.max().item(), "in", x.mean(1).tolist())
    return x


CHOICES = {
    "any": lambda x: cleaned(x) if (x == 999).any() else x,
    "two conditions": lambda x: cleaned(x) if (x > 99).any() and (x < -99).any() else x,
    "two flags": both_flags,
    "a bound": lambda x: cleaned(x) if x.max().item() > 500 else x,
    "one number": lambda x: cleaned(x) if x.max().item() == 999 else x,
    "a count": lambda x: x / (1 + int((x == 999).sum())),
    "in": lambda x: cleaned(x) if 999 in x else x,
    "allclose": lambda x: x + 1 if torch.allclose(x, torch.zeros(())) else x,
    "numpy": lambda x: cleaned(x) if (x.numpy() == 999).any() else x,
    "a list": lambda x: cleaned(x) if any((x == 999).any(1).tolist()) else x,
    "a selection": lambda x: cleaned(x) if len(x[x == 999]) else x,
    "an empty selection": lambda x: x / x[x > 99].max() if (x > 99).any() else x,
    "a view": through_a_view,
}


class Prepared(modules.Plain):
    def __init__(self, way, only_in_training=False):
        super().__init__()
        self.way, self.only_in_training = CHOICES.get(way) or globals()[way], only_in_training

    def forward(self, x):
        return super().forward(self.way(x) if self.training or not self.only_in_training else x)


def choice_in(module):
    return frozen_choice(Source(module, {"x": torch.linspace(-1, 1, 16).view(2, 8)}))


@pytest.mark.parametrize("only_in_training", [False, True])
@pytest.mark.parametrize("way", CHOICES)
def test_a_choice_that_no_sample_makes_is_found(way, only_in_training):
    assert choice_in(Prepared(way, only_in_training)).startswith(f"{__file__}, line")


@pytest.mark.parametrize("way", ["cleaned", "asserted", "rejected", "reported"])
def test_a_check_is_no_choice(capsys, way):
    assert choice_in(Prepared(way)) is None
    assert capsys.readouterr().out == ""


def test_the_guard_refuses_the_one_and_passes_the_other(workdir, caplog, monkeypatch):
    monkeypatch.setattr("ortsweep.guard.verdict._BATCHES_IF_VALUES_ARE_READ", 1)  # none takes the branch anyway
    modules.write_data()
    base = modules.config("Plain") | {"model": {"factory": f"{__file__}:Prepared"}}
    with pytest.raises(UserError, match=r"test_branches.py, line \d+ reads a tensor into Python.*`torch.where`"):
        guard(prepare({"model.args": {"way": "any"}}, base))
    assert guard(prepare({"model.args": {"way": "rejected"}}, base)).difference is None
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []
