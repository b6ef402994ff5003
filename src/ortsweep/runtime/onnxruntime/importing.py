"""Imports onnxruntime without its training half, which loads torch and takes seconds. Only the compiler needs it."""

import sys

_TRAINING = "onnxruntime.training"

_is_held_back = _TRAINING not in sys.modules
if _is_held_back:
    sys.modules[_TRAINING] = None  # type: ignore[assignment]
try:
    import onnxruntime
finally:
    if _is_held_back:
        del sys.modules[_TRAINING]

__all__ = ["onnxruntime"]
