"""Imports a function that a config names as `module:function` or `file.py:function`."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ortsweep.errors import UserError, suggest


def make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def import_function(name: str, setting: str) -> Callable[..., Any]:
    """`setting` names it in messages. Whatever the import itself raises passes through."""
    location, _, function = name.rpartition(":")
    callables = {key: value for key, value in vars(_module(location)).items() if callable(value)}
    if function not in callables:
        raise UserError(f"{setting}: there is no '{function}'. {suggest(function, callables)}")
    return callables[function]


def _module(location: str) -> ModuleType:
    if not location.startswith("ortsweep."):
        make_importable(Path.cwd())
    if not location.endswith(".py"):
        return importlib.import_module(location)
    path = Path(location).resolve()
    make_importable(path.parent)  # as when Python runs a script
    spec = importlib.util.spec_from_file_location(f"ortsweep_file_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
