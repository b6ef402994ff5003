import functools
import hashlib
import http.server
import threading
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from ortsweep.data.convert import convert, read_description
from ortsweep.data.download import download
from ortsweep.data.shards import Shards
from ortsweep.errors import UserError
from support.project import MLP, trial_of

pytestmark = pytest.mark.usefixtures("workdir")

CSV = "size,weight,kind\n1,2.5,élan\n3,-4e1,cat\n5,6,élan\n"


def converted(**data):
    trial = trial_of({"train_data_dir": None, "test_data_dir": None, "data": data}, MLP)
    convert(trial)
    parts = [Shards(folder) for folder in (trial.train_folder, trial.validation_folder, trial.test_folder) if folder]
    return *(part.read(np.arange(len(part)), part.features) for part in parts), read_description(trial)


def from_csv(content, **data):
    Path("a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return converted(**{"train": "a.csv", "label": "kind", "test_fraction": 0} | data)


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        CSV.encode("cp1252"),
        CSV.replace("\n", "\r\n"),
        CSV.replace(",", ";"),
        CSV.replace("\n", ",\n"),
        CSV.replace("é", "e\u0301", 1),
        CSV.replace(",", "\t"),
        CSV.replace(",", ", "),
        CSV.replace("\n", "\n\n,,\n"),
        CSV.replace("kind", " Kind "),
        ",size,weight,kind\n0,1,2.5,élan\n1,3,-4e1,cat\n2,5,6,élan\n",
    ],
)
def test_a_table_however_it_was_saved(content):
    train, description = from_csv(content)
    np.testing.assert_array_equal(train["features"], np.float32([[1, 2.5], [3, -40], [5, 6]]), strict=True)
    assert train["labels"].tolist() == [1, 0, 1]
    assert (description["classes"], description["columns"]) == (["cat", "élan"], ["size", "weight"])


@pytest.mark.parametrize(("cells", "expected"), [("2.0 0", np.int64([2, 0])), ("0.5 1", np.float32([0.5, 1]))])
def test_numeric_labels_keep_their_values(cells, expected):
    train, _ = from_csv("a,label\n" + "".join(f"1,{cell}\n" for cell in cells.split()), label=None)
    np.testing.assert_array_equal(train["labels"], expected, strict=True)


def test_labels_that_look_alike_get_a_warning(caplog):
    assert from_csv(CSV + "7,8,Cat\n")[1]["classes"] == ["Cat", "cat", "élan"]
    assert "The labels 'Cat' and 'cat' are two classes" in caplog.text


def test_a_test_file_with_its_columns_in_another_order():
    Path("b.csv").write_text("kind,Weight,size\ncat,8,7\n")
    _, test, _ = from_csv(CSV, test="b.csv", test_fraction=None)
    assert (test["features"].tolist(), test["labels"].tolist()) == ([[7, 8]], [0])


def test_a_glob_joins_files_in_sorted_order():
    for name, value in [("p2.csv", 2), ("p1.csv", 1)]:
        Path(name).write_text(f"a,y\n{value},0\n")
    assert converted(train="p*.csv", test_fraction=0)[0]["features"].tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (CSV + "7,,cat\n", "line 5, column 'weight': the value is missing"),
        (CSV + "7,heavy,cat\n", "line 5, column 'weight': 'heavy' is not a finite number"),
        (CSV + "nan,1,cat\n", "line 5, column 'size'"),
        (CSV + "7,1,\n", "line 5, column 'kind': the value is missing"),
        (CSV + "7,1\n", "line 5 has 2 values, but the header has 3"),
        (CSV + '7,1,"cat\n', "Check the quotes"),
        ("a;kind\n1,5;cat\n", "'1,5' has a comma"),
        ("a;kind\n1;0,5\n", "'0,5' has a comma"),
        ("a,kind\n1,0.5\n2,NA\n", "line 3, column 'kind': 'NA'"),
        ("a,a,kind\n1,2,3\n", "the name of another"),
        ("a,kinds\n1,2\n", "`data.label: kind` is not in a.csv. Did you mean 'kinds'?"),
        ("a,kind\n", "no rows"),
        ("", "must start with a header"),
        (b"\x1f\x8b\x08\x00", "is not text"),
    ],
)
def test_a_broken_table_is_explained_and_leaves_no_shards(content, expected):
    with pytest.raises(UserError, match=expected):
        from_csv(content)
    assert list(Path().rglob("*.pb")) == []


def test_the_split_is_seeded_stratified_and_keeps_file_order():
    np.savez("a.npz", x=np.arange(200.0), y=np.repeat([0, 1, 2], [100, 60, 40]))
    train, test, description = converted(train="a.npz", test_fraction=0.25)
    assert np.bincount(test["labels"]).tolist() == [25, 15, 10]
    assert sorted([*train["x"], *test["x"]]) == list(range(200))
    assert (np.diff(train["x"]) > 0).all()
    assert description["samples"] == {"train": 150, "validation": 0, "test": 50}
    assert (converted(train="a.npz", test_fraction=0.25)[1]["x"] == test["x"]).all()
    assert (converted(train="a.npz", test_fraction=0.25, split_seed=1)[1]["x"] != test["x"]).any()


def test_a_validation_set_leaves_the_test_set_alone():
    np.savez("a.npz", x=np.arange(200.0), y=np.repeat([0, 1, 2], [100, 60, 40]))
    train, validation, test, _ = converted(train="a.npz", test_fraction=0.25, validation_fraction=0.2)
    assert (test["x"] == converted(train="a.npz", test_fraction=0.25)[1]["x"]).all()
    assert np.bincount(validation["labels"]).tolist() == [20, 12, 8]
    assert sorted([*train["x"], *validation["x"], *test["x"]]) == list(range(200))


def test_validation_text_comes_before_the_test_text():
    Path("a.txt").write_text("abcdefghijklmnopqrst")
    _, validation, test, description = converted(train="a.txt", context=4, test_fraction=0.25, validation_fraction=0.25)
    assert [windows(part, description["vocabulary"]) for part in (validation, test)] == [
        [("klmn", "lmno")],
        [("pqrs", "qrst")],
    ]


def test_npz_arrays_keep_their_names_and_shapes():
    images = np.asfortranarray(np.arange(24.0).reshape(3, 2, 4))
    np.savez("a.npz", images=images, ids=np.int32([7, 8, 9]), animal=["dog", "cat", "dog"])
    train, description = converted(train="a.npz", label="animal", test_fraction=0)
    np.testing.assert_array_equal(train["images"], images.astype(np.float32), strict=True)
    np.testing.assert_array_equal(train["ids"], np.int32([7, 8, 9]), strict=True)
    assert (train["labels"].tolist(), description["classes"]) == ([1, 0, 1], ["cat", "dog"])


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"x": [1, 2], "y": [1]}, "their lengths are"),
        ({"x": [1, np.inf], "y": [1, 2]}, "'x' is not finite in sample 1"),
        ({"x": np.array([{}, {}]), "y": [1, 2]}, "cannot be read"),
        ({"x": ["a", "b"], "y": [1, 2]}, "Turn it into numbers"),
        ({"x": [1, 2], "y": [1, 2]}, "leaves no test samples"),
    ],
)
def test_a_broken_npz_is_explained(arrays, expected):
    np.savez("a.npz", **arrays)
    with pytest.raises(UserError, match=expected):
        converted(train="a.npz")


def test_digits():
    train, test, _ = converted(train="sklearn:digits", test_fraction=0.2)
    assert (train["images"].shape, test["images"].shape) == ((1438, 1, 8, 8), (359, 1, 8, 8))
    digits = load_digits()
    label_of = {
        (image / 16).astype("f4").tobytes(): label for image, label in zip(digits.images, digits.target, strict=True)
    }
    assert [label_of[image.tobytes()] for image in test["images"]] == test["labels"].tolist()


def windows(part, vocabulary):
    return [
        ("".join(vocabulary[i] for i in inputs[labels >= 0]), "".join(vocabulary[i] for i in labels[labels >= 0]))
        for inputs, labels in zip(part["input_ids"], part["labels"], strict=True)
    ]


def test_text_holds_out_its_end_and_predicts_every_character_once():
    Path("a.data").write_text("abcdefghijklmnöpqrst")
    train, test, description = converted(train="a.data", format="text", context=4, test_fraction=0.35)
    assert windows(train, description["vocabulary"]) == [("abcd", "bcde"), ("efgh", "fghi"), ("ijkl", "jklm")]
    assert windows(test, description["vocabulary"]) == [("nöpq", "öpqr"), ("rs", "st")]


def test_a_stride_overlaps_only_training_windows():
    Path("a.txt").write_text("abcdefg")
    train, test, description = converted(train="a.txt", test="a.txt", context=3, stride=2)
    assert [inputs for inputs, _ in windows(train, description["vocabulary"])] == ["abc", "cde", "ef"]
    assert [inputs for inputs, _ in windows(test, description["vocabulary"])] == ["abc", "def"]


def test_a_checksum_guards_local_files_too():
    right = hashlib.sha256(CSV.encode()).hexdigest()
    assert from_csv(CSV, sha256=right)[1]["samples"]["train"] == 3
    with pytest.raises(UserError, match=f"a.csv has the sha256 {right}"):
        from_csv(CSV, test="a.csv", test_fraction=None, test_sha256="f" * 64)


def test_a_download_is_kept_only_with_the_right_checksum(workdir):
    Path("a.csv").write_bytes(b"content")
    right = hashlib.sha256(b"content").hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=workdir)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(UserError, match="but the config says"):
            download(f"{site}/a.csv", "f" * 64, Path("got/wrong"))
        with pytest.raises(UserError, match="could not be downloaded: HTTP Error 404"):
            download(f"{site}/b.csv", right, Path("got/absent"))
        download(f"{site}/a.csv", right, Path("got/right"))
        server.shutdown()
    assert {path.name: path.read_bytes() for path in Path("got").iterdir()} == {"right": b"content"}
