"""Damages shards at random. A longer run than the tests': python tests/support/fuzz_shards.py CASES [SEED]"""

import random
import struct
import sys
import tempfile
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ortsweep.data.shards.reader import Shards
from ortsweep.errors import UserError

TYPES = [TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.UINT8, TensorProto.FLOAT16]
SIZES = [0, 1, 3, 2**20, 2**31 - 1, 2**31, 2**32 - 1]


def _framed(content):
    return struct.pack("<I", len(content)) + content


def _shard(choose):
    features = [
        (name, choose.choice(TYPES), choose.choices([1, 2, 3], k=choose.randrange(3)), choose.random() < 0.7)
        for name in "abc"[: choose.randint(1, 3)]
    ]
    content = bytearray()
    for _ in range(choose.randint(1, 6)):
        protos = []
        for name, kind, shape, raw in features:
            values = np.array(choose.choices(range(200), k=int(np.prod(shape))), helper.tensor_dtype_to_np_dtype(kind))
            protos.append(proto := helper.make_tensor(name, kind, shape, values.tobytes() if raw else values, raw))
            if choose.random() < 0.03:
                proto.dims.append(choose.choice([*SIZES, -1, 2**62]))
            if choose.random() < 0.03:
                proto.data_type = choose.randrange(30)
        content += _framed(b"".join(_framed(proto.SerializeToString()) for proto in protos))
    for _ in range(choose.choice([0, 1, 1, 2])):
        at = choose.randrange(len(content) + 1)
        changes = [(1, choose.randbytes(1)), (4, struct.pack("<I", choose.choice(SIZES))), (0, choose.randbytes(3))]
        length, new = choose.choice([*changes, (2, b""), (len(content), b""), (0, content[: choose.randrange(40)])])
        content[at : at + length] = new
    return bytes(content)


def _frames(content):
    while content:
        end = 4 + struct.unpack_from("<I", content)[0]
        assert end <= len(content)
        yield content[4:end]
        content = content[end:]


def fuzz(folder, seed, cases):
    """Each shard must be refused by name, or give what a plain parser finds; and never with a large allocation."""
    choose, outcomes = random.Random(seed), Counter()
    tracemalloc.start()
    for case in range(cases):
        (path := folder / "a.pb").unlink(missing_ok=True)
        path.write_bytes(content := _shard(choose))
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        try:
            shards = Shards(folder)
            batch = shards.read(np.arange(len(shards)), shards.features)
        except UserError as error:
            assert not content or (f"{path}: " in str(error) and "at byte" in str(error)), (case, error)
            outcomes["refused"] += 1
        else:
            samples = [{each.name: each for each in map(TensorProto.FromString, _frames(s))} for s in _frames(content)]
            for name, values in batch.items():
                expected = np.array([numpy_helper.to_array(sample[name]) for sample in samples])
                is_text = values.dtype == object
                assert values.tolist() == expected.tolist() if is_text else values.tobytes() == expected.tobytes(), case
            outcomes["read"] += 1
        assert tracemalloc.get_traced_memory()[1] - before < 2**21, case
    tracemalloc.stop()
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(dict(fuzz(Path(scratch), int(sys.argv[2]) if sys.argv[2:] else 0, int(sys.argv[1]))))
