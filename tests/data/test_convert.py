import functools
import gzip
import hashlib
import http.server
import logging
import threading
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from ortsweep.data import split
from ortsweep.data.download import download
from ortsweep.data.readers import source, text
from ortsweep.errors import UserError
from support.sources import converted, from_csv, shard_bytes

pytestmark = pytest.mark.usefixtures("workdir")

CSV = "size,kind\n1,dog\n3,cat\n5,dog\n"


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
            download("a", [f"{site}/a.csv"], "f" * 64, Path("got/wrong"))
        with pytest.raises(UserError, match="could not be downloaded: HTTP Error 404"):
            download("b", [f"{site}/b.csv"], right, Path("got/absent"))
        download("a", [f"{site}/b.csv", f"{site}/a.csv"], right, Path("got/right"))
        server.shutdown()
    assert {path.name: path.read_bytes() for path in Path("got").iterdir()} == {"right": b"content"}


def test_a_downloaded_file_is_unpacked_and_goes_by_its_url():
    content = gzip.compress((CSV + "7,\n").encode())
    checksum = hashlib.sha256(content).hexdigest()
    Path("results/downloads").mkdir(parents=True)
    Path("results/downloads", checksum).write_bytes(content)
    with pytest.raises(UserError, match=r"^http://localhost/a.csv.gz\?v=1, line 5, column 'kind'"):
        converted(train="http://localhost/a.csv.gz?v=1", sha256=checksum, label="kind")


def test_long_data_is_stratified_block_by_block(monkeypatch):
    monkeypatch.setattr(split, "_BLOCK", 64)
    np.savez("a.npz", x=np.arange(1000.0), y=np.repeat([0, 1], [800, 200]))
    assert np.bincount(converted(train="a.npz")[1]["labels"]).tolist() == [80, 20]


def test_text_gives_the_same_shards_in_any_files_blocks_and_threads(monkeypatch):
    lines = [f"línea {number}\n" for number in range(200)]
    settings = {"context": 7, "stride": 3, "validation_fraction": 0.2}
    Path("whole.txt").write_text("".join(lines))
    expected = shard_bytes(train="whole.txt", **settings)
    for number, encoding in enumerate(["utf-8-sig", "utf-16", "cp1252", "utf-16-le"]):
        content = "".join(lines[50 * number :][:50]).replace("\n", "\r\n")
        Path(f"{number}.txt.gz").write_bytes(gzip.compress(content.encode(encoding)))
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 33)
    monkeypatch.setattr(text, "_WINDOWS_IN_PIECE", 10)
    assert shard_bytes(3, train="*.txt.gz", **settings) == expected


def test_a_long_conversion_shows_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(source, "_SECONDS_BETWEEN_LINES", 0)
    caplog.set_level(logging.INFO, "ortsweep")
    from_csv(CSV)
    assert "a.csv: 3 of 3 samples written" in caplog.text


@pytest.mark.parametrize(("train", "test"), [("x?.npy", "x1.npy"), ("x?.npy", "./x[12].npy"), ("x0.npy", "x?.npy")])
def test_no_file_is_both_trained_on_and_held_out(train, test):
    for number in range(3):
        np.save(f"x{number}.npy", [[float(number)]])
        np.save(f"y{number}.npy", [number])
    labels = {"train_labels": train.replace("x", "y"), "test_labels": test.replace("x", "y")}
    parts = converted(train=train, test=test, **labels)[:2]
    assert sorted(each for part in parts for each in part["features"].ravel()) == [0, 1, 2]
    assert all((part["features"].ravel() == part["labels"].ravel()).all() for part in parts)


def test_testing_on_the_only_training_file_gets_a_warning(caplog):
    from_csv(CSV, train="*.csv", test="a.csv", test_fraction=None)
    assert "a.csv is in `data.train` and in `data.test`" in caplog.text


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"image_size": 8}, "has no effect on csv data"),
        ({"train_labels": "a.csv"}, "has no effect on csv data"),
        ({"validation_sha256": "0" * 64}, "without `data.validation`"),
        ({"validation": "a.csv", "validation_fraction": 0.1}, "beside `data.validation`"),
        ({"train": "a.npz", "missing": "drop"}, "has no effect on npz data"),
        ({"validation_fraction": 0.5, "test_fraction": 0.5}, "leave nothing to train on"),
        ({"validation_fraction": 0.01}, "leaves no validation samples"),
        ({"standardize_labels": True}, "finds no numeric labels"),
        ({"standardize": True, "categorical": "size"}, "finds no numeric features"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(data, expected):
    Path("a.npz").touch()
    with pytest.raises(UserError, match=expected):
        from_csv(CSV, **data)
