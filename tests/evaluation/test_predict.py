import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from sklearn import metrics

from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.evaluation.predict import predict
from support import project
from support.pretrained import WORDS, save_tokenizer

pytestmark = pytest.mark.usefixtures("workdir")

GPT = {"model": {}, "model.factory": "ortsweep.models.gpt:gpt", "model.args": {"width": 16, "layers": 1}}


def trained(data, **settings):
    """Leaves only the folder `copy` to predict from. Returns the evaluation, and the model's outputs on the shards."""
    trial = project.run({"train_data_dir": None, "test_data_dir": None, "data": data} | settings)
    Path("copy").mkdir()
    for name in ("model.onnx", "config.yaml"):
        shutil.copy(trial.folder / name, "copy")
    shutil.copytree(
        trial.inputs.data.converted, "copy", dirs_exist_ok=True, ignore=shutil.ignore_patterns("train", "test")
    )
    shards, session = Shards(trial.inputs.data.test), onnxruntime.InferenceSession("copy/model.onnx")
    batch = shards.read(np.arange(len(shards)), shards.features)
    (name,) = (each.name for each in session.get_inputs())
    outputs = session.run(None, {name: batch.get(name, next(iter(batch.values())))})[0]
    evaluation = project.record(trial, "evaluation.json")
    shutil.rmtree("results")
    return evaluation, outputs


def predicted(source, folder="copy"):
    predict(Path(folder), Path(source), Path("out.csv"))
    with Path("out.csv").open(newline="") as stream:
        header, *rows = csv.reader(stream)
    return dict(zip(header, map(np.array, zip(*rows, strict=True)), strict=True))


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


def probabilities(columns):
    return np.array([each for name, each in columns.items() if name.startswith("probability_")], float).T


def write_table(path, header, rows, **options):
    with Path(path).open("w", newline="") as stream:
        csv.writer(stream, **options).writerows([header, *rows])


def animals(classes, count=40):
    sizes = np.random.default_rng(0).normal(50, 9, count).round(2)
    rows = [["" if row == 3 else size, "pq"[row % 2], classes[row % len(classes)]] for row, size in enumerate(sizes)]
    write_table("a.csv", ["size", "coat", "kind"], rows)
    return rows


TABLE = {"train": "a.csv", "test": "a.csv", "label": "kind", "missing": "mean", "standardize": True}


def test_classes_from_a_table_that_was_saved_differently(capsys):
    rows = animals(["=1+1", "cat", "dog"])
    _, outputs = trained(TABLE)
    new = [["x", coat, str(size).replace(".", ",")] for size, coat, _ in rows]
    write_table("new.csv", ["Note", "COAT", "Size"], new, delimiter=";")
    found = predicted("new.csv")
    assert list(found) == ["kind", "probability_=1+1", "probability_cat", "probability_dog"]
    assert found["kind"].tolist() == [["'=1+1", "cat", "dog"][number] for number in outputs.argmax(1)]
    np.testing.assert_allclose(probabilities(found), softmax(outputs), atol=1e-6)
    predict(Path("copy"), Path("new.csv"), None)
    assert capsys.readouterr().out == Path("out.csv").read_text()

    # As a model that ends in Softmax and takes batches of 3 only.
    model = onnx.load("copy/model.onnx")
    model.graph.node.append(onnx.helper.make_node("Softmax", [model.graph.output[0].name], ["p"]))
    model.graph.output[0].name = "p"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 3
    onnx.save(model, "copy/model.onnx")
    np.testing.assert_allclose(probabilities(predicted("new.csv")), softmax(outputs), atol=1e-6)

    for content, expected in [("size\n1\n", "lacks the training data's column 'coat'"), ("size,coat\n", "no rows")]:
        Path("bad.csv").write_text(content)
        with pytest.raises(UserError, match=expected):
            predict(Path("copy"), Path("bad.csv"), Path("none.csv"))
    assert not list(Path().glob("*none*"))
    with pytest.raises(UserError, match="is the input"):
        predict(Path("copy"), Path("new.csv"), Path("new.csv"))


def test_one_logit_and_dropped_rows_that_keep_their_place():
    animals(["@no", "@yes"], 8)
    _, outputs = trained(TABLE | {"missing": "drop"}, loss="bce_with_logits")
    Path("new.csv").write_text(Path("a.csv").read_text() + "5,,\n")
    found, complete = predicted("new.csv"), [0, 1, 2, 4, 5, 6, 7]
    assert found["kind"][[3, 8]].tolist() == ["", ""]
    assert found["kind"][complete].tolist() == ["'@yes" if logit > 0 else "'@no" for logit in outputs[:, 0]]
    expected = 1 / (1 + np.exp(-outputs[:, 0]))
    np.testing.assert_allclose(found["probability_@yes"][complete].astype(float), expected, atol=1e-6)


def test_one_logit_refuses_labels_that_are_not_from_0_to_1():
    animals([-1, 1])
    with pytest.raises(UserError, match=r"holds -1 in sample 0, but the model takes 0 to 1 .* `data.categorical`"):
        trained(TABLE, loss="bce_with_logits")


def test_regression_is_predicted_and_measured_in_the_original_units():
    x = np.random.default_rng(0).normal(size=40)
    true = np.c_[3e5 + 5e4 * x, -x]
    write_table("a.csv", ["x", "price", "loss"], np.c_[x, true].tolist())
    data = {"train": "a.csv", "test": "a.csv", "label": ["price", "loss"], "standardize_labels": True}
    evaluation, _ = trained(data, loss="mse", num_updates=40, lr_params={"initial_lr": 0.2})
    found = predicted("a.csv")
    values = np.array([found["price"], found["loss"]], float).T
    expected = [metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score]
    assert [evaluation[key] for key in ("rmse", "mae", "r2")] == pytest.approx(
        [f(true, values) for f in expected], 1e-4
    )
    assert evaluation["r2"] > 0.9


@pytest.mark.slow
@pytest.mark.skipif("ORTSWEEP_STOCK_RUNTIME" not in os.environ, reason="`make test-all` sets ORTSWEEP_STOCK_RUNTIME")
def test_stock_onnxruntime_suffices():
    animals(["cat", "dog"])
    _, outputs = trained(TABLE)
    job = (
        "import sys, pathlib; sys.modules['torch'] = sys.modules['onnxruntime.training'] = None\n"
        "from ortsweep.evaluation.predict import predict; predict(pathlib.Path('copy'), pathlib.Path('a.csv'), None)"
    )
    paths = os.pathsep.join([os.environ["ORTSWEEP_STOCK_RUNTIME"], str(Path(__file__).parents[2] / "src")])
    printed = subprocess.check_output([sys.executable, "-c", job], env=os.environ | {"PYTHONPATH": paths}, text=True)
    found = np.loadtxt(printed.splitlines(), delimiter=",", skiprows=1, usecols=[1, 2])
    np.testing.assert_allclose(found, softmax(outputs), atol=1e-6)


def test_images():
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 6, 5, 3), np.uint8)):
        (path := Path(f"pets/{'ab'[number // 4]}/{number}.png")).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    _, outputs = trained({"train": "pets", "test": "pets", "image_size": 4, "standardize": True})
    np.testing.assert_allclose(probabilities(predicted("pets")), softmax(outputs), atol=1e-6)
    one = predicted("pets/b/7.png")
    assert one["file"].tolist() == ["pets/b/7.png"]
    np.testing.assert_allclose(probabilities(one), softmax(outputs[7:]), atol=1e-6)


def test_arrays_and_ready_shards():
    _, test = project.write_data()
    trial = project.run()
    np.save("new.npy", test["x"])
    for source in ("new.npy", "test"):
        labels = predicted(source, trial.folder)["label"].astype(int)
        assert (labels == test["labels"]).mean() == project.record(trial, "evaluation.json")["accuracy"]
    np.save("new.npy", test["x"][:, :4])
    with pytest.raises(UserError, match=r"new.npy gives float32 \[4\] for each sample, but the model needs"):
        predicted("new.npy", trial.folder)


@pytest.mark.parametrize("tokenizer", [None, "plain"])
def test_a_language_model_continues_each_line(tokenizer):
    Path("a.txt").write_text("a b c d e f g h " * 4)
    data = {"train": "a.txt", "test": "a.txt", "context": 4, "tokenizer": tokenizer and save_tokenizer(tokenizer)}
    _, outputs = trained(data, **GPT)
    shutil.rmtree("plain", ignore_errors=True)
    # The first window's start, and a line that is too long and ends with the second window.
    Path("new.txt").write_text("a b\nh a b c d e f g\n" if tokenizer else "a b\ng h a b c d \n")
    found, expected = predicted("new.txt"), softmax(outputs[[0, 1], [2, 3]])
    assert found["next"].tolist() == [(WORDS if tokenizer else " abcdefgh")[each] for each in expected.argmax(1)]
    np.testing.assert_allclose(found["probability_next"].astype(float), expected.max(1), atol=1e-6)


def test_a_classifier_of_texts():
    Path("bag.py").write_text(
        "from torch import nn\n"
        "class Bag(nn.Embedding):\n"
        "    def __init__(self, vocabulary_size, num_outputs): super().__init__(vocabulary_size, num_outputs)\n"
        "    def forward(self, input_ids): return super().forward(input_ids).mean(1)\n"
    )
    write_table("a.csv", ["text", "label"], [("a b", "yes"), ("c d e f g", "no")] * 4)
    data = {"train": "a.csv", "test": "a.csv", "tokenizer": save_tokenizer("plain"), "context": 4}
    _, outputs = trained(data, **{"model": {}, "model.factory": "bag.py:Bag"})
    Path("new.jsonl").write_text('{"text": "a b"}\n{"text": "c d e f g"}\n')
    np.testing.assert_allclose(probabilities(predicted("new.jsonl")), softmax(outputs[:2]), atol=1e-6)
