"""Reads an ONNX file that may come from anyone."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import ModelProto, TensorProto

from ortsweep.errors import UserError


def read_model(path: Path) -> ModelProto:
    """Reads the model unchanged, with its external data, which must lie within the file's folder."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        for tensor in _tensors(model):
            if tensor.data_location == TensorProto.EXTERNAL:
                _load_external_data(tensor, path)
    except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
        raise UserError(f"{path} cannot be read as an ONNX model: {error}. Export or copy it again.") from None
    if not model.graph.node or not model.graph.output:
        raise UserError(f"{path} holds no ONNX graph. Export or copy it again.")
    return model


def external_files(path: Path) -> set[Path]:
    """Returns the files within the model's folder that hold its external data. An unreadable model has none."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError):
        return set()
    entries = (entry for tensor in _tensors(model) for entry in tensor.external_data if entry.key == "location")
    files = {path.parent / entry.value for entry in entries if "\0" not in entry.value}
    return {file for file in files if Path(os.path.realpath(file)).is_relative_to(path.parent.resolve())}


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Wherever they are: onnx's own walk misses some, such as sparse ones, which ONNX Runtime would then load."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from _tensors(each)


def _load_external_data(tensor: TensorProto, path: Path) -> None:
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
    onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]
