"""The guard finds planted faults and names them, and does not mistake rounding for one."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from ortsweep.cli import main
from ortsweep.errors import UserError
from ortsweep.guard.case import Case
from ortsweep.guard.comparison import NARROW, compare
from ortsweep.ir.program import NATIVE_DOMAIN
from ortsweep.jobs.guard import guard
from ortsweep.report.page import write_report
from ortsweep.sweep.expand import plan_sweep
from support import layouts, modules, project, user_files
from support.modules import config
from support.project import prepare
from support.sabotage import spoil

pytestmark = pytest.mark.usefixtures("workdir")

GPT = {"model": {}, "model.factory": "ortsweep.models.gpt:gpt", "model.args": {"width": 8, "layers": 2, "bias": True}}


def message_of(trial):
    with pytest.raises(UserError) as caught:
        guard(trial)
    assert str(caught.value).endswith("set `allow_mismatch: true`.")
    return str(caught.value)


@pytest.mark.parametrize("source", ["factory", "file"])
@pytest.mark.parametrize("factor", [1.01, 0, np.nan])
def test_a_wrong_gradient_is_named(executor, source, factor):
    modules.write_data()
    user_files.export(modules.Plain(), torch.zeros(2, 8), dynamo=False)
    trial = prepare({"model": {}, "model_path": user_files.PATH} if source == "file" else {}, config("Plain"))
    spoil(trial, lambda node: node.output[0] == "a.bias_grad", factor)
    message = message_of(trial)
    assert "in: the gradient of 'a.bias' (" in message
    assert f"as run by `executor: {executor}`" in message


def test_a_wrong_native_kernel_is_found_only_where_it_runs():
    project.write_data(project.tokens)
    trial = prepare(GPT)
    spoil(trial, lambda node: node.domain == NATIVE_DOMAIN and "GeluGrad" in node.op_type, targets=["native"])
    message = message_of(trial)
    assert "the gradient of 'blocks.1." in message
    assert "with ortsweep's native kernels, on the CPU. Try the other `executor`" in message
    assert guard(project.trial_of(GPT | {"executor": "torch"})).difference is None


@pytest.mark.parametrize("layout", [{"pp": 2}, {"tp": 2}, {"tp": 2, "pp": 2}], ids=str)
@pytest.mark.slow
def test_the_partitioned_stages_are_what_is_judged(layout):
    project.write_data(project.tokens)
    trial = prepare(GPT | layouts.layout(**layout))
    assert guard(trial).largest_error < 1e-4
    spoil(
        trial,
        lambda node: "GeluGrad" in node.op_type,
        targets=["native"],
        stage=trial.settings.pipeline_parallel_size - 1,
    )
    assert "a layout without tensor or pipeline parallelism" in message_of(trial)


def test_a_wrong_output_in_evaluation_mode_is_traced_to_its_module(monkeypatch):
    modules.write_data()
    trial = prepare({}, config("Normalized"))
    original = nn.BatchNorm1d.forward
    monkeypatch.setattr(nn.BatchNorm1d, "forward", lambda self, x: original(self, x) * (1 if self.training else 1.01))
    assert "In evaluation mode, the output differs from PyTorch's" in (message := message_of(trial))
    assert "first in or just before the module 'norm' (BatchNorm1d)" in message


def test_a_wrong_running_statistic_is_named():
    modules.write_data()
    trial = prepare({}, config("Normalized"))
    spoil(trial, lambda node: node.output[0] == "norm.running_var/next", targets=["native"])
    assert "in: the buffer 'norm.running_var' (by 1%)." in message_of(trial)


def test_a_branch_on_the_data_is_traced_to_its_module():
    modules.write_data()
    message = message_of(prepare({}, config("Branching")))
    assert (
        "first in or just before the module 'b' (Linear). The likely cause is code that the export cannot follow"
        in message
    )
    assert "torch.where" in message


@pytest.mark.parametrize("name", ["BySize", "GhostBatches"])
@pytest.mark.slow
def test_a_branch_on_the_batch_size_is_caught(name):
    modules.write_data()
    assert "depends on the data or on the batch size" in message_of(prepare({}, config(name)))


def test_a_hook_is_refused_unless_that_is_allowed_and_then_the_report_says_so(capsys):
    modules.write_data()
    assert "a hook on a tensor" in message_of(prepare({}, config("Hooked")))
    allowed = config("Hooked") | {"allow_mismatch": True}
    trial = project.run({}, allowed)
    assert guard(trial).difference
    assert trial.name == project.trial_of({}, config("Hooked")).name
    write_report(plan_sweep(allowed))
    page = (trial.folder.parents[1] / "report.html").read_text()
    assert "let a model train that is not the original" in page and "the gradient of &#39;a." in page


def test_check_runs_the_guard(workdir, capsys):
    modules.write_data()
    (workdir / "my.yaml").write_text(str(config("Hooked")))
    assert main(["check", "my.yaml"]) == 1
    assert "a hook on a tensor" in capsys.readouterr().err


def test_ties_in_pooling_and_in_a_maximum_are_no_mismatch(executor):
    """Most of each image is blank, and the weights start at a single value."""
    x = np.zeros((12, 1, 8, 8), np.float32)
    x[:, :, 2:4, 2:6] = np.arange(12).reshape(-1, 1, 1, 1) % 3
    project.write_shards("train", x=x, labels=np.arange(12) % 3)
    assert guard(prepare({"model": {}, "model.factory": f"{__file__}:Tied", "test_data_dir": None})).difference is None


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(1, 4, 3, padding=1), nn.Linear(16, 3)
        nn.init.constant_(self.convolution.weight, 0.1)
        nn.init.zeros_(self.convolution.bias)

    def forward(self, x):
        return self.head(nn.functional.max_pool2d(self.convolution(x).relu(), 2).flatten(2).max(1).values)


@pytest.mark.parametrize("narrow", [{}, {"use_bfloat16": True}], ids=["float16", "bfloat16"])
@pytest.mark.slow
def test_mixed_precision_passes_and_a_fault_still_shows(executor, narrow):
    project.write_data(project.tokens)
    trial = prepare(GPT | {"use_mixed_precision": True} | narrow)
    assert guard(trial).difference is None
    spoil(trial, lambda node: node.output[0].endswith("blocks.0.expand.weight_grad"), 0.5)
    assert "the gradient of 'blocks.0.expand.weight'" in message_of(trial)


def test_16_bits_excuse_a_gradient_whose_terms_cancel_and_not_one_that_is_small():
    def judge(case):
        yield "large", np.ones(1)
        yield "small", np.full(1, 5e-5 * (1 + case.rounding))
        yield "cancelled", np.full(1, -2e-8 if case.rounding else 1e-8)

    def judged(_):
        yield from {"large": np.ones(1), "small": np.full(1, 5e-4), "cancelled": np.full(1, 5e-4)}.items()

    case = Case(None, SimpleNamespace(trainable=dict.fromkeys(["large", "small", "cancelled"])), {})
    assert compare(judge, judged, case, NARROW["bfloat16"]).mismatches == ["small"]


def test_a_graph_that_torch_cannot_run_is_said_to_be_unchecked(caplog):
    project.write_data()
    weights = user_files.random_weights(u=(5, 3))
    onnx.save(user_files.parsed("{ h = Hardmax(x) y = MatMul(h, u) }", weights), user_files.PATH)
    assert "Hardmax" in guard(prepare(user_files.SETTINGS)).unchecked
    assert "gradients are not checked" in caplog.text
