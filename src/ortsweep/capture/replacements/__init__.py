"""PyTorch functions that the tracer gets wrong or cannot export, written in ones that it can.

Each replacement takes the function's own arguments, and returns None where the original will do. A size that is read
from a tensor stays symbolic in the trace, unless `int` is called on it.
"""

from ortsweep.capture.replacements import chance, images, layers, tensors
from ortsweep.capture.replacements.registry import REPLACEMENTS

__all__ = ["REPLACEMENTS", "chance", "images", "layers", "tensors"]
