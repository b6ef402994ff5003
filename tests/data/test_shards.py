import itertools
import struct
import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from ortsweep.data.shards import pb
from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError
from support.fuzz_shards import fuzz


def framed(*protos):
    body = b"".join(struct.pack("<I", proto.ByteSize()) + proto.SerializeToString() for proto in protos)
    return struct.pack("<I", len(body)) + body


def raw(name, values):
    return numpy_helper.from_array(np.asarray(values), name)


def read_all(folder):
    shards = Shards(folder)
    return shards.read(np.arange(len(shards)), shards.features)


@pytest.mark.parametrize("seed", range(10))
def test_written_shards_are_the_documented_bytes_and_read_back(tmp_path, seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(1, 60))
    arrays = {
        f"tensor.{number}": (random.random((count, *random.integers(1, 7, random.integers(4)))) * 99).astype(dtype)
        for number, dtype in enumerate(random.choice(["f2", "f4", "f8", "i8", "i4", "u1", "?"], 3))
    }
    writer = pb.ShardWriter(tmp_path / "s", shard_bytes=2000)
    for part in np.array_split(np.arange(count), 3):
        writer.write({name: values[part] for name, values in arrays.items()})

    expected = b"".join(framed(*(raw(name, values[i]) for name, values in arrays.items())) for i in range(count))
    assert b"".join(path.read_bytes() for path in sorted((tmp_path / "s").iterdir())) == expected
    indices = random.integers(0, count, 50)
    for name, values in Shards(tmp_path / "s").read(indices, arrays).items():
        np.testing.assert_array_equal(values, arrays[name][indices], strict=True)


def test_typed_fields_any_order_and_further_features(tmp_path):
    def sample(i):
        features = [
            helper.make_tensor("x", TensorProto.FLOAT, [2], [i, -i]),
            helper.make_tensor("labels", TensorProto.INT64, [1], [1000 * i - 100]),
            helper.make_tensor("note", TensorProto.STRING, [], [b"a" * i]),
        ]
        return framed(*features[i % 3 :], *features[: i % 3])

    (tmp_path / "a.pb").write_bytes(b"".join(map(sample, range(7))))
    batch = Shards(tmp_path).read(np.array([6, 0, 2]), ["x", "labels"])
    assert batch["x"].tolist() == [[6, -6], [0, 0], [2, -2]]
    assert batch["labels"].tolist() == [[5900], [-100], [1900]]


def test_samples_of_equal_size_in_another_order_are_not_misread(tmp_path):
    one, two = raw("a", np.float32(1)), raw("b", np.float32(2))
    (tmp_path / "a.pb").write_bytes(framed(one, two) * 3 + framed(two, one))
    assert read_all(tmp_path)["a"].tolist() == [1, 1, 1, 1]


def test_a_folder_is_its_visible_shards_in_sorted_order(tmp_path):
    for value, name in enumerate(["b.pb", "a.pb", ".hidden.pb", "c.txt"]):
        (tmp_path / name).write_bytes(framed(raw("x", value)))
    (tmp_path / "empty.pb").touch()
    assert read_all(tmp_path)["x"].tolist() == [1, 0]


def test_more_shards_than_open_maps(tmp_path):
    for value in range(300):
        (tmp_path / f"{value:03}.pb").write_bytes(framed(raw("x", value)))
    assert read_all(tmp_path)["x"].tolist() == list(range(300))


@pytest.mark.parametrize("make", [raw, lambda name, values: helper.make_tensor(name, 1, values.shape, values)])
def test_regular_shards_are_neither_parsed_per_sample_nor_loaded(tmp_path, monkeypatch, make):
    (tmp_path / "a.pb").write_bytes(framed(make("x", np.arange(4096, dtype=np.float32))) * 1000)
    parsed, parse = itertools.count(), pb._protos
    monkeypatch.setattr(pb, "_protos", lambda sample: (next(parsed), parse(sample))[1])
    tracemalloc.start()
    batch = Shards(tmp_path).read(np.arange(0, 1000, 100), ["x"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (batch["x"] == np.arange(4096)).all()
    assert next(parsed) == 1
    assert peak < (tmp_path / "a.pb").stat().st_size / 10


GOOD = framed(raw("x", np.zeros(2, np.float32)))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (GOOD * 2 + GOOD[:-1], f"byte {2 * len(GOOD)} is damaged: it runs past the end"),
        (GOOD + b"\xff\xff\xff\xff", f"byte {len(GOOD)} is damaged"),
        (bytes(64), "it has no features"),
        (struct.pack("<II", 8, 4) + b"\xff" * 4, "not a TensorProto"),
        (struct.pack("<II", 8, 400) + bytes(4), "runs past the end of its sample"),
        (framed(TensorProto(name="x", data_type=1, dims=[2**40], raw_data=bytes(4))), "has the dimensions"),
        (framed(TensorProto(name="x", data_type=1, dims=[2], raw_data=bytes(4))), "do not fit its type and shape"),
        (framed(raw("", 1)), "no name"),
        (GOOD + framed(raw("x", np.zeros(3, np.float32))), r"'x' is float32 \[3\] in the sample at byte"),
        (GOOD + framed(raw("y", np.zeros(2, np.float32))), "'x' is missing"),
    ],
)
def test_a_damaged_shard_is_refused_with_its_name(tmp_path, content, expected):
    (tmp_path / "bad.pb").write_bytes(content)
    with pytest.raises(UserError, match=f"bad.pb: .*{expected}"):
        read_all(tmp_path)


@pytest.mark.parametrize("good", [GOOD, framed(helper.make_tensor("x", TensorProto.INT64, [2], [1, 300]))])
@pytest.mark.parametrize(
    "bad",
    [
        framed(TensorProto(name="x", data_type=TensorProto.INT4, dims=[2**30], raw_data=bytes(4))),
        framed(TensorProto(name="x", data_type=1, dims=[-1], raw_data=bytes(4))),
        framed(TensorProto(name="x", data_type=1, dims=[2**60, 0])),
        framed(TensorProto(name="x", data_type=1, dims=[1] * 64, raw_data=bytes(4))),
        struct.pack("<II", 2**23, 2**23 - 4) + bytes(2**23),
    ],
    ids=range(5),
)
def test_absurd_sizes_are_refused_on_opening_without_being_allocated(tmp_path, good, bad):
    (tmp_path / "a.pb").write_bytes(good * 50 + bad + good)
    tracemalloc.start()
    with pytest.raises(UserError, match=rf"a.pb: the sample at byte {50 * len(good)} is damaged"):
        Shards(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21


def test_a_sample_of_another_shape_is_found_by_the_first_batch(tmp_path):
    (tmp_path / "a.pb").write_bytes(GOOD * 9 + framed(raw("x", np.zeros(3, np.float32))))
    with pytest.raises(UserError, match=f"in the sample at byte {9 * len(GOOD)}"):
        Shards(tmp_path).read(np.arange(1), ["x"])


def test_writing_in_any_order_gives_the_same_shards(tmp_path):
    values, writer = np.arange(100), pb.ShardWriter(tmp_path / "s", shard_bytes=300)
    for start in np.random.default_rng(0).permutation(range(0, 100, 7)):
        writer.write({"x": values[start : start + 7]}, start)
    assert read_all(tmp_path / "s")["x"].tolist() == values.tolist()


@pytest.mark.parametrize("seed", range(4))
def test_fuzzed_shards_are_refused_or_read_as_protobuf_reads_them(tmp_path, seed):
    outcomes = fuzz(tmp_path, seed, 200)
    assert min(outcomes["read"], outcomes["refused"]) > 20
