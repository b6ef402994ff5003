"""Each ONNX operator as a function of tensors. `registry.py` says how a function's signature is read."""

from ortsweep.runtime.torch.operators import (  # noqa: F401
    attention,
    convolution,
    elementwise,
    experts,
    indexing,
    linear,
    loss,
    movement,
    normalization,
    reductions,
    scaled_products,
    text_attention,
)
from ortsweep.runtime.torch.operators.registry import OPERATORS

__all__ = ["OPERATORS"]
