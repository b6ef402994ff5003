from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from ortsweep.errors import UserError
from ortsweep.store.programs import load_program
from support import project
from support.project import final_weights, prepare, run, weights_in, write_shards

FROM_FILE = {"model": {}, "model_path": "mine.onnx"}


@pytest.fixture(autouse=True)
def data(workdir):
    return project.write_data()[0]


def factory(name):
    return {"model": {}, "model.factory": f"support.factories:{name}"}


def write_graph(body, opset=17, inputs="float[n, 5] x"):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g ({inputs}) => (float[n, 3] y) {body}'
    )
    weight = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, "mine.onnx")


def changed(trial):
    initial = weights_in(trial.inputs.model)
    return {name for name, values in final_weights(trial).items() if (values != initial[name]).any()}


def test_the_artifacts_are_those_of_onnxruntime_training_and_spare_the_working_directory():
    Path("temp.onnx").write_text("mine")
    folder = prepare().inputs.artifacts
    assert "1.weight_grad.accumulation.buffer" in {
        each.name for each in onnx.load(folder / "training_model.onnx").graph.input
    }
    state = pytest.importorskip("onnxruntime.training.api").CheckpointState.load_checkpoint(folder / "checkpoint")
    assert state.parameters["1.weight"].data.shape == (8, 5)
    assert Path("temp.onnx").read_text() == "mine"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"body.weight", "head.weight", "head.bias", "temperature"}),
        ({"weights_to_train": ["head.*", "body.bias"]}, {"head.weight", "head.bias", "body.bias"}),
        ({"weights_to_train": ["*"]}, {"body.weight", "head.weight", "head.bias", "temperature"}),
        ({"weights_not_to_train": ["*.weight"]}, {"head.bias", "temperature"}),
    ],
)
def test_only_trainable_weights_change(settings, expected):
    assert changed(run(factory("Mixed") | settings)) == expected


@pytest.mark.parametrize("opset", [11, 17, 21, 23])
def test_a_users_file_keeps_its_names_and_constants(opset):
    write_graph("<float s = {2.0}> { h = MatMul(x, w) k = Mul(h, s) y = Sum(k, h, h) }", opset)
    trial = run(FROM_FILE)
    assert changed(trial) == {"w"}
    session = onnxruntime.InferenceSession(trial.folder / "model.onnx")
    assert ([each.name for each in session.get_inputs()], [each.name for each in session.get_outputs()]) == (
        ["x"],
        ["y"],
    )


@pytest.mark.filterwarnings("ignore")
def test_an_eval_mode_export_at_a_fixed_batch_size_gets_its_merged_weights_back():
    layers = [nn.Linear(5, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 3)]
    module = nn.Sequential(*layers)
    torch.onnx.export(module, (torch.zeros(1, 5),), "mine.onnx", dynamo=False)
    assert "3.weight" not in weights_in("mine.onnx")
    final = final_weights(run(FROM_FILE))
    assert final.keys() == module.state_dict().keys()
    assert (final["1.weight"] != final["3.weight"]).all()


def test_several_inputs_and_outputs_through_the_name_map(data):
    write_shards("pairs", a=data["x"], second=data["x"][:, :2].astype(np.float64), spare=data["x"], kind=data["labels"])
    settings = factory("TwoInputs") | {"train_data_dir": "pairs", "test_data_dir": "pairs"}
    with pytest.raises(UserError, match="no tensor for the input 'first'"):
        prepare(settings)
    trial = run(settings | {"input_name_map": {"a": "first", "kind": "labels"}})
    inputs = load_program(trial.inputs.artifacts).inputs
    assert {each.name: each.feature for each in inputs} == {"first": "a", "second": "second", "labels": "kind"}
    assert len(onnxruntime.InferenceSession(trial.folder / "model.onnx").get_outputs()) == 2


def test_flat_features_feed_a_shaped_input():
    write_graph("{ f = Flatten(x) y = MatMul(f, w) }", inputs="float[n, 1, 5] x")
    assert changed(run(FROM_FILE)) == {"w"}


@pytest.mark.parametrize("name", ["my_model:make", "my_model.py:make"])
def test_a_factory_in_the_working_directory(name):
    Path("my_model.py").write_text("import torch\ndef make(width): return torch.nn.Linear(5, width)\n")
    trial = run({"model": {}, "model.factory": name, "model.args.width": "4"})
    assert final_weights(trial)["weight"].shape == (4, 5)


def test_a_factorys_example_sets_the_input_type(data):
    write_shards("whole", x=(data["x"] * 5).astype(np.int64), labels=data["labels"])
    assert changed(run(factory("with_example") | {"train_data_dir": "whole"})) == {"weight", "bias"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model.args.hiden": [3]}, "`model.args.hiden: .3.` is not an argument of the factory. Did you mean 'hidden'"),
        (factory("lineer"), "Did you mean 'linear'"),
        (factory("broken"), "RuntimeError: no weights today"),
        (factory("not_a_module"), "returned str"),
        ({"model.args.input_shape": [7]}, "could not be exported with the inputs"),
        ({"model.args.num_outputs": 2}, "'labels' holds 2 in sample .*, but the model takes 0 to 1"),
        ({"model.args.num_outputs": 1}, "for one logit use `loss: bce_with_logits`"),
        (
            {"model.args.num_outputs": 3, "loss": "mse"},
            r"is int64 \[\] for each sample, but the model needs float32 \[3\]",
        ),
        ({"loss": "model"}, "Return one number"),
        (factory("OwnLoss"), "if it is the loss, set `loss: model`"),
        ({"weights_to_train": ["1.wieght"]}, "Did you mean '1.weight'"),
        ({"weights_not_to_train": ["*"]}, "No float32 weight is left to train"),
        ({"input_name_map": {"z": "input"}}, "the shards have no tensor 'z'"),
        ({"input_name_map": {"x": "inptu"}}, "the model has no input 'inptu'. Did you mean 'input'"),
    ],
)
def test_what_does_not_fit_is_refused_before_training(settings, expected):
    with pytest.raises(UserError, match=expected):
        prepare(settings)


def test_a_token_outside_the_embedding_is_refused():
    text = project.tokens(30)
    text["input_ids"][29, 2] = 11
    write_shards("text", **text)
    with pytest.raises(UserError, match="'input_ids' holds 11 in sample 29"):
        prepare({"model": {}, "model.factory": "ortsweep.models.gpt:gpt", "train_data_dir": "text"})


def test_class_names_are_not_regressed():
    Path("a.csv").write_text("a,label\n" + "1,cat\n2,dog\n" * 10)
    with pytest.raises(UserError, match="`loss: mse` does not fit labels that name 2 classes"):
        prepare({"train_data_dir": None, "test_data_dir": None, "data.train": "a.csv", "loss": "mse"})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{ h = MatMul(x, w) k = Hardmax(h) y = Add(h, k) }", r"flows through node '.*' \(Hardmax\)\. Replace it"),
        (
            "{ h = MatMul(x, w) s = ReduceSum<keepdims = 0>(h) c = Greater(s, s) k = If(c) <then_branch = t () => "
            "(float[n, 3] p) { p = Sin(h) }, else_branch = e () => (float[n, 3] q) { q = Cos(h) }> y = Add(h, k) }",
            r"\(If\)\. Compute both branches",
        ),
        (
            "{ h = MatMul(x, w) i = NonZero(x) f = Cast<to = 1>(i) s = ReduceSum(f) y = Add(h, s) }",
            r"\(NonZero\) depends on the data",
        ),
        (
            "{ h = MatMul(x, w) q, s, z = DynamicQuantizeLinear(h) y = DequantizeLinear(q, s, z) }",
            "The model is quantized",
        ),
        ("{ y = Nonsense(x, w) }", r"node 'y' \(Nonsense\) is not an ONNX operator"),
    ],
)
def test_a_graph_that_cannot_train_is_refused(body, expected):
    write_graph(body)
    with pytest.raises(UserError, match=expected):
        prepare(FROM_FILE)


@pytest.mark.parametrize("content", [b"", b"not a model"])
def test_a_file_that_is_no_model(content):
    Path("mine.onnx").write_bytes(content)
    with pytest.raises(UserError, match=r"mine\.onnx .* Export or copy it again"):
        prepare(FROM_FILE)
