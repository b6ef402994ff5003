import gzip
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ortsweep.data.readers import source
from ortsweep.errors import UserError
from support.sources import converted, shard_bytes

pytestmark = pytest.mark.usefixtures("workdir")

PIXELS = np.arange(24, dtype=np.uint8).reshape(4, 2, 3) * 10


def idx(values):
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.astype("u1").tobytes()


def test_npz_arrays_keep_their_names_and_shapes():
    images = np.asfortranarray(np.arange(24.0).reshape(3, 2, 4))
    np.savez("a.npz", images=images, ids=np.int32([7, 8, 9]), animal=["dog", "cat", "dog"], note=list("abc"))
    train, description = converted(train="a.npz", label="animal", drop_columns="note", test_fraction=0)
    np.testing.assert_array_equal(train["images"], images.astype(np.float32), strict=True)
    np.testing.assert_array_equal(train["ids"], np.int32([7, 8, 9]), strict=True)
    assert (train["labels"].tolist(), description["classes"]) == ([1, 0, 1], ["cat", "dog"])


def test_the_same_shards_however_the_arrays_are_stored(monkeypatch):
    x, y = np.random.default_rng(0).random((40, 3)), np.arange(40) % 3
    np.savez("whole.npz", features=x, y=y)
    expected = shard_bytes(train="whole.npz", standardize=True)
    monkeypatch.setattr(source, "CHUNK_VALUES", 20)
    np.savez_compressed("p0.npz", y=y[:15].astype("i2"), features=x[:15].astype(">f8"))
    np.savez("p1.npz", features=x[15:], y=y[15:])
    assert shard_bytes(2, train="p?.npz", standardize=True) == expected
    np.save("x.npy", np.asfortranarray(x))
    np.save("y.npy", y)
    Path("x.npy.gz").write_bytes(gzip.compress(Path("x.npy").read_bytes()))
    assert shard_bytes(train="x.npy.gz", train_labels="y.npy", standardize=True) == expected


def test_idx_images_find_their_labels_by_name():
    for part in ("train", "t10k"):
        Path(f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS)))
        Path(f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(np.array([3, 1, 0, 2]))))
    _, test, _ = converted(train="train-images-idx3-ubyte.gz", test="t10k-images-idx3-ubyte.gz")
    np.testing.assert_array_equal(test["images"], PIXELS[:, np.newaxis].astype("f4") / 255, strict=True)
    assert test["labels"].tolist() == [3, 1, 0, 2]


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"x": [1, 2], "y": [1]}, "'x' has 2 entries, and a.npz: 'y' has 1"),
        ({"x": [1, np.inf], "y": [1, 2]}, "'x' is not finite in sample 1"),
        ({"x": np.array([{}, {}]), "y": [1, 2]}, "holds Python objects"),
        ({"x": ["a", "b"], "y": [1, 2]}, "Turn it into numbers"),
        ({"x": [1, 2], "y": ["a", ""]}, "sample 1: the label is empty"),
        ({"x": 1, "y": [1]}, r"has the shape \[\]"),
    ],
)
def test_a_broken_npz_is_explained_and_leaves_nothing(arrays, expected):
    np.savez("a.npz", **arrays)
    with pytest.raises(UserError, match=expected):
        converted(train="a.npz", test_fraction=0)
    assert list(Path("results/data").iterdir()) == []


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (idx(PIXELS)[:-1], "a.idx ends at byte 39"),
        (idx(PIXELS) + b"\0", "ends at byte 41, but uint8 .* would end at 40"),
        (struct.pack(">4I", 0x803, 4, 2**16, 2**16), "ends at byte 16"),
        (struct.pack(">4I", 0x803, 2**32 - 1, 28, 28), "ends at byte 16"),
        (b"a,b\n1,2\n", "has no header of an NPY or IDX file"),
        (gzip.compress(idx(PIXELS), mtime=0)[:-8] + bytes(8), "CRC check failed"),
    ],
)
def test_a_damaged_file_is_refused_without_a_large_allocation(content, expected):
    Path("a.idx").write_bytes(content)
    tracemalloc.start()
    with pytest.raises(UserError, match=expected):
        converted(train="a.idx", test_fraction=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


def test_a_test_file_needs_labels_too():
    np.save("x.npy", np.eye(2))
    np.save("y.npy", [0, 1])
    with pytest.raises(UserError, match=r"Name their file in `data\.test_labels`"):
        converted(train="x.npy", train_labels="y.npy", test="x.npy")
