"""Weights into and out of an ONNX file, one at a time, so that no process needs the whole model."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from ortsweep.files import atomically, data_of, read_once, remove
from ortsweep.ir.edit import copy_of, replace_all
from ortsweep.ir.hollow import bytes_of, hollow, is_hollow, set_place, values_of, values_of_all
from ortsweep.ir.program import Program
from ortsweep.ir.reading import read_model
from ortsweep.ir.wire import graph_pieces, length_of, model_pieces, parse_without_weights

LARGEST_BYTES = 2**31 - 2**24  # of the values within a graph: protobuf's limit, less room for its gradient's nodes
LARGEST_FILE = 2**31 - 1  # that protobuf reads
_PAGE = 4096  # runtimes can map external data that starts at a multiple of this

Weights = Iterable[tuple[str, np.ndarray]]


def write_model(model: ModelProto, path: Path, weights: Weights = (), keeps_references: bool = False) -> None:
    """Writes the model with the values of its hollow initializers: those in `weights`, and else those at their places.

    They go into the file itself. Only if that would pass 2 GB do they go into a file of external data beside it.
    """
    pieces = model_pieces(model, keeps_references)
    tensors = {each.name: each for each in pieces if isinstance(each, TensorProto)}
    if length_of(pieces) > LARGEST_FILE:
        offsets, placed = write_data(tensors, data_of(path), weights), copy_of(model)
        for each in (each for each in placed.graph.initializer if each.name in offsets):
            set_place(each, data_of(path).name, offsets[each.name])
        with atomically(path) as partial:
            partial.write_bytes(placed.SerializeToString())
        return
    with atomically(path) as partial, partial.open("wb") as file:
        offsets = {}
        for piece in pieces:
            if isinstance(piece, bytes):
                file.write(piece)
            else:
                offsets[piece.name] = file.tell()
                file.seek(bytes_of(piece), 1)
        _write_values(file, tensors, offsets, weights)
    remove(data_of(path))


@contextmanager
def editing(path: Path) -> Iterator[ModelProto]:
    """Yields one of our files without its weights, and with its references as written. Stores it if it has changed."""
    model, offsets = parse_without_weights(path)
    before = model.SerializeToString()
    yield model
    if model.SerializeToString() == before:
        return
    if data_of(path).exists():
        with atomically(path) as partial:
            partial.write_bytes(model.SerializeToString())
        return
    for number, offset in offsets.items():
        set_place(model.graph.initializer[number], path, offset)
    write_model(model, path, keeps_references=True)


def write_data(tensors: Mapping[str, TensorProto], path: Path, weights: Weights = ()) -> dict[str, int]:
    """Writes the tensors' values, or those in `weights`, as a file of external data. Returns their offsets."""
    offsets, end = {}, 0
    for name, tensor in tensors.items():
        offsets[name] = end + -end % _PAGE
        end = offsets[name] + bytes_of(tensor)
    with atomically(path) as partial, partial.open("wb") as file:
        file.truncate(end)
        _write_values(file, tensors, offsets, weights)
    return offsets


def _write_values(
    file: BinaryIO, tensors: Mapping[str, TensorProto], offsets: Mapping[str, int], weights: Weights
) -> None:
    unwritten = dict(tensors)

    def write(name: str, values: np.ndarray) -> None:
        assert values.dtype == "<f4" and list(values.shape) == unwritten.pop(name).dims, name
        file.seek(offsets[name])
        file.write(np.ascontiguousarray(values).data)

    for name, values in weights:
        write(name, values)
    for name, tensor in list(unwritten.items()):
        write(name, values_of(tensor))


def read_delivered(template: Path, program: Program) -> ModelProto:
    """Reads the artifacts' inference model as users get it, which is without any adapters."""
    model, adapters = read_model(template, is_ours=True), set(program.adapters.names)
    replace_all(model.graph.initializer, (each for each in model.graph.initializer if each.name not in adapters))
    return model


def write_with_weights(template: Path, program: Program, weights: Weights, destination: Path) -> None:
    """Writes the model `template` to `destination`, with these values in place of some or all of its weights."""
    model, small = read_delivered(template, program), {}
    shapes = program.shapes
    for tensor in model.graph.initializer:
        if tensor.name in shapes and bytes_of(tensor) and not is_hollow(tensor):
            small[tensor.name] = values_of(tensor)
            tensor.CopyFrom(hollow(tensor.name, list(tensor.dims)))

    def with_the_other_small_ones() -> Iterator[tuple[str, np.ndarray]]:
        for name, values in weights:
            small.pop(name, None)
            if values.size:
                yield name, values
        yield from small.items()

    write_model(model, destination, with_the_other_small_ones())


def copy_model(source: Path, destination: Path) -> None:
    """Copies a model under another name, which its external data then takes too."""
    write_model(read_model(source), destination)


def read_weight(path: Path, program: Program, name: str) -> np.ndarray:
    """Returns one weight of a model as a read-only array. A large one is mapped, so only what is used is read."""
    return values_of(initializers_in(path)[name]).reshape(program.shapes[name])


def read_weights(path: Path, program: Program) -> dict[str, np.ndarray]:
    """Returns all of a program's weights that the file has, in the same way."""
    shapes = program.shapes
    return values_of_all(each for name, each in _initializers(path).items() if name in shapes)


def weight_names(path: Path) -> Collection[str]:
    """Returns the names of all initializers in a file."""
    return initializers_in(path).keys()


def initializers_in(path: Path) -> Mapping[str, TensorProto]:
    """Returns those of a file that ortsweep has written for itself. Callers must not alter them."""
    return read_once(_initializers, path)


def _initializers(path: Path) -> dict[str, TensorProto]:
    return {each.name: each for each in read_model(path, is_ours=True).graph.initializer}


def hash_graph(graph: GraphProto, digest: "hashlib._Hash") -> None:
    """Adds the bytes that the graph would have with all its values in it."""
    for piece in graph_pieces(graph):
        digest.update(piece if isinstance(piece, bytes) else values_of(piece).reshape(-1).view(np.uint8).data)
