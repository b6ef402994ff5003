"""A loss that the user writes in PyTorch trains as in a plain loop, or is refused with the reason."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from ortsweep.cli import main
from ortsweep.compiler.targets.on_demand import Targets
from ortsweep.errors import UserError
from ortsweep.jobs.evaluate import evaluate
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.models.mlp import mlp
from ortsweep.store.programs import load_program
from ortsweep.sweep.expand import plan_sweep
from support import own_losses, pretrained, project
from support.layouts import TRANSFORMER, assert_same_training, layout, trained
from support.project import exported_weights, final_weights, load_into, metrics, record, table
from support.text_tasks import class_of, tiny_example

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

PLAIN = {"num_updates": 20, "batch_size": 4, "global_batch_size": 8, "shuffle_data": False}
PLAIN |= {"training_optimizer_name": "SGD", "lr_params.initial_lr": 0.1}
PERIODIC = {"checkpoint_period": 2, "checkpoints_dir": "periodic"}
LABELS = {
    "numbers": lambda x: 2 * x[:, 0],
    "two numbers": lambda x: 2 * x[:, :2],
    "counts": lambda x: np.abs(3 * x[:, 0]).astype(np.int64),
    "yes or no": lambda x: (x[:, 0] > 0).astype(np.int64),
    "flags": lambda x: (x[:, :3] > 0).astype(np.int64),
    "classes": lambda x: x[:, :3].argmax(1),
}


def named(function):
    return f"{own_losses.__file__}:{function}"


def write_data(kind):
    return project.write_data(
        lambda *args, **more: (x := project.classes(*args, **more)) | {"labels": LABELS[kind](x["x"])}
    )


def assert_trains_as_a_loop(trial, module, mean_loss, data, optimizer=torch.optim.SGD, max_norm=np.inf):
    """Returns the verdict, and leaves the trained weights in the module."""
    verdict = guard(trial)
    assert (verdict.mixes_samples, verdict.unchecked) == (False, None)
    train(trial)
    evaluate(trial)
    optimizer, expected = optimizer(module.parameters(), trial.settings.lr_params.initial_lr), []
    size = trial.settings.global_batch_size
    for first in range(0, 20 * size, size):
        optimizer.zero_grad()
        loss = mean_loss({name: torch.tensor(x[np.arange(first, first + size) % len(x)]) for name, x in data.items()})
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), max_norm)
        optimizer.step()
        expected.append(loss.item())
    np.testing.assert_allclose(metrics(trial, "loss"), expected, rtol=1e-4)
    return verdict


def tensors(data):
    return {name: torch.tensor(x) for name, x in data.items()}


@pytest.mark.parametrize(
    ("function", "arguments", "kind", "outputs", "label_shape", "figures", "columns"),
    [
        ("huber", {"delta": 0.5}, "counts", 1, [1], "rmse mae r2", "label"),
        ("smooth_l1", {}, "numbers", 1, [], "rmse mae r2", "label"),
        ("piecewise", {}, "two numbers", 2, [2], "rmse mae r2", "label_0 label_1"),
        ("quantiles", {"shares": [0.1, 0.5, 0.9]}, "numbers", 3, [1], "", "label_0 label_1 label_2"),
        ("gaussian", {}, "counts", 2, [], "", "label_0 label_1"),
        ("poisson", {}, "counts", 1, [], "rmse mae r2", "label"),
        ("weighted_bce", {}, "yes or no", 1, [1], "accuracy macro_f1", "label probability_0 probability_1"),
        ("weighted_bce", {"weight": [1.0, 2.0, 5.0]}, "flags", 3, [3], "accuracy macro_f1", "label_0 label_1 label_2"),
        ("binary_focal", {}, "yes or no", 1, [1], "accuracy macro_f1", "label probability_0 probability_1"),
        ("of_the_first", {}, "yes or no", 1, [], "accuracy macro_f1", "label probability_0 probability_1"),
        ("insensitive", {}, "counts", 1, [1], "rmse mae r2", "label"),
        ("focal", {}, "yes or no", 2, None, "accuracy macro_f1 perplexity", "label probability_0 probability_1"),
    ],
)
def test_it_trains_as_in_pytorch(function, arguments, kind, outputs, label_shape, figures, columns):
    (data, test), module = write_data(kind), mlp([5], outputs, [8])
    shutil.copy(own_losses.__file__, "mine.py")
    trial = project.prepare(PLAIN | {"loss": f"mine.py:{function}", "loss_args": arguments})

    def mean_loss(batch):
        labels = batch["labels"] if label_shape is None else batch["labels"].float().view(-1, *label_shape)
        return getattr(own_losses, function)(module(batch["x"]), labels, **arguments).mean()

    assert_trains_as_a_loop(trial, load_into(module, exported_weights(trial)), mean_loss, data)
    found = record(trial, "evaluation.json")
    assert found["test_loss"] == pytest.approx(mean_loss(tensors(test)).item(), rel=1e-4)
    assert found.keys() & {"rmse", "mae", "r2", "accuracy", "macro_f1", "perplexity"} == set(figures.split())
    Path("mine.py").unlink()
    assert main(["predict", str(trial.folder), "test", "--output", "out.csv"]) == 0
    assert list(table("out.csv")[0])[: len(columns.split())] == columns.split()
    assert main(["export", str(trial.folder), "--output", "copy"]) == 0


def as_onnx_file(module):
    torch.onnx.export(module, torch.ones(2, 5), "model.onnx", dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    return PLAIN | {"model": {}, "model_path": "model.onnx"}


def test_an_onnx_file_gives_it_the_probabilities_that_it_ends_in(executor):
    (data, test), module = write_data("classes"), nn.Sequential(mlp([5], 3, [8]), nn.Softmax(1))
    trial = project.prepare(as_onnx_file(module) | {"loss": "support.own_losses:of_probabilities"})
    assert_trains_as_a_loop(
        trial, module, lambda x: own_losses.of_probabilities(module(x["x"]), x["labels"]).mean(), data
    )
    probabilities, found = module(torch.tensor(test["x"])).detach().numpy(), record(trial, "evaluation.json")
    assert found["accuracy"] == pytest.approx(np.mean(probabilities.argmax(1) == test["labels"]))
    of_labels = probabilities[np.arange(21), test["labels"]]
    assert found["perplexity"] == pytest.approx(np.exp(-np.log(of_labels).mean()), rel=1e-4)


@pytest.mark.parametrize("is_file", [False, True])
def test_the_guard_calls_the_function_itself(is_file):
    write_data("numbers")
    hooked = "x = x * 1\n    if x.requires_grad: x.register_hook(lambda slope: 2 * slope)\n    return (x - y) ** 2"
    Path("mine.py").write_text(f"def loss(x, y):\n    {hooked}")
    with pytest.raises(
        UserError, match=r"the gradient of .* The graph of `loss: mine.py:loss` differs from the function"
    ):
        guard(project.prepare((as_onnx_file(mlp([5], 1, [8])) if is_file else {}) | {"loss": "mine.py:loss"}))


def a_language_model():
    model = pretrained.save_model("llama", transformers.AutoModelForCausalLM, max_position_embeddings=32)
    random = np.random.default_rng(0)
    for folder, count in [("train", 40), ("test", 9)]:
        tokens, mask = random.integers(5, 17, (count, 24)), np.arange(24) < random.integers(4, 25, (count, 1))
        labels = np.where(mask & (np.arange(24) > 1), tokens, -100)
        project.write_shards(folder, input_ids=tokens, attention_mask=mask * 1, labels=labels)
    return project.MLP | {"model": {"huggingface": model, "task": "causal_lm"}}


@pytest.mark.parametrize(
    ("task", "function", "executor"),
    [
        ("causal_lm", "masked", "onnxruntime"),
        ("causal_lm", "of_each_text", "torch"),
        ("token_classification", "transposed", "torch"),
    ],
    indirect=["executor"],
)
def test_it_trains_as_in_transformers_and_without_padding(task, function, executor):
    config, sizes = (a_language_model(), PLAIN) if task == "causal_lm" else (tiny_example(task), {})
    trial = project.build(pretrained.exported(config, sizes | {"loss": named(function)}))
    model = class_of(task).from_config(transformers.AutoConfig.from_pretrained(trial.inputs.blueprint))

    def losses(batch):
        labels = batch.pop("labels")
        logits = model(**batch).logits
        if task == "causal_lm":
            logits, labels = logits[:, :-1].contiguous(), labels[:, 1:].contiguous()
        found, plain = getattr(own_losses, function)(logits, labels), nn.CrossEntropyLoss()(logits.mT, labels)
        return (found[labels != -100] if found.ndim == 2 else found).mean(), plain

    load_into(model, exported_weights(trial))
    data, test = map(pretrained.everything_in, (trial.inputs.data.train, trial.inputs.data.test))
    optimizer = (torch.optim.SGD, np.inf) if sizes else (torch.optim.Adam, 1)
    assert assert_trains_as_a_loop(trial, model, lambda batch: losses(batch)[0], data, *optimizer).runs_unpadded
    found, (loss, plain) = record(trial, "evaluation.json"), losses(tensors(test))
    assert [found["test_loss"], found["perplexity"]] == pytest.approx([loss.item(), plain.exp().item()], rel=1e-3)


def test_a_pretrained_regression_under_lora_is_delivered_as_one():
    pretrained.write_table(rows=[(text, len(text)) for text, _ in pretrained.ROWS])
    config = pretrained.config_of(pretrained.save_model("bert"), "sequence_classification") | {"lora": {"rank": 2}}
    own = pretrained.trained(config, {"loss": named("piecewise")})
    assert guard(own).largest_error < 1e-4
    assert json.loads((own.inputs.blueprint / "config.json").read_text())["problem_type"] == "regression"


@pytest.mark.slow
def test_a_layout_gives_the_weights_of_one_process():
    project.write_data(project.tokens)  # of which some samples have no label
    base = TRANSFORMER | {"loss": named("of_each_text"), "evaluation_period": 20}
    split, whole = trained(layout(dp=2, tp=2, pp=2), base), trained({}, base)
    assert_same_training(split, whole)
    (one,), (other,) = (table(trial.folder / "evaluations.csv") for trial in (split, whole))
    for figure in ("test_loss", "perplexity", "accuracy"):
        assert float(one[figure]) == pytest.approx(float(other[figure]), rel=1e-4)


def test_it_stays_float32_in_mixed_precision_and_resumes_to_the_same_bits(executor):
    write_data("yes or no")
    Path("mine.py").write_text("def loss(x, y):\n    return (x.sigmoid() - y) ** 2")
    settings = {"loss": "mine.py:loss", "use_mixed_precision": True, "loss_scale": 64}
    guard(whole := trained(settings, project.MLP))
    assert_same_training(whole, trained({"loss": "mine.py:loss"}, project.MLP), tolerance=1e-2)  # float16's digits
    train(resumed := project.crash_at(project.prepare(settings | {"output_dir": "resumed"} | PERIODIC), 4))
    assert project.same_bits(final_weights(resumed), final_weights(whole))
    folder = whole.inputs.artifacts
    graph = Targets(folder, load_program(folder)).training("torch" if executor == "torch" else "cuda").graph
    narrow = {node.op_type for node in graph.node if node.name.endswith("/narrow")}
    assert ("Gemm" in narrow, narrow & {"Sigmoid", "SigmoidGrad"}) == (True, set())


def test_only_another_computation_restarts_a_trial(caplog):
    write_data("numbers")
    settings = as_onnx_file(mlp([5], 1, [8])) | {"loss": "mine.py:loss"} | PERIODIC
    for code, restarts in [("(x - y) ** 2", False), ("(x - y) ** 2  # a remark", False), ("(x - y) ** 4", True)]:
        Path("mine.py").write_text(f"def loss(x, y):\n    return 0.1 * {code}")
        project.crash_at(project.prepare(settings), 4)
        assert ("the loss function changed after it was written" in caplog.text) == restarts


MISTAKES = {
    "return F.mse_loss(x, y)": 'returns one number for the whole batch.*reduction="none"',
    "return torch.cat([x - y, x + y], 1)": r"returns the shape \[3, 2\]\. It was given outputs \[3, 1\] and float32",
    "return (x.view(-1) - y.view(-1, 1)) ** 2": r"broadcasts \[batch\] against \[batch, 1\] in .*mine.py, line 3",
    "return (x - x.mean() - y) ** 2": "mixes samples",
    "return (x - y) ** 2 / len(x)": "mixes samples",
    "return (x - y) ** 2 if y.max() > 1 else x": "reads the data into Python in .*mine.py, line 3",
    "return torch.stack([(a - b) ** 2 for a, b in zip(x, y)])": "at another (batch )?size",
    "return (x - y + torch.rand(1)) ** 2": "draws random numbers",
    "return (x.double() - y) ** 2": "computes in float64 in .*mine.py, line 3",
    "return torch.lgamma(x) * y": "`loss: mine.py:loss` cannot be exported.* aten::lgamma",
    "return torch.fmod(x, 0.3) * y": "cannot be differentiated, .* operator Mod",
    "return (x.round() - y) ** 2": "has no gradient for the outputs",
    "return ((x - y) ** 2)[torch.where(y == y)]": "size depends on the data",
    "return x - y, x": "returned tuple",
    "return x - why": "failed in .*mine.py, line 3: NameError",
    "return x -": "could not be imported: SyntaxError.*line 3",
}


@pytest.mark.parametrize(("body", "message"), MISTAKES.items())
def test_a_function_that_breaks_the_contract_is_refused(body, message):
    write_data("numbers")
    Path("mine.py").write_text(f"import torch, torch.nn.functional as F\ndef loss(x, y):\n    {body}")
    with pytest.raises(UserError, match=message):
        project.prepare(as_onnx_file(mlp([5], 1, [8])) | {"loss": "mine.py:loss"})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"loss": "absent.py:huber"}, "`loss: absent.py:huber` names no installed or local module"),
        ({"loss": "mine.py"}, "is not valid. Choose from: .*file.py:function"),
        ({"loss": named("hubert")}, "there is no 'hubert'. Did you mean 'huber'"),
        ({"loss": "torch.nn:HuberLoss"}, "is a class"),
        ({"loss_args.detla": 2}, "`loss_args.detla: 2` is no argument of .* Did you mean 'delta'"),
        ({"loss": named("quantiles")}, "needs the argument 'shares'. Set `loss_args.shares`"),
        ({"loss": "mse", "loss_args.delta": 2}, "has no effect with `loss: mse`"),
        ({"class_axis": 1}, "`class_axis` has no effect"),
        ({"sweep.metric": "accuracy"}, "accuracy is not measured with .*, which has the labels of `loss: mse`"),
        ({"sweep": {"grid": {"loss_args.delta": [1, 2]}}}, "differ in `loss_args.delta`, so their losses cannot"),
        ({"sweep": {"grid": {"loss": ["mse", named("huber")]}}}, "differ in `loss` or"),
    ],
)
def test_a_mistake_in_the_config_is_refused(mistake, message):
    write_data("numbers")
    with pytest.raises(UserError, match=message):
        project.run(as_onnx_file(mlp([5], 1, [8])) | {"loss": named("huber")} | mistake)


def test_a_loss_that_is_flat_for_small_outputs_is_accepted():
    write_data("numbers")
    Path("mine.py").write_text("def loss(x, y):\n    return (-x).relu() * y.abs()")
    train(trial := project.prepare(as_onnx_file(mlp([5], 1, [8])) | {"loss": "mine.py:loss"}))
    assert max(metrics(trial, "grad_norm")) > 0


def test_a_sweep_gives_its_arguments_only_to_the_function():
    write_data("numbers")
    grid = {"loss": ["mse", "torch.nn.functional:huber_loss"], "loss_args.delta": [0.1, 2]}
    config = {"loss_args": {"reduction": "none"}, "sweep": {"grid": grid, "metric": "rmse"}}
    trials = plan_sweep(project.MLP | config).trials.values()
    assert [trial.settings.loss_args.get("delta") for trial in trials] == [None, 0.1, 2]
    for trial in trials:
        train(project.build(trial))
    squared, narrow, wide = (metrics(trial, "loss")[0] for trial in trials)
    assert 0 < narrow < wide <= squared / 2


def test_it_gets_a_url_whole_and_no_result_has_its_token(monkeypatch):
    monkeypatch.setenv("ORTSWEEP_SECRETS", "")
    write_data("numbers")
    Path("mine.py").write_text("def loss(x, y, url):\n    assert url.endswith('s3cret')\n    return (x - y) ** 2")
    trial = project.prepare({"loss": "mine.py:loss", "loss_args.url": "https://example.org/w?id=3&token=s3cret"})
    assert trial.settings.loss_args == {"url": "https://example.org/w?id=3&token=***"}
    assert "s3cret" not in (trial.inputs.artifacts / "program.json").read_text()


def test_padding_never_counts():
    project.write_data(project.tokens)
    model = {"factory": "torch.nn:Embedding", "args": {"num_embeddings": 11, "embedding_dim": 11}}
    base = project.MLP | {"model": model}
    for function in ("gathered", "selected"):
        assert guard(project.prepare({"loss": named(function)}, base)).largest_error < 1e-4
    for function, message in [("with_padding", "lets padding count"), ("shifting", "neither drop nor shift")]:
        with pytest.raises(UserError, match=message):
            project.prepare({"loss": named(function)}, base)
