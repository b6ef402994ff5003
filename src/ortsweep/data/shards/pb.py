"""ONNX Runtime's .pb shard format.

    sample  = length of all its features, then each feature
    feature = length, then a serialized onnx.TensorProto with its name and no batch dimension

Lengths are little-endian uint32. A file is a run of samples with no header.
"""

import math
import struct
import threading
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from ortsweep.errors import UserError

Batch = dict[str, np.ndarray]
Bytes = bytes | memoryview
LENGTH = struct.Struct("<I")
SHARD_BYTES = 1 << 30  # a batch costs a little for each shard that it touches
_MOST_AXES = 32


class MalformedError(ValueError):
    """The bytes are not a sample."""


@dataclass(frozen=True)
class Feature:
    """The type and shape that a named tensor has in every sample of a shard."""

    dtype: np.dtype
    shape: tuple[int, ...]
    # Where the values lie in the sample as a plain array. None for varints, and for types that are not numbers.
    span: slice | None = None

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


def encode(sample: Mapping[str, np.ndarray]) -> bytes:
    """Returns a sample as a shard holds it: its length, then each tensor's length and TensorProto."""
    protos = (numpy_helper.from_array(np.asarray(value), name).SerializeToString() for name, value in sample.items())
    body = b"".join(LENGTH.pack(len(proto)) + proto for proto in protos)
    return LENGTH.pack(len(body)) + body


def _protos(sample: Bytes) -> Iterator[tuple[int, Bytes, TensorProto]]:
    """Each feature's offset, bytes and message. `sample` starts with its own length."""
    position, names = LENGTH.size, set()
    while position < len(sample):
        start = position + LENGTH.size
        if start > len(sample) or (end := start + LENGTH.unpack_from(sample, position)[0]) > len(sample):
            raise MalformedError("a feature runs past the end of its sample")
        try:
            proto = TensorProto.FromString(sample[start:end])
        except DecodeError:
            raise MalformedError("a feature is not a TensorProto") from None
        if not proto.name or not isinstance(proto.name, str) or proto.name in names:
            raise MalformedError("a feature has no name of its own")
        _check_dimensions(proto, end - start)
        names.add(proto.name)
        yield start, sample[start:end], proto
        position = end
    if not names:
        raise MalformedError("it has no features")


def _check_dimensions(proto: TensorProto, length: int) -> None:
    """Before onnx allocates by them. Its narrowest types put four values in a byte."""
    dims = proto.dims[: _MOST_AXES + 1]
    if len(dims) > _MOST_AXES or not all(0 <= size < 2**31 for size in dims) or math.prod(dims) > 4 * length:
        raise MalformedError(f"feature {proto.name[:60]!r} has the dimensions {dims}, and {length} bytes")


def _values(proto: TensorProto) -> np.ndarray:
    if proto.data_location == TensorProto.EXTERNAL:
        raise MalformedError(f"feature '{proto.name}' has external data")
    try:
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise MalformedError(f"the values of '{proto.name}' do not fit its type and shape {list(proto.dims)}") from None


def outline(sample: Bytes) -> Hashable:
    """Returns a key that is equal for samples which differ only in their values. It is cheaper than `decode`."""
    return tuple(
        (proto.name, proto.data_type, len(serialized), *proto.dims) for _, serialized, proto in _protos(sample)
    )


def decode(sample: Bytes) -> Batch:
    """Returns the tensors of one stored sample, by name."""
    return {proto.name: _values(proto) for _, _, proto in _protos(sample)}


def describe(sample: Bytes) -> dict[str, Feature]:
    """Returns the type, shape and position of each tensor of one stored sample."""
    features = {}
    for start, serialized, proto in _protos(sample):
        values = _values(proto)
        features[proto.name] = Feature(values.dtype, values.shape, _span(proto, serialized, start))
    return features


def _span(proto: TensorProto, serialized: Bytes, offset: int) -> slice | None:
    dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
    typed_field = {"float32": TensorProto.FLOAT_DATA_FIELD_NUMBER, "float64": TensorProto.DOUBLE_DATA_FIELD_NUMBER}
    wanted = TensorProto.RAW_DATA_FIELD_NUMBER if proto.HasField("raw_data") else typed_field.get(dtype.name)
    found = [(start, end) for field, start, end in _length_delimited_fields(serialized) if field == wanted]
    if dtype.kind not in "biuf" or len(found) != 1:
        return None
    start, end = found[0]
    return slice(offset + start, offset + end) if end - start == math.prod(proto.dims) * dtype.itemsize else None


def _length_delimited_fields(message: Bytes) -> Iterator[tuple[int, int, int]]:
    """Field number, start and end. Protobuf's own parser, which has accepted `message`, does not tell offsets."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = shift = 0
        while True:
            byte = message[position]
            position += 1
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value

    while position < len(message):
        field, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            varint()
        elif wire_type == 2:
            size = varint()
            yield field, position, position + size
            position += size
        else:
            position += {1: 8, 5: 4}.get(wire_type, 0)


class ShardWriter:
    """Puts batches into numbered shards in a folder. All samples have the same features, and so the same size."""

    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        self._shard_bytes = shard_bytes
        self._lock = threading.Lock()
        self.features: dict[str, Feature] = {}
        self.samples = 0

    def write(self, batch: Batch, position: int | None = None) -> None:
        """Appends the samples. Threads say where theirs go instead, and may then write in any order."""
        count = len(next(iter(batch.values())))
        if count == 0:
            return
        # Samples differ only in their values, so one is encoded and the others are stamped from it.
        template = encode({name: values[0] for name, values in batch.items()})
        features = describe(template)
        with self._lock:
            if self.features and features != self.features:
                raise UserError(
                    f"The samples differ: {listing(self.features)}, then {listing(features)}. Make them alike."
                )
            position = self.samples if position is None else position
            self.features, self.samples = features, self.samples + count
        rows = np.tile(np.frombuffer(template, np.uint8), (count, 1))
        for name, values in batch.items():
            rows[:, features[name].span] = np.ascontiguousarray(values).reshape(count, -1).view(np.uint8)

        per_shard = max(1, self._shard_bytes // len(template))
        while len(rows):
            number, filled = divmod(position, per_shard)
            part, rows = np.split(rows, [per_shard - filled])
            (path := self._folder / f"{number:06d}.pb").touch()
            with path.open("r+b") as stream:
                stream.seek(filled * len(template))
                stream.write(part.data)
            position += len(part)


def listing(features: Mapping[str, Feature]) -> str:
    """Returns the features as text, for a message."""
    return ", ".join(f"'{name}' ({feature})" for name, feature in features.items())
