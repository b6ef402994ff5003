"""A module trains as it does in PyTorch, or is refused."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional

from ortsweep.cli import main
from ortsweep.errors import UserError
from ortsweep.jobs.guard import guard
from ortsweep.jobs.train import train
from ortsweep.store.programs import load_program
from support import layouts, modules, project
from support.modules import config
from support.project import crash_at, final_weights, metrics, prepare, record, relative_error, run, same_bits

pytestmark = pytest.mark.usefixtures("workdir")


def in_pytorch(name, data, output=lambda result: result, **arguments):
    """The config's 40 updates of SGD. Returns the module, and the loss of each batch that has labels."""
    torch.manual_seed(0)
    module, losses = getattr(modules, name)(**arguments).train(), []
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for update in range(40):
        x, labels = (torch.tensor(data[key][update % 4 * 16 :][:16]) for key in ("x", "labels"))
        if (labels >= 0).any():
            optimizer.zero_grad()
            (loss := functional.cross_entropy(output(module(x)), labels)).backward()
            optimizer.step()
            losses.append(loss.item())
    return module.eval(), losses


def delivered(trial, x):
    session = onnxruntime.InferenceSession(trial.folder / "model.onnx")
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def assert_as_in_pytorch(trial, module, test, output=lambda result: result):
    expected = module.state_dict() | dict(module.named_buffers())
    for name, values in final_weights(trial).items():
        np.testing.assert_allclose(values, expected[name].numpy(), rtol=1e-4, atol=1e-5, err_msg=name)
    scores, labels = output(module(torch.tensor(test["x"]))).detach(), torch.tensor(test["labels"])
    assert relative_error(delivered(trial, test["x"]), scores.numpy()) < 1e-4
    figures = record(trial, "evaluation.json")
    assert figures["test_loss"] == pytest.approx(functional.cross_entropy(scores, labels).item(), rel=1e-4)
    assert figures["accuracy"] == pytest.approx((scores.argmax(1) == labels)[labels >= 0].float().mean().item())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in ("StraightThrough", "ThroughData", "NoGrad", "Reversal", "Binarized", "OwnProduct")),
        *((name, {}) for name in ("Checkpointed", "ScaledInTraining", "CeilPooled", "FrozenRecurrent")),
        *((name, {}) for name in ("Normalized", "FrozenNorm", "SharedNorm", "Centred")),
        *((name, {}) for name in ("WrittenThroughData", "ClampedUnseen", "SignedInPlace", "DetachedInPlace")),
        *((name, {}) for name in ("HookedAtTheRoot", "Structured", "InstanceNormalized")),
        ("Normalized", {"track_running_stats": False}),
        ("Counting", {"warm_up": 0}),
        ("Packed", {"unpacks": True}),
        *(("all_scripted", {"kind": kind}) for kind in ("Plain", "Normalized")),
        *(("Attending", {"mask": mask}) for mask in ("boolean", "additive", "trained")),
        *(("Blinded", {"mask": mask}) for mask in ("product", "keys", "choice", "two sums")),
        *(("Blinded", {"mask": mask}) for mask in ("filled", "filled and added")),
    ],
    ids=str,
)
def test_training_ends_where_pytorchs_does(executor, caplog, name, arguments):
    data, test = modules.write_data()
    batches = {"batch_size": 37, "global_batch_size": 16} if arguments.get("track_running_stats") is False else {}
    trial = run({}, config(name, **arguments))
    module, losses = in_pytorch(name, data, **arguments)
    np.testing.assert_allclose(metrics(trial, "loss"), losses, rtol=1e-4)
    if not batches:  # without running statistics, the figures depend on how the test data is batched
        assert_as_in_pytorch(trial, module, test)
    assert guard(trial).largest_error < 1e-4
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []


@pytest.mark.parametrize(
    ("kind", "key", "wanted"),
    [("logits", "logits", None), ("scores", "scores", "scores"), ("named tuple", 1, None), ("tuple", 2, 2)],
)
def test_the_loss_reads_the_logits_or_the_named_output(kind, key, wanted):
    data, test = modules.write_data()
    trial = run({"model.output": wanted}, config("Outputs", kind=kind))
    module, _ = in_pytorch("Outputs", data, lambda result: result[key], kind=kind)
    assert_as_in_pytorch(trial, module, test, lambda result: result[key])
    assert len(onnx.load(trial.folder / "model.onnx").graph.output) == 2


def test_an_output_that_does_not_exist_is_refused():
    modules.write_data()
    with pytest.raises(UserError, match=r"`model.output: score` is not an output of the model\. Did you mean 'scores'"):
        prepare({"model.output": "score"}, config("Outputs", kind="scores"))


@pytest.mark.parametrize("name", ["DropPath", "Noisy", "ChannelDropout", "Recurrent", "Centred"])
@pytest.mark.slow
def test_chance_and_state_are_for_training_only_and_resume_exactly(executor, name):
    _, test = modules.write_data()
    trial = run({"num_updates": 8}, config(name))
    assert guard(trial).largest_error < 1e-4
    module = project.load_into(getattr(modules, name)(), weights := final_weights(trial)).eval()
    if "peak" in weights:
        module.peak = torch.tensor(weights["peak"])
    assert relative_error(delivered(trial, test["x"]), module(torch.tensor(test["x"])).detach().numpy()) < 1e-5

    saving = {"num_updates": 8, "output_dir": "resumed", "checkpoints_dir": "saved", "checkpoint_period": 2}
    train(resumed := crash_at(prepare(saving, config(name)), 6))
    assert same_bits(final_weights(resumed), weights)
    standing_still = run({"num_updates": 4, "batch_size": 64, "lr_params.initial_lr": 0}, config(name))
    assert len(set(metrics(standing_still, "loss"))) == 4


@pytest.mark.parametrize("layout", [{"dp": 2}, {"tp": 2}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("name", ["Noisy", "Reversal"])
@pytest.mark.slow
def test_draws_and_custom_gradients_are_the_same_in_every_layout(name, layout):
    modules.write_data()
    base = config(name) | {"num_updates": 6, "batch_size": 4, "global_batch_size": 16}
    alone, split = run({}, base), prepare(layouts.layout(**layout), base)
    assert guard(split).largest_error < 1e-4
    train(split)
    np.testing.assert_allclose(metrics(split, "loss"), metrics(alone, "loss"), rtol=1e-5)


def test_state_rules_out_a_pipeline():
    modules.write_data()
    program = load_program(prepare(layouts.layout(pp=2), config("Centred")).inputs.artifacts)
    assert "`forward` changes centre, peak" in program.obstacle


def test_dropout_that_the_module_keeps_on_stays_on_in_the_delivered_model():
    _, test = modules.write_data()
    trial = run({"num_updates": 2}, config("AlwaysDropping"))
    scores = delivered(trial, np.repeat(test["x"][:1], 2, 0))
    assert (scores[0] != scores[1]).any()
    assert guard(trial).largest_error < 1e-4


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("ClippedBackward", {}, "The `backward` of Clip is neither the derivative"),
        ("LayerDrop", {}, r"modules.py, line \d+ makes a choice in Python from a random number"),
        ("PythonChance", {}, "draws random numbers from NumPy or from `random`"),
        ("ClampingItsWeight", {}, "`forward` itself changes the weight b.weight"),
        ("ClampingLater", {}, "`forward` itself changes the weight b.weight"),
        ("Renormalizing", {}, "`forward` itself changes the weight table.weight"),
        ("Teacher", {}, "`forward` itself changes the weight teacher.weight"),
        ("SaturatedBackward", {}, "The `backward` of Saturating is neither the derivative"),
        ("Mixup", {}, "makes a choice in Python from a random number"),
        ("ScaledByItem", {}, r"modules.py, line \d+ reads a number into Python"),
        ("Averaging", {}, "`forward` changes mean, and then gives other results"),
        *(
            ("Scheduled", {"keeper": keeper}, f"`forward` counts in {name}")
            for keeper, name in [("numpy", "step"), ("tensor", "step"), ("buffer", "step"), ("helper", "clock.step")]
        ),
        ("Gated", {}, "`forward` counts in calls"),
        ("Autocasting", {}, "turns on `torch.autocast`"),
        ("Packed", {"unpacks": False}, "A packed sequence can be exported only if"),
        ("RootOfZero", {}, "The `backward` of SafeRoot is neither the derivative"),
        ("all_scripted", {"kind": "Drifting"}, "TorchScript changes shift"),
        ("scripted", {}, "Leave out `torch.jit.script`"),
        ("Counting", {"warm_up": 500}, "`forward` counts in calls"),
        ("Normalized", {"momentum": None}, "`forward` changes norm.num_batches_tracked"),
        ("Eigenvalues", {}, "has no translation of aten::.*eig"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused_in_one_line(capfd, name, arguments, expected):
    modules.write_data()
    with pytest.raises(UserError, match=expected) as caught:
        prepare({}, config(name, **arguments))
    assert "\n" not in str(caught.value)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("name", ["data_parallel", "compiled", "Sampling"])
def test_wrappers_and_a_librarys_own_checks_are_no_obstacle(caplog, name):
    modules.write_data()
    trial = prepare({}, config(name))
    assert guard(trial).largest_error < 1e-4
    assert set(load_program(trial.inputs.artifacts).trainable) == set(modules.Plain().state_dict())
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []


def test_the_guard_judges_torchscript():
    modules.write_data()
    assert guard(prepare({}, config("all_scripted", kind="Dropping"))).largest_error < 1e-4
    with pytest.raises(UserError, match="differs from PyTorch in: the gradient of 'a"):
        guard(prepare({}, config("all_scripted", kind="Rounding")))


def write_pixels(classes):
    generator = np.random.default_rng(0)
    images = (generator.normal(size=(count, classes, 8, 8)).astype(np.float32) for count in (64, 37))
    return [
        project.write_shards(part, x=x, labels=x.argmax(1)) for part, x in zip(("train", "test"), images, strict=True)
    ]


@pytest.mark.parametrize(("classes", "settings"), [(3, {}), (8, {"class_axis": 1})])
def test_classes_may_be_on_the_second_axis(executor, classes, settings):
    data, test = write_pixels(classes)
    trial = run(settings, config("segmenter", classes=classes))
    module, _ = in_pytorch("segmenter", data, classes=classes)
    assert_as_in_pytorch(trial, module, test)

    np.save("new.npy", test["x"][:1])
    assert main(["predict", str(trial.folder), "new.npy", "--output", "new.csv"]) == 0
    (row,) = project.table("new.csv")
    expected = module(torch.tensor(test["x"][:1])).argmax(1).flatten().tolist()
    assert [int(row[f"label_{place}"]) for place in range(64)] == expected


def test_where_both_axes_fit_the_labels_the_setting_is_asked_for():
    write_pixels(8)
    with pytest.raises(UserError, match="Set `class_axis` to 1 or to -1"):
        prepare({}, config("segmenter", classes=8))
    with pytest.raises(UserError, match="`class_axis: 4` is no axis of classes"):
        prepare({"class_axis": 4}, config("segmenter", classes=8))


def test_the_axis_of_the_classes_is_not_guessed_after_a_transpose():
    write_pixels(8)
    Path("turned.py").write_text(
        "from torch import nn\n"
        "class Turned(nn.Linear):\n"
        "    def __init__(self): super().__init__(8, 8)\n"
        "    def forward(self, x): return super().forward(x).permute(0, 3, 1, 2)\n"
    )
    with pytest.raises(UserError, match="Set `class_axis` to 1 or to -1"):
        prepare({"model.factory": "turned.py:Turned"}, config("Plain"))


def test_batches_without_labels_do_not_count_in_the_training_loss():
    data, test = modules.write_data(ignoring=slice(16, 32))
    trial = run({}, config("Plain"))
    module, losses = in_pytorch("Plain", data)
    assert_as_in_pytorch(trial, module, test)
    assert record(trial, "training.json")["train_loss"] == pytest.approx(np.mean(losses[-3:]), rel=1e-5)


def test_data_without_any_label_is_refused():
    modules.write_data(ignoring=slice(None))
    with pytest.raises(UserError, match="every label is -100"):
        prepare({}, config("Plain"))


def test_a_peft_model_trains_its_adapters_and_takes_any_length():
    project.write_data(project.tokens)
    trial = run({"num_updates": 3}, config("fine_tuned_llama"))
    assert guard(trial).largest_error < 1e-4
    trained = load_program(trial.inputs.artifacts).trainable
    assert [".lora_" in name for name in trained] == [True] * 4
    module, longer = (
        project.load_into(modules.fine_tuned_llama(), final_weights(trial)),
        project.tokens(3, 9)["input_ids"],
    )
    assert relative_error(delivered(trial, longer), module.eval()(torch.tensor(longer)).logits.detach().numpy()) < 1e-5


def test_a_trained_model_trains_on_as_an_ordinary_file():
    modules.write_data()
    for name, state in [("Normalized", ["norm.running_mean", "norm.running_var"]), ("Centred", [])]:
        path = run({"num_updates": 2}, config(name)).folder / "model.onnx"
        again = run({"model": {}, "model_path": str(path), "num_updates": 2}, config(name))
        assert list(load_program(again.inputs.artifacts).state) == state
