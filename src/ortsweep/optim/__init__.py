"""Optimizers as native multi-tensor kernels. This package needs only torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ortsweep.optim.lamb import Lamb

__all__ = ["Lamb"]


def __getattr__(name: str) -> object:
    """Imports torch only when it is needed, since the Snakefile reads `rules/`."""
    if name != "Lamb":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ortsweep.optim.lamb import Lamb

    return Lamb
