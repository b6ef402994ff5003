"""LAMB, Adam and SGD as native multi-tensor kernels. This package needs only torch."""

from ortsweep.optim.lamb import Lamb

__all__ = ["Lamb"]
