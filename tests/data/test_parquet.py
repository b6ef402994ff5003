import io
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from ortsweep.data.readers.tables.identifiers import Identifiers, identifiers_of
from ortsweep.data.readers.tables.parquet import Parquet
from ortsweep.errors import UserError
from support.sources import converted, shard_bytes

pytestmark = pytest.mark.usefixtures("workdir")

FRAME = pd.DataFrame({"id": [7, 3, 9], "shop": list("pqp"), "a": [0.5, 1.5, 2.5], "label": [1, 0, 1]})
INDEXED = {
    "named": FRAME.drop(columns="shop").set_index("id"),
    "several levels": FRAME.set_index(["shop", "id"]),
    "a level without a name": FRAME.drop(columns="shop").iloc[[2, 0, 1]].set_index("id", append=True).sort_index(),
    "unnamed": FRAME[["a", "label"]].set_axis([5, 1, 2]),
    "a range": FRAME[["a", "label"]].rename_axis("id"),
    "dates": FRAME[["a", "label"]].set_axis(pd.date_range("2024-01-01", periods=3, name="day")),
    "named like a label": FRAME[["a", "label"]].set_axis(pd.Index([4, 2, 8], name="y")),
    "the label": FRAME[["a", "label"]].set_index("label"),
}


@pytest.mark.parametrize("index", INDEXED)
def test_pandas_index_is_no_feature(index):
    INDEXED[index].to_parquet("a.parquet")
    FRAME[["a", "label"]].to_csv("a.csv", index=False)
    assert shard_bytes(train="a.parquet", test="a.csv") == shard_bytes(train="a.csv", test="a.parquet")
    train, _ = converted(train="a.parquet", test_fraction=0)
    assert (train["features"].tolist(), train["labels"].tolist()) == ([[0.5], [1.5], [2.5]], [1, 0, 1])


@pytest.mark.parametrize(
    ("settings", "first_row"),
    [
        ({"drop_columns": "id"}, [0.5]),
        ({"columns": "*"}, [0.5]),
        ({"columns": ["id", "a"]}, [7, 0.5]),
        ({"categorical": "sh*"}, [0.5, 1, 0]),
        ({"label": "id"}, [0.5, 1]),
    ],
)
def test_a_setting_can_name_the_index(settings, first_row):
    INDEXED["several levels"].to_parquet("a.parquet")
    assert converted(train="a.parquet", test_fraction=0, **settings)[0]["features"][0].tolist() == first_row


def test_an_index_beside_nothing_but_the_label_is_the_feature():
    FRAME[["a", "label"]].set_index("a").to_parquet("a.parquet")
    assert converted(train="a.parquet", test_fraction=0)[1]["columns"] == ["a"]


def test_identifiers_of_any_type_are_passed_on_as_text():
    key = uuid.UUID(int=5)
    columns = {"id": pa.array([key.bytes], pa.uuid()), "big_id": [2**62 + 1], "raw_id": [b"\xff"], "grid": [1]}
    pyarrow.parquet.write_table(pa.table(columns), "a.parquet")
    table = Parquet(Path("a.parquet"))
    assert Identifiers(table, identifiers_of([table], [])).take(1) == {"id": [str(key)], "big_id": [str(2**62 + 1)]}


PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 5, 3), np.uint8)


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def stored(content, path=None):
    return {"bytes": content, "path": path}


def save(images, **columns):
    pyarrow.parquet.write_table(pa.table({"image": images, "label": list("aabb"), **columns}), "a.parquet")
    return {"train": "a.parquet", "test_fraction": 0}


@pytest.mark.parametrize("wrap", [stored, bytes])
def test_images_have_their_pixels(wrap, caplog):
    data = save([wrap(png(each)) for each in PIXELS], age=[1, 2, 3, 4])
    train, description = converted(**data)
    np.testing.assert_array_equal(train["images"], PIXELS.transpose(0, 3, 1, 2) / np.float32(255), strict=True)
    assert (list(train), description["classes"]) == (["images", "labels"], ["a", "b"])
    assert "these are left out: age" in caplog.text
    assert converted(**data, columns=["image", "age"])[0]["features"].tolist() == [[1], [2], [3], [4]]
    assert list(converted(**data, drop_columns="image")[0]) == ["features", "labels"]


@pytest.mark.parametrize("settings", [{}, {"image_size": [3, 4], "standardize": True}, {"image_channels": 1}])
def test_images_give_the_shards_that_a_folder_gives(settings):
    files = [png(PIXELS[0, ..., 0]), *map(png, PIXELS[1:])]
    for number, content in enumerate(files):
        (path := Path("pets", "aabb"[number], f"{number}.png")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    data = save(list(map(stored, files))) | settings
    assert shard_bytes(**data) == shard_bytes(**data | {"train": "pets"})


def test_a_row_without_an_image_can_be_dropped():
    train, _ = converted(
        **save([None, stored(None), *(stored(png(each[..., 0])) for each in PIXELS[2:])]), missing="drop"
    )
    np.testing.assert_array_equal(train["images"][:, 0], PIXELS[2:, ..., 0] / np.float32(255))


def test_text_that_is_stored_as_bytes_stays_text():
    assert converted(**save([b"P1", b"BM"] * 2))[1]["categories"] == {"image": ["BM", "P1"]}
    with pytest.raises(UserError, match=r"`data.image_size: \[4, 4\]` finds no images in a.parquet"):
        converted(train="a.parquet", image_size=4)


@pytest.mark.parametrize(
    ("last", "settings", "expected"),
    [
        (stored(b"<html>"), {}, "a.parquet, row 4, column 'image' cannot be read as an image"),
        (stored(png(PIXELS[0])[:60]), {}, "row 4, column 'image' cannot be read as an image"),
        (stored(png(PIXELS[0, :2])), {}, "row 4, column 'image' is 2 high and 5 wide.*`data.image_size`"),
        (stored(None, "cat.png"), {}, "row 4, column 'image' names the file 'cat.png', but does not hold it"),
        (None, {}, "row 4, column 'image': the value is missing"),
        (None, {"missing": "mean"}, "cannot fill in an image"),
        (None, {"label": "image"}, "holds images, and so is no label"),
    ],
    ids=range(7),
)
def test_a_mistake_among_images_is_explained(last, settings, expected):
    with pytest.raises(UserError, match=expected):
        converted(**save([*(stored(png(each)) for each in PIXELS[:3]), last]), **settings)


def test_two_columns_of_images_are_asked_about():
    images = list(map(png, PIXELS))
    with pytest.raises(UserError, match=r"which column is the image.*image, mask"):
        converted(**save(images, mask=images))
