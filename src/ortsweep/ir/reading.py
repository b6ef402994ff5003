"""Reads an ONNX file that may come from anyone."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto

from ortsweep.errors import UserError
from ortsweep.ir.hollow import bytes_of, can_be_hollow, is_hollow, move_references, reference_of, set_place
from ortsweep.ir.tensor_index import index_of
from ortsweep.ir.wire import parse_without_weights

_WITHOUT_TENSORS = ("ValueInfoProto", "StringStringEntryProto")


def read_model(path: Path, is_ours: bool = False) -> ModelProto:
    """Reads the model unchanged, but that its large weights come hollow. External data must lie within its folder.

    Only a file that `is_ours`, such as an export, may have references. They come with whole paths.
    """
    try:
        model, placed = parse_without_weights(path)
        weights = {id(each): each for each in model.graph.initializer if can_be_hollow(each)}
        if is_ours:
            home = path.parent.resolve()
            move_references(model.graph.initializer, lambda file: Path(os.path.normpath(home / file)))
        for tensor in filter(is_hollow, _tensors(model)):
            if reference_of(tensor):
                _check_reference(tensor, path, is_ours)
                continue
            _confine(tensor, path)
            (_place if id(tensor) in weights else _load)(tensor, path.parent.resolve())
        for number, offset in placed.items():
            set_place(model.graph.initializer[number], path.absolute(), offset)
        for tensor in itertools.filterfalse(is_hollow, model.graph.initializer):
            _check_values(tensor)
    except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
        raise UserError(f"{path} cannot be read as an ONNX model: {error}. Export or copy it again.") from None
    if not model.graph.node or not model.graph.output:
        raise UserError(f"{path} holds no ONNX graph. Export or copy it again.")
    return model


def external_files(path: Path) -> set[Path]:
    """Returns the files within the model's folder that hold its external data. An unreadable model has none."""
    try:
        model, _ = parse_without_weights(path)
    except (DecodeError, OSError):
        return set()
    tensors = itertools.filterfalse(reference_of, _tensors(model))
    entries = (entry for tensor in tensors for entry in tensor.external_data if entry.key == "location")
    files = {path.parent / entry.value for entry in entries if "\0" not in entry.value}
    return {file for file in files if Path(os.path.realpath(file)).is_relative_to(path.parent.resolve())}


def references_as_written(path: Path) -> set[Path]:
    """Returns the files that a model's references name. A relative path starts at its folder."""
    return {stored.file for each in parse_without_weights(path)[0].graph.initializer if (stored := reference_of(each))}


def _check_reference(tensor: TensorProto, path: Path, is_ours: bool) -> None:
    stored = reference_of(tensor)
    if not (is_ours and stored):
        raise UserError(
            f"{path} leaves its weights in a pretrained model's files. Name that model in `model.huggingface`, or "
            "take a trial's model.onnx."
        )
    if stored.name not in index_of(stored.file) or [*stored.shape] != tensor.dims:
        raise UserError(f"{stored.file} no longer has the weight '{stored.name}' as it was. Run the sweep again.")


def _check_values(tensor: TensorProto) -> None:
    try:
        onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"the values of '{tensor.name}' do not fit its type and shape") from None


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Wherever they are: onnx's own walk misses some, such as sparse ones, which ONNX Runtime would then load."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name not in _WITHOUT_TENSORS:
            for each in [value] if isinstance(value, Message) else value:
                yield from _tensors(each)


def _confine(tensor: TensorProto, path: Path) -> None:
    """A file from a stranger must not copy other files of this machine into its weights."""
    folder = path.parent.resolve()
    for entry in (each for each in tensor.external_data if each.key == "location"):
        target = Path(os.path.realpath(folder / entry.value))
        if not target.is_relative_to(folder):
            raise UserError(
                f"{path}: the external data of '{tensor.name}' is {entry.value!r}, which leads outside the model's "
                "folder. If you trust it, copy the model and its data into one folder, as files and not as links."
            )
        entry.value = str(target.relative_to(folder))  # onnx refuses links, also those that stay inside


def _place(tensor: TensorProto, folder: Path) -> None:
    entries, size = {each.key: each.value for each in tensor.external_data}, bytes_of(tensor)
    file, offset = folder / entries.get("location", ""), int(entries.get("offset", 0))
    if not file.is_file() or int(entries.get("length", size)) != size or not 0 <= offset <= file.stat().st_size - size:
        raise ValueError(f"{file} does not hold the values of '{tensor.name}'")
    set_place(tensor, file, offset)


def _load(tensor: TensorProto, folder: Path) -> None:
    onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]
