"""The many ways in which a file can hold one model all train to the weights that PyTorch gives."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from ortsweep.errors import UserError
from ortsweep.store.programs import load_program
from support import project, user_files
from support.project import final_weights, prepare, record, relative_error, run, weights_in, write_shards
from support.user_files import PATH, SETTINGS, after_sgd, as_tensor, parsed, predictions, random_weights

pytestmark = pytest.mark.filterwarnings("ignore")

WEIGHTS = random_weights(u=(5, 4), b=(4,), v=(4, 3))
LAYERS = "p = MatMul(x, u) q = Add(p, b) h = Tanh(q) z = MatMul(h, v)"
PLAIN = f"{{ {LAYERS} y = Identity(z) }}"
KERAS = {"u": (5, 8), "b": (8,), "v": (8, 1), "c": (1,)}


@pytest.fixture(autouse=True)
def data(workdir):
    return project.write_data()[0]


def layers(x, u, b, v):
    return (x @ u + b).tanh() @ v


def assert_trained_to(trial, expected, initial=WEIGHTS):
    assert load_program(trial.inputs.artifacts).trainable.keys() == expected.keys()
    found = final_weights(trial)
    for name in expected:
        assert relative_error(found[name] - initial[name], expected[name] - initial[name]) < 1e-4, name


def scores_with(weights, x):
    return layers(as_tensor(x), **{name: torch.tensor(values) for name, values in weights.items()})


def as_constant_nodes():
    model = parsed(PLAIN, {})
    tensors = {name: {"value": onnx.numpy_helper.from_array(values)} for name, values in WEIGHTS.items()}
    for name, value in (tensors | {"b": {"value_floats": WEIGHTS["b"].tolist()}}).items():
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], **value))
    onnx.save(model, PATH)


def as_nested_functions():
    header = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    body = f"""{{ h = own.Layer(x, u, b) y = own.Product(h, v) }}
        {header} Layer (i, w, c) => (o) {{ p = own.Product(i, w) q = Add(p, c) o = Tanh(q) }}
        {header} Product (i, w) => (o) {{ o = MatMul(i, w) }}"""
    onnx.save(parsed(body, WEIGHTS), PATH)


def with_external_data():
    onnx.save(parsed(PLAIN, WEIGHTS), PATH, save_as_external_data=True, location="mine.data", size_threshold=0)
    assert Path("mine.data").stat().st_size >= sum(values.nbytes for values in WEIGHTS.values())


def with_weights_listed_as_inputs():
    inputs = "float[n, 5] x, float[5, 4] u, float[4] b, float[4, 3] v"
    onnx.save(parsed(PLAIN, WEIGHTS, opset=8, ir=3, inputs=inputs), PATH)


def in_the_newest_versions():
    onnx.save(parsed(PLAIN, WEIGHTS, opset=onnx.defs.onnx_opset_version(), ir=onnx.IR_VERSION), PATH)


def with_minus_one_for_any_batch_size():
    onnx.save(parsed(PLAIN, WEIGHTS, inputs="float[-1, 5] x", output="float[-1, 3] y"), PATH)


def with_nodes_out_of_order():
    onnx.save(parsed("{ y = MatMul(h, v) h = Tanh(q) q = Add(p, b) p = MatMul(x, u) }", WEIGHTS, opset=11, ir=6), PATH)


@pytest.mark.parametrize(
    "save",
    [
        as_constant_nodes,
        as_nested_functions,
        with_external_data,
        with_weights_listed_as_inputs,
        in_the_newest_versions,
        with_minus_one_for_any_batch_size,
        with_nodes_out_of_order,
    ],
)
def test_however_it_is_stored(data, save):
    save()
    trial, expected = run(SETTINGS), after_sgd(layers, WEIGHTS, data)
    assert_trained_to(trial, expected)
    Path("mine.data").unlink(missing_ok=True)
    onnx.checker.check_model(trial.folder / "model.onnx", full_check=True)
    assert relative_error(predictions(trial, data), scores_with(expected, data["x"]).numpy()) < 1e-5


@pytest.mark.parametrize(
    ("body", "dtype", "output", "expected"),
    [
        (
            "z = MatMul(x, w) y = ArgMax<axis = 1>(z)",
            np.float32,
            "int64[n, 1] y",
            "'y' has no gradient. Put the scores",
        ),
        ("h = Cast<to = 10>(x) y = MatMul(h, w)", np.float16, "float16[n, 3] y", "Export the model in float32"),
        ("e = Exp(w) y = MatMul(x, e)", np.float32, "float[n, 3] y", "taken for constants: w. Name the weights"),
    ],
)
def test_a_file_with_nothing_to_train_gets_the_reason(body, dtype, output, expected):
    onnx.save(parsed(f"{{ {body} }}", {"w": random_weights(w=(5, 3))["w"].astype(dtype)}, output=output), PATH)
    with pytest.raises(UserError, match=expected):
        prepare(SETTINGS)


def test_external_data_that_was_left_behind():
    with_external_data()
    Path("mine.data").unlink()
    with pytest.raises(UserError, match=r"mine\.onnx cannot be read .*mine\.data"):
        prepare(SETTINGS)


@pytest.mark.parametrize(
    ("opset", "ending"),
    [
        (11, "y = Softmax(z)"),
        (17, "s = Softmax<axis = 1>(z) y = Identity(s)"),
        (17, "t = Transpose(z) s = Softmax<axis = 0>(t) y = Transpose(s)"),
        (11, "t = Unsqueeze<axes = [1]>(z) s = Softmax<axis = 1>(t) y = Flatten(s)"),
    ],
)
def test_a_classifier_that_ends_in_softmax_gets_no_second_one_and_keeps_its_own(data, opset, ending):
    onnx.save(parsed(f"{{ {LAYERS} {ending} }}", WEIGHTS, opset), PATH)
    trial, expected = run(SETTINGS | {"test_data_dir": "train"}), after_sgd(layers, WEIGHTS, data)
    assert_trained_to(trial, expected)
    scores = scores_with(expected, data["x"])
    assert relative_error(predictions(trial, data), scores.softmax(1).numpy()) < 1e-5
    loss = functional.cross_entropy(scores, torch.tensor(data["labels"])).item()
    assert record(trial, "evaluation.json")["test_loss"] == pytest.approx(loss, rel=1e-5)


def test_a_binary_classifier_that_ends_in_a_squeezed_sigmoid(data):
    data = write_shards("binary", x=data["x"], labels=(data["labels"] > 0).astype(np.float32))
    weights = random_weights(u=(5, 4), b=(4,), v=(4, 1))
    onnx.save(
        parsed(f"{{ {LAYERS} s = Sigmoid(z) y = Squeeze<axes = [1]>(s) }}", weights, 11, output="float[n] y"), PATH
    )
    trial = run(SETTINGS | {"loss": "bce_with_logits", "train_data_dir": "binary", "test_data_dir": None})
    expected = after_sgd(
        lambda **each: layers(**each)[:, 0], weights, data, functional.binary_cross_entropy_with_logits
    )
    assert_trained_to(trial, expected, weights)


def test_a_boolean_input_fed_from_a_column_of_zeros_and_ones(data):
    known = np.random.default_rng(1).random((40, 4)) < 0.6
    write_shards("masked", **data, known=known.astype(np.uint8))
    body = "<float zero = {0}> { p = MatMul(x, u) q = Add(p, b) h = Where(known, q, zero) y = MatMul(h, v) }"
    onnx.save(parsed(body, WEIGHTS, inputs="float[n, 5] x, bool[n, 4] known"), PATH)
    trial = run(SETTINGS | {"train_data_dir": "masked", "test_data_dir": "masked"})
    expected = after_sgd(lambda x, known, u, b, v: (x @ u + b) * known @ v, WEIGHTS, data | {"known": known})
    assert_trained_to(trial, expected)

    write_shards("counts", **data, known=known * 2)
    with pytest.raises(UserError, match="'known' holds 2"):
        prepare(SETTINGS | {"train_data_dir": "counts", "test_data_dir": None})


def test_a_keras_regression_trains_and_keeps_its_normalization(data, caplog):
    """Keras 3 -> SavedModel -> tf2onnx, of Normalization, Dense(8, "relu") and Dense(1)."""
    path = Path(__file__).with_name("keras_regression.onnx")
    stored = weights_in(path)
    by_shape = {name: next(key for key in stored if stored[key].shape == shape) for name, shape in KERAS.items()}
    mean, scale = (stored[key] for key in sorted(stored.keys() - by_shape.values(), reverse=True))
    data = write_shards("prices", x=data["x"] * 10 + 50, labels=data["x"] @ np.arange(5, dtype=np.float32) / 5)
    trial = run(SETTINGS | {"model_path": str(path), "loss": "mse", "train_data_dir": "prices", "test_data_dir": None})

    def dense(x, u, b, v, c):
        return ((((x - as_tensor(mean)) * as_tensor(scale)) @ u + b).relu() @ v + c)[:, 0]

    expected = after_sgd(dense, {name: stored[key] for name, key in by_shape.items()}, data, functional.mse_loss)
    assert_trained_to(trial, {key: expected[name] for name, key in by_shape.items()}, stored)
    for key in stored.keys() - by_shape.values():
        assert (final_weights(trial)[key] == stored[key]).all()
        assert re.search(f"Constants, .*{re.escape(key)}", caplog.text)


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_fresh_weights_that_an_exporter_merged_train_apart(data, caplog, dynamo):
    torch.manual_seed(0)
    block = [[nn.Linear(5, 5), nn.LayerNorm(5), nn.Tanh()] for _ in range(2)]
    module = nn.Sequential(*block[0], *block[1], nn.Linear(5, 3))
    for layer in (module[0], module[3]):
        nn.init.zeros_(layer.bias)
    user_files.export(module.eval(), torch.zeros(2, 5), dynamo=dynamo)
    initial = {name: weight.detach().numpy() for name, weight in module.named_parameters()}
    assert len(weights_in(PATH)) < len(initial)

    def forward(x, **weights):
        return torch.func.functional_call(module, weights, x)

    assert_trained_to(run(SETTINGS), after_sgd(forward, initial, data), initial)
    assert "Separated from equal initializers" in caplog.text


def test_convolutions_get_their_biases_of_zero_back(data):
    up, down = nn.ConvTranspose1d(2, 6, 2, groups=2), nn.Conv1d(6, 3, 3)
    for layer in (up, down):
        nn.init.zeros_(layer.bias)
    module = nn.Sequential(up, nn.Tanh(), down, nn.Flatten())
    user_files.export(module.eval(), torch.zeros(2, 2, 2))
    assert weights_in(PATH).keys().isdisjoint(["0.bias", "2.bias"])
    data = write_shards("signals", **project.classes(40, shape=(2, 2)))
    initial = {name: weight.detach().numpy() for name, weight in module.named_parameters()}
    expected = after_sgd(lambda x, **weights: torch.func.functional_call(module, weights, x), initial, data)
    assert_trained_to(run(SETTINGS | {"train_data_dir": "signals", "test_data_dir": None}), expected, initial)


def test_accumulation_where_weights_share_a_gradient_or_one_has_several(data):
    """u and w get the same tensor as their gradient, v is read twice, and b's gradient is also read for c's."""
    weights = random_weights(u=(5, 3), w=(5, 3), v=(3, 3), b=(3,), c=(3,))
    body = "{ s = Add(u, w) e = Sin(c) d = Add(b, e) p = Gemm(x, s, d) q = Gemm(p, v) y = Gemm<transB = 1>(q, v) }"
    onnx.save(parsed(body, weights), PATH)
    expected = after_sgd(lambda x, u, w, v, b, c: (x @ (u + w) + b + c.sin()) @ v @ v.T, weights, data)
    trial = run(SETTINGS | {"batch_size": 2, "global_batch_size": 8, "weights_to_train": list(weights)})
    assert_trained_to(trial, expected, weights)


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("folded", [False, True])
def test_batch_norm_that_an_exporter_folded_away_gets_a_warning(caplog, dynamo, folded):
    between = nn.Identity() if folded else nn.Tanh()
    module = nn.Sequential(nn.Conv1d(1, 3, 5, bias=False), between, nn.BatchNorm1d(3), nn.Flatten())
    user_files.export(module.eval(), torch.zeros(2, 1, 5), dynamo=dynamo)
    assert bool(load_program(prepare(SETTINGS).inputs.artifacts).state) != folded
    assert ("The exporter folded BatchNorm" in caplog.text) == folded
