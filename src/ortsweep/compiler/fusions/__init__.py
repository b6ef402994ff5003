"""Patterns of several nodes that one kernel computes faster. Each module here that has a `FUSION` is one of them."""

import importlib
import pkgutil

from onnx import ModelProto

from ortsweep.compiler.fusions.fusion import Fusion
from ortsweep.ir.facts import Facts


def all_fusions() -> list[Fusion]:
    """Returns them in the order in which they run. Importing one also registers any torch kernel of its own."""
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return sorted((each.FUSION for each in modules if hasattr(each, "FUSION")), key=lambda each: each.place)


def fuse(model: ModelProto, facts: Facts, target: str) -> None:
    """Replaces each pattern for which the target, "standard", "native" or "torch", has a kernel. Changes the model."""
    for fusion in all_fusions():
        if replace := getattr(fusion, target):
            replace(model, facts)
