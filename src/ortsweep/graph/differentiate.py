"""The one call into onnxruntime-training."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnx import ModelProto
from onnxruntime.training.artifacts import generate_artifacts

from ortsweep.errors import UserError


def differentiate(model: ModelProto, trainable: Sequence[str], untrained: Sequence[str], folder: Path) -> None:
    """Writes the training model and ONNX Runtime's checkpoint. The gradient is that of the first output."""
    destination = folder.resolve()
    # generate_artifacts deletes any temp.onnx in the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), _without_native_logging():
        try:
            generate_artifacts(model, list(trainable), list(untrained), artifact_directory=destination)
        except Exception as error:
            raise UserError(_explain(error)) from None


def _explain(error: Exception) -> str:
    if missing := re.search(r"gradient builder has not been registered: (\w+) for node (\S*)", str(error)):
        return (
            f"onnxruntime-training has no gradient for node '{missing[2]}' ({missing[1]}). "
            "Replace that operator in the model, or freeze the weights before it."
        )
    return f"onnxruntime-training cannot differentiate the model: {error}"


@contextlib.contextmanager
def _without_native_logging() -> Iterator[None]:
    """Its C++ side writes a line to stderr for every graph transformer, at any log level."""
    sys.stderr.flush()
    saved = os.dup(2)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
