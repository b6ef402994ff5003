import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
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


def predicted(source, folder="copy", sheet=None):
    predict(Path(folder), Path(source), Path("out.csv"), sheet)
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


def test_identifiers_follow_the_predictions():
    rows = animals(["cat", "dog"], 6)
    _, outputs = trained(TABLE | {"missing": "drop"})
    frame = pd.DataFrame(rows, columns=["size", "coat", "kind"]).replace("", np.nan).astype({"size": float})
    frame.insert(0, "id", ids := ["007", "b", "c", "dropped", "9007199254740993", "=f"])
    frame.to_csv("new.csv", index=False)
    frame.to_json("new.jsonl", orient="records", lines=True)
    frame.set_index("id").to_parquet("new.parquet")
    frame[:5].to_excel("new.xlsx", index=False)  # pandas would write the last as a formula
    for name in ("new.csv", "new.jsonl", "new.parquet", "new.xlsx"):
        found, count = predicted(name), 5 if name == "new.xlsx" else 6
        assert list(found) == ["kind", "probability_cat", "probability_dog", "id"]
        assert found["id"].tolist() == [*ids[:5], "'=f"][:count]
        cats = np.delete(found["probability_cat"], 3).astype(float)
        np.testing.assert_allclose(cats, softmax(outputs)[: count - 1, 0], atol=1e-6)

    # The first file has no complete row, and each names its rows in another way.
    Path("p1.csv").write_text("size,coat,ID,paid\n,p,x,1\n")
    frame[["size", "coat"]][:2].rename_axis("row").to_parquet("p2.parquet")
    Path("p3.csv").write_text("UserId,id,size,coat\n7,z,50,q\n")
    found = predicted("p?.*")
    assert {name: found[name].tolist() for name in list(found)[3:]} == {
        "ID": ["x", "", "", "z"],
        "row": ["", "0", "1", ""],
        "UserId": ["", "", "", "7"],
    }
    assert (found["kind"] != "").tolist() == [False, True, True, True]

    with pd.ExcelWriter("two.xlsx") as book:
        frame[:1].to_excel(book, sheet_name="May", index=False)
        frame[1:3].to_excel(book, sheet_name="June", index=False)
    with pytest.raises(UserError, match="--sheet"):
        predicted("two.xlsx")
    assert predicted("two.xlsx", sheet="June")["id"].tolist() == ["b", "c"]
    with pytest.raises(UserError, match="--sheet June has no effect"):
        predicted("new.csv", sheet="June")


def test_the_output_never_replaces_an_input_or_the_model():
    animals(["cat", "dog"])
    trained(TABLE)
    Path("in").mkdir()
    for name in ("in/a.csv", "in/b.csv", "in/c.png", "copy/metrics.csv"):
        shutil.copy("a.csv", name)
    Path("link.csv").symlink_to("in/b.csv")
    Path("hard.csv").hardlink_to("in/b.csv")
    Path("there").symlink_to("in")
    Path("weights").symlink_to("copy/model.onnx")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    inputs = ["in/a.csv", "link.csv", "hard.csv", "there/a.csv", "none/../in/b.csv", Path("in/b.csv").absolute()]
    cases = [("in/*.csv", each, "the input") for each in inputs]
    cases += [("link.csv", "in/b.csv", "the input"), ("in", "in/c.png", "the input")]
    own = ["weights", "copy/config.yaml", "copy/dataset.json", "copy/metrics.csv"]
    for source, output, role in cases + [("a.csv", each, "the model's own") for each in own]:
        with pytest.raises(UserError, match=f"is {role}"):
            predict(Path("copy"), Path(source), Path(output))
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    for output in ["in/out.txt", "copy/out.csv"] * 2:
        predict(Path("copy"), Path("in/*.csv"), Path(output))
        assert len(pd.read_csv(output)) == 80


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


def test_a_list_of_yes_or_no_labels():
    x = np.random.default_rng(0).normal(size=(12, 3))
    pd.DataFrame({"x": x.tolist(), "labels": (x > 0).astype(int).tolist()}).to_parquet("a.parquet")
    evaluation, outputs = trained({"train": "a.parquet", "test": "a.parquet"}, loss="bce_with_logits")
    found = predicted("a.parquet")
    np.testing.assert_allclose(probabilities(found), 1 / (1 + np.exp(-outputs)), atol=1e-6)
    tags = np.array([found[f"labels.{number}"] for number in range(3)], int).T
    assert evaluation["macro_f1"] == pytest.approx(metrics.f1_score(x > 0, tags, average="macro"))


@pytest.mark.parametrize(("loss", "labels"), [("cross_entropy", [0, 1, 2, -1]), ("bce_with_logits", [0, 1, -1])])
def test_rows_with_the_label_minus_one_do_not_count(loss, labels, caplog):
    true = np.array([row[2] for row in animals(labels) if row[0]])
    evaluation, outputs = trained(TABLE | {"missing": "drop"}, loss=loss)
    assert f"{(true == -1).sum()} of 39 training labels are -1" in caplog.text
    expected = softmax(outputs if loss == "cross_entropy" else np.c_[0 * outputs, outputs])
    assert evaluation["test_loss"] == pytest.approx(metrics.log_loss(true[true >= 0], expected[true >= 0]), 1e-5)
    assert evaluation["accuracy"] == pytest.approx(
        metrics.accuracy_score(true[true >= 0], expected.argmax(1)[true >= 0])
    )
    assert np.delete(predicted("a.csv")["kind"], 3).astype(int).tolist() == expected.argmax(1).tolist()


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
    pd.DataFrame({"photo": [Path("pets/b/7.png").read_bytes()]}).to_parquet("new.parquet")
    np.testing.assert_allclose(probabilities(predicted("new.parquet")), softmax(outputs[7:]), atol=1e-6)


def test_images_in_a_table():
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (6, 6, 5), np.uint8)):
        Image.fromarray(pixels).save(f"{number}.png")
    images = [{"bytes": Path(f"{number}.png").read_bytes(), "path": None} for number in range(6)]
    pd.DataFrame({"id": list("uvwxyz"), "image": images, "label": [0, 1, 2] * 2}).to_parquet("a.parquet")
    _, outputs = trained({"train": "a.parquet", "test": "a.parquet", "image_size": 4, "standardize": True})
    found = predicted("a.parquet")
    assert found["id"].tolist() == list("uvwxyz")
    for each in (found, predicted("*.png")):
        np.testing.assert_allclose(probabilities(each), softmax(outputs), atol=1e-6)


def test_arrays_and_ready_shards():
    _, test = project.write_data()
    trial = project.run()
    np.save("new.npy", test["x"])
    pd.DataFrame(test["x"]).rename_axis("id").to_csv("new.csv")
    pd.DataFrame(test["x"]).rename(columns={0: "shop_id"}).to_csv("all.csv", index=False)
    for source in ("new.npy", "test", "new.csv", "all.csv"):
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


def test_new_files_are_read_in_the_encoding_of_the_training_data_or_in_a_given_one():
    rows = "размер,класс\n" + "1,да\n2,нет\n" * 20
    Path("a.csv").write_text(rows, "cp1251")
    trained({"train": "a.csv", "label": "класс", "encoding": "cp1251"})
    expected = predicted("a.csv")["probability_да"].tolist()
    Path("b.csv").write_text(rows, "koi8-r")
    predict(Path("copy"), Path("b.csv"), Path("b_out.csv"), encoding="KOI8-R")
    assert pd.read_csv("b_out.csv", dtype=str)["probability_да"].tolist() == expected
    with pytest.raises(UserError, match="--encoding ansi is wrong"):
        predict(Path("copy"), Path("b.csv"), None, encoding="ansi")
