"""Reads and writes ONNX's bytes around the weights' values, which protobuf itself could only hold all at once.

A message is a row of fields. Each is a key and a number, which for a nested message or for bytes is their length.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from ortsweep.ir.hollow import bytes_of, can_be_hollow, is_hollow, reference_of

_GRAPH = ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_NUMBER, _OF_ANY_LENGTH, _FIXED_LENGTHS = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_STATES_LOCATION = "states_location"

# A message in pieces. A hollow tensor stands for its values.
Pieces = list[bytes | TensorProto]


class _Field(NamedTuple):
    number: int  # 0 unless it is a message or bytes
    start: int
    content: int  # where that starts
    stop: int


def parse_without_weights(path: Path) -> tuple[ModelProto, dict[int, int]]:
    """Parses a model without the values of its large float32 initializers. Returns their offsets, by their numbers."""
    model, offsets = ModelProto(), dict[int, int]()
    if not path.stat().st_size:
        return model, offsets
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for outer in _fields(data, 0, len(data)):
            if outer.number != _GRAPH:
                model.MergeFromString(data[outer.start : outer.stop])
                continue
            for field in _fields(data, outer.content, outer.stop):
                if field.number != _INITIALIZER:
                    model.graph.MergeFromString(data[field.start : field.stop])
                elif offset := _parse_initializer(data, field, model.graph.initializer.add()):
                    offsets[len(model.graph.initializer) - 1] = offset
    return model, offsets


def _parse_initializer(data: mmap.mmap, field: _Field, tensor: TensorProto) -> int | None:
    raw = next((each for each in _fields(data, field.content, field.stop) if each.number == _RAW_DATA), None)
    if raw:
        tensor.ParseFromString(data[field.content : raw.start] + data[raw.stop : field.stop])
        is_plain = not is_hollow(tensor) and not tensor.HasField("raw_data")
        if is_plain and can_be_hollow(tensor) and raw.stop - raw.content == bytes_of(tensor):
            return raw.content
    tensor.ParseFromString(data[field.content : field.stop])
    return None


def model_pieces(model: ModelProto, keeps_references: bool = False) -> Pieces:
    """Returns what protobuf would write for the model if its initializers held their values."""
    data = model.SerializeToString(deterministic=True)
    (graph,) = (each for each in _fields(data, 0, len(data)) if each.number == _GRAPH)
    return [data[: graph.start], *_as_field(_GRAPH, graph_pieces(model.graph, keeps_references)), data[graph.stop :]]


def graph_pieces(graph: GraphProto, keeps_references: bool = False) -> Pieces:
    """The same for a graph."""
    data, pieces, done = graph.SerializeToString(deterministic=True), Pieces(), 0
    fields = (each for each in _fields(data, 0, len(data)) if each.number == _INITIALIZER)
    for tensor, field in zip(graph.initializer, fields, strict=True):
        if is_hollow(tensor) and not (keeps_references and reference_of(tensor)):
            pieces += [data[done : field.start], *_as_field(_INITIALIZER, _tensor_pieces(tensor))]
            done = field.stop
    return [*pieces, data[done:]]


def state_location(tensor: TensorProto) -> None:
    """Makes a hollow tensor's pieces say that it is not external, which protobuf otherwise leaves unsaid."""
    tensor.external_data.add(key=_STATES_LOCATION)


def _tensor_pieces(tensor: TensorProto) -> Pieces:
    plain = TensorProto()
    plain.CopyFrom(tensor)
    plain.raw_data, plain.data_location = b"", TensorProto.DEFAULT
    del plain.external_data[:]
    if all(each.key != _STATES_LOCATION for each in tensor.external_data):
        plain.ClearField("data_location")
    data = plain.SerializeToString(deterministic=True)
    (raw,) = (each for each in _fields(data, 0, len(data)) if each.number == _RAW_DATA)
    return [data[: raw.start], *_as_field(_RAW_DATA, [tensor]), data[raw.stop :]]


def length_of(pieces: Pieces) -> int:
    """Returns the number of bytes that the pieces stand for."""
    return sum(len(each) if isinstance(each, bytes) else bytes_of(each) for each in pieces)


def _as_field(number: int, content: Pieces) -> Pieces:
    return [_encoded(number << 3 | _OF_ANY_LENGTH) + _encoded(length_of(content)), *content]


def _encoded(number: int) -> bytes:
    """Seven bits to a byte, the lowest first. The eighth says that more follow."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)


def _decoded(data: bytes | mmap.mmap, position: int, stop: int) -> tuple[int, int]:
    if position < stop and (byte := data[position]) < 128:  # as most are
        return byte, position + 1
    number = 0
    for count, byte in enumerate(data[position : min(position + 10, stop)]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, position + count + 1
    raise DecodeError("it is cut short, or of another format")


def _fields(data: bytes | mmap.mmap, start: int, stop: int) -> Iterator[_Field]:
    while start < stop:
        key, content = _decoded(data, start, stop)
        if (kind := key & 7) == _OF_ANY_LENGTH:
            length, content = _decoded(data, content, stop)
            end = content + length
        elif kind == _NUMBER:
            end = _decoded(data, content, stop)[1]
        else:
            end = content + _FIXED_LENGTHS.get(kind, stop)
        if end > stop:
            raise DecodeError("it is cut short, or of another format")
        yield _Field(key >> 3 if kind == _OF_ANY_LENGTH else 0, start, content, end)
        start = end
