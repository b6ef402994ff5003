from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ortsweep.data.labels import check_minus_one, count_classes
from ortsweep.data.loader.feed import Feed
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from ortsweep.jobs.convert import convert
from ortsweep.jobs.export import export
from ortsweep.store.programs import load_program
from support import project
from support.sources import converted

pytestmark = pytest.mark.usefixtures("workdir")

CODES = [90210, 2134, 10001] * 4
FRAME = pd.DataFrame({"x": np.arange(12.0), "label": CODES})


def source(kind):
    if kind == "csv":
        FRAME.assign(label=FRAME["label"].map("{:05}".format)).to_csv("a.csv", index=False)
    elif kind == "npy":
        np.save("a.npy", FRAME[["x"]].to_numpy())
        np.save("y.npy", np.float32(CODES))
    else:
        FRAME.to_parquet("a.parquet")
        FRAME.to_json("a.jsonl", orient="records", lines=True)
        np.savez("a.npz", x=FRAME[["x"]], label=CODES)
    return {"train": f"a.{kind}", "test_fraction": 0, "train_labels": "y.npy" if kind == "npy" else None}


def trial_on(data, **settings):
    return project.trial_of({"train_data_dir": None, "test_data_dir": None, "data": data} | settings)


def shards_with(labels):
    project.write_shards("shards", labels=np.array(labels))
    return Shards(Path("shards"))


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl", "npz", "npy"])
def test_codes_are_pointed_to_categorical_and_then_are_three_classes(kind):
    convert(trial := trial_on(data := source(kind)))
    with pytest.raises(UserError, match=r"3 different values .* 90,211 outputs.*`data.categorical`"):
        export(trial)
    train, description = converted(**data, categorical="labels" if kind == "npy" else "label")
    assert train["labels"].tolist() == [2, 0, 1] * 4
    assert description["classes"] == ["02134" if kind == "csv" else "2134", "10001", "90210"]


def test_the_same_numbers_are_a_regressions_targets():
    assert converted(**source("csv"))[0]["labels"].tolist() == CODES


def test_of_arrays_only_the_labels_can_be_categorical():
    with pytest.raises(UserError, match="has no effect on npz data unless it names only the labels"):
        converted(**source("npz"), categorical="x")
    with pytest.raises(UserError, match=r"`data.categorical: y` is not the labels of a.npz"):
        converted(**source("npz"), categorical="y")


@pytest.mark.parametrize(
    ("labels", "outputs", "is_doubted"),
    [
        ([1, 2, 5, -100], 6, False),
        (range(0, 3000, 2), 2999, False),
        ([[3, 50256]], 50257, False),
        ([200, 404, 500], 501, True),
        (range(0, 5000, 50), 4951, True),
    ],
)
def test_labels_that_may_be_class_numbers_keep_their_outputs(labels, outputs, is_doubted, caplog):
    assert count_classes(shards_with(labels), "labels") == outputs
    assert ("`data.categorical`" in caplog.text) == is_doubted


def test_no_labels_get_more_outputs_than_memory_holds():
    with pytest.raises(UserError, match="1,000,000,000,001 outputs"):
        count_classes(shards_with([[0, 10**12]]), "labels")


@pytest.mark.parametrize(
    ("labels", "loss"),
    [([-1, 1] + [1] * 30, "bce_with_logits"), ([-1, 0, 1], "cross_entropy"), ([-1], "cross_entropy")],
)
def test_minus_one_is_not_left_out_where_it_may_be_a_class(labels, loss):
    with pytest.raises(UserError, match=r"may be a class.*`data.categorical`"):
        check_minus_one(shards_with(labels), "labels", has_classes=loss == "cross_entropy")


def test_minus_one_is_left_out_only_on_request_and_never_of_a_regression():
    FRAME.assign(label=[0, 1, 2, -1] * 3).to_csv("a.csv", index=False)
    data = {"train": "a.csv", "test": "a.csv"}
    with pytest.raises(UserError, match=r"holds -1 in sample 3.*set `data.missing: drop`"):
        project.build(trial_on(data))
    trial = project.build(trial_on(data | {"missing": "drop"}, loss="mse"))
    feed = Feed(Shards(trial.inputs.data.train), load_program(trial.inputs.artifacts).inputs)
    assert feed.batch(np.arange(4))["labels"].ravel().tolist() == [0, 1, 2, -1]
