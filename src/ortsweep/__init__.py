"""Trains an ONNX model across hyperparameters and parallel layouts."""

from pathlib import Path as _Path

__all__ = ["SNAKEFILE"]

_PACKAGE = _Path(__file__).resolve().parent
# A wheel carries the workflow within the package, and a checkout at its top.
SNAKEFILE = str(
    _PACKAGE / "workflow/Snakefile" if (_PACKAGE / "workflow").is_dir() else _PACKAGE.parents[1] / "Snakefile"
)
