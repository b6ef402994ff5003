"""A loss that is one module outside the package passes the guard, and trains as in PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from ortsweep import objectives
from ortsweep.config.losses import losses
from ortsweep.data.loader.order import SampleOrder
from ortsweep.errors import UserError
from ortsweep.evaluation.predict import predict
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.models.mlp import mlp
from ortsweep.training.stage_runner import StageRunner
from support import project
from support.layouts import TRANSFORMER, assert_same_training, layout, trained
from support.project import final_weights, load_into, metrics, record, relative_error, weights_in

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

ADDED = Path(__file__).with_name("added")
SIZES = {"batch_size": 4, "global_batch_size": 16, "num_updates": 5, "lr_params.initial_lr": 0.3}
LAYOUTS = [{"executor": "torch"}, layout(dp=2), layout(dp=2, pp=2) | {"executor": "torch"}]
CONTRASTIVE = {"loss": "contrastive", "loss_args.scale": 2}
LENGTH = 48


@pytest.fixture(autouse=True)
def added(monkeypatch):
    monkeypatch.setattr(objectives, "__path__", [*objectives.__path__, str(ADDED)])


def with_outputs(count):
    return {"model.args": {"input_shape": [5], "num_outputs": count, "hidden": [8]}, "input_name_map": {"x": "input"}}


def write_data(**makers):
    """Returns the training and the test data. Each maker takes a generator and a number of samples."""
    random = np.random.default_rng(0)
    parts = [{name: make(random, count) for name, make in makers.items()} for count in (40, 14)]
    return [project.write_shards(folder, **part) for folder, part in zip(["train", "test"], parts, strict=True)]


def normal(*shape):
    return lambda random, count: random.standard_normal((count, *shape)).astype(np.float32)


def in_float64(data, rows=slice(None)):
    return {name: torch.tensor(x[rows].astype(float) if x.dtype.kind == "f" else x[rows]) for name, x in data.items()}


def assert_trains_as_pytorch(trial, module, mean_loss, data, together=1):
    """Leaves the trained weights in the module. `mean_loss` takes a whole global batch."""
    verdict = guard(trial)
    assert (verdict.judge, verdict.mixes_samples) == ("PyTorch", False)
    train(trial)
    evaluate(trial)
    settings = trial.settings
    load_into(module.double(), weights_in(trial.inputs.model))
    optimizer, expected = torch.optim.SGD(module.parameters(), settings.lr_params.initial_lr), []
    groups = SampleOrder(40 // together, settings.global_batch_size, settings.seed, shuffle=True)
    for update in range(1, settings.num_updates + 1):
        optimizer.zero_grad()
        loss = mean_loss(in_float64(data, np.arange(40).reshape(-1, together)[groups.indices(update)].ravel()))
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(metrics(trial, "loss"), expected, rtol=1e-5)
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(final_weights(trial)[name], weight.detach(), rtol=1e-5, atol=1e-6, err_msg=name)


def test_a_loss_trains_and_predicts(monkeypatch):
    (data, test), module = write_data(x=normal(5), labels=normal(2)), mlp([5], 2, [8])
    trial = project.prepare(SIZES | {"loss": "huber"})

    def mean_loss(batch):
        return functional.huber_loss(module(batch["x"]), batch["labels"])

    assert_trains_as_pytorch(trial, module, mean_loss, data)
    assert record(trial, "evaluation.json")["test_loss"] == pytest.approx(mean_loss(in_float64(test)).item(), rel=1e-5)
    predict(trial.folder, Path("test"), Path("predicted.csv"))
    predicted = [list(map(float, row.values())) for row in project.table("predicted.csv")]
    assert relative_error(np.array(predicted), module(in_float64(test)["x"]).detach().numpy()) < 1e-5
    monkeypatch.setattr(objectives, "__path__", objectives.__path__[:-1])
    with pytest.raises(UserError, match="has the unknown `loss: huber`"):
        predict(trial.folder, Path("test"), None)


def test_the_guard_refuses_a_graph_that_differs_from_its_reference(monkeypatch):
    write_data(x=normal(5), labels=normal(2))
    huber = type(objectives.objective_named("huber"))
    monkeypatch.setattr(huber, "losses", type(objectives.objective_named("mse")).losses)
    with pytest.raises(UserError, match="differs from PyTorch in: the loss"):
        guard(project.prepare(SIZES | {"loss": "huber"}))


def test_the_docs_show_the_loss_that_is_tested():
    code = (ADDED / "huber.py").read_text()
    assert code[code.index("class Huber") :] in (Path(__file__).parents[2] / "docs/contributing.md").read_text()


def test_checking_a_config_imports_no_loss():
    code = "import sys, ortsweep.config.resolve; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"numpy", "torch", "onnx", "ortsweep.objectives.mse"}.isdisjoint(loaded)


@pytest.mark.parametrize("loss", ["cross_entropy", "bce_with_logits", "mse", "l1", "model", "paired"])
def test_the_config_reads_the_rules_that_the_module_has(loss):
    assert losses()[loss] == objectives.objective_named(loss).rules


def margins(scores, batch):
    first, second = (scores.ravel() - batch["before"]).view(-1, 2).T
    return first - second


def assert_trains_on_pairs(trial, module, run, data, test):
    def mean_loss(batch):
        return -functional.logsigmoid(margins(run(batch), batch)).mean()

    assert_trains_as_pytorch(trial, module, mean_loss, data, together=2)
    figures, test = record(trial, "evaluation.json"), in_float64(test)
    assert figures["test_loss"] == pytest.approx(mean_loss(test).item(), rel=1e-5)
    assert figures["ranked_right"] == pytest.approx((margins(run(test), test) > 0).double().mean().item())


@pytest.mark.parametrize("others", LAYOUTS)
def test_pairs_stay_together_and_have_their_stored_scores(others):
    (data, test), module = write_data(x=normal(5), before=normal()), mlp([5], 1, [8])
    trial = project.prepare(SIZES | with_outputs(1) | {"loss": "paired", "sweep.metric": "ranked_right"} | others)
    assert trial.settings.metric.direction == "max"
    assert_trains_on_pairs(trial, module, lambda batch: module(batch["x"]), data, test)


class Pooled(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.tokens, self.head = nn.Embedding(11, 8), nn.Linear(8, outputs)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None].to(self.head.weight.dtype)
        return self.head((self.tokens(input_ids).tanh() * mask).sum(1) / mask.sum(1))


@pytest.fixture
def texts(monkeypatch):
    """Data of uneven length. Afterwards it checks that micro-batches ran at several lengths."""
    seen, forward = set(), StageRunner.forward

    def watching(runner, values):
        seen.add(values["input_ids"].shape[1])
        forward(runner, values)

    monkeypatch.setattr(StageRunner, "forward", watching)
    monkeypatch.setattr("ortsweep.training.micro_batches._COST_OF_A_RUN_ON_A_CPU", 8)
    yield write_data(
        input_ids=lambda random, count: random.integers(1, 11, (count, LENGTH)),
        attention_mask=lambda random, count: (np.arange(LENGTH) < random.choice([5, 9, 14, 30, 48], (count, 1))) * 1,
        before=normal(),
    )
    assert len(seen) > 1


def on_texts(loss, outputs):
    model = {"factory": f"{__file__}:Pooled", "args": {"outputs": outputs}}
    trial = project.prepare(SIZES | {"loss": loss} | layout(dp=2), project.MLP | {"model": model})
    return trial, (module := Pooled(outputs)), lambda batch: module(batch["input_ids"], batch["attention_mask"])


def test_pairs_stay_together_when_padding_is_skipped(texts):
    trial, module, run = on_texts("paired", 1)
    assert_trains_on_pairs(trial, module, run, *texts)
    assert json.loads(trial.inputs.verdict.read_text())["runs_unpadded"]


@pytest.mark.parametrize("others", [layout(dp=2), layout(pp=2) | {"executor": "torch"}])
def test_two_passes_give_the_loss_of_the_whole_global_batch(others):
    (data, test), module = write_data(x=normal(5)), mlp([5], 3, [8])
    trial = project.prepare(SIZES | with_outputs(3) | CONTRASTIVE | others)

    def mean_loss(batch):
        outputs = functional.normalize(module(batch["x"]))
        return functional.cross_entropy(2 * outputs[::2] @ outputs[1::2].T, torch.arange(len(outputs) // 2))

    assert_trains_as_pytorch(trial, module, mean_loss, data, together=2)
    assert record(trial, "evaluation.json")["test_loss"] == pytest.approx(mean_loss(in_float64(test)).item(), rel=1e-5)


@pytest.mark.parametrize(
    "others",
    [
        layout(dp=2, zero=3) | {"recompute_activations": True},
        pytest.param(layout(dp=2, tp=2, pp=2) | {"executor": "torch"}, marks=pytest.mark.slow),
    ],
)
def test_both_passes_have_the_same_dropout(others):
    project.write_data(project.tokens)
    base = TRANSFORMER | {"num_updates": 4}
    twice, once = trained({"loss": "twice"} | others, base), trained({}, base)
    assert_same_training(twice, once)
    for trial in (twice, once):
        evaluate(trial)
    for figure in ("test_loss", "accuracy", "perplexity"):
        assert record(twice, "evaluation.json")[figure] == pytest.approx(record(once, "evaluation.json")[figure], 1e-4)


def test_two_passes_in_mixed_precision_resume_to_the_same_bits(executor):
    write_data(x=normal(5))
    settings = SIZES | with_outputs(3) | CONTRASTIVE | {"lr_params.initial_lr": 0.05}
    exact = trained(settings, project.MLP)
    settings |= {"use_mixed_precision": True, "loss_scale": 64, "checkpoint_period": 2}
    guard(whole := trained(settings, project.MLP))
    assert_same_training(whole, exact, tolerance=1e-2)  # float16 has three digits
    train(resumed := project.crash_at(project.prepare(settings | {"output_dir": "resumed"}), 4))
    assert project.same_bits(final_weights(resumed), final_weights(whole))


TABLE = {"train_data_dir": None, "test_data_dir": None, "data.train": "pairs.csv"}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (TABLE, "`data.test_fraction` would part"),
        (TABLE | {"data.test_fraction": 0, "data.missing": "drop"}, "`data.missing: drop` would part"),
        ({"train_data_dir": "odd"}, "has 5 samples, but the loss takes groups of 2"),
        ({"train_data_dir": "unscored"}, "has no tensor 'before'"),
    ],
)
def test_what_would_spoil_pairs_is_refused(mistake, message):
    data, _ = write_data(x=normal(5), before=normal())
    project.write_shards("odd", **{name: x[:5] for name, x in data.items()})
    project.write_shards("unscored", x=data["x"])
    Path("pairs.csv").write_text("x,before\n1,2\n3,4\n")
    with pytest.raises(UserError, match=message):
        project.prepare(with_outputs(1) | {"loss": "paired"} | mistake)
