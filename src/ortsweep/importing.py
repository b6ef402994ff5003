"""Finds and imports a function that a config names as `module:function` or `file.py:function`."""

import functools
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ortsweep.errors import UserError, suggest

PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_LIBRARY = Path(__file__).parent


def split_name(name: str) -> tuple[str, str]:
    """The module or file, and the function, of such a name. A part that is missing is empty."""
    location, _, function = name.rpartition(":")
    return location, function


def find_source_file(name: str) -> Path | None:
    """The file of the named function's module, if there is one. It imports nothing, so the Snakefile can call it."""
    location, _ = split_name(name)
    candidates = [Path(location)] if location.endswith(".py") else _possible_files(location)
    return next(filter(Path.is_file, candidates), None)


@functools.cache
def is_installed(file: Path) -> bool:
    """Whether a file is one of Python, of ortsweep or of an installed package."""
    return bool(PACKAGE_FOLDERS & set(file.parts)) or any(map(file.is_relative_to, (STANDARD_LIBRARY, _LIBRARY)))


def import_function(name: str, setting: str) -> Callable[..., Any]:
    """Imports the named function. `setting` is where the name came from, for the message if there is no such function.

    Modules are also looked for in the working directory. Whatever the import itself raises passes through.
    """
    location, function = split_name(name)
    _ignore_bytecode_of_the_user()
    callables = {key: value for key, value in vars(_import(location)).items() if callable(value)}
    if function not in callables:
        raise UserError(f"{setting}: there is no '{function}'. {suggest(function, callables)}")
    return callables[function]


def _possible_files(module: str) -> list[Path]:
    _make_importable(Path.cwd())
    top, *rest = module.split(".")
    # Only the top level is looked up, since finding a submodule would import its parents.
    if not (spec := importlib.util.find_spec(top) if top else None):
        return []
    if not rest:
        return [Path(spec.origin)] if spec.origin else []
    stems = [Path(package, *rest) for package in spec.submodule_search_locations or ()]
    return [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")]


def _import(location: str) -> ModuleType:
    if not location.startswith(f"{__package__}."):
        _make_importable(Path.cwd())
    if not location.endswith(".py"):
        return importlib.import_module(location)
    path = Path(location).resolve()
    _make_importable(path.parent)  # as when Python runs a script
    spec = importlib.util.spec_from_file_location(f"ortsweep_file_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _ignore_bytecode_of_the_user() -> None:
    """From now on, compiles the user's modules from source. Python's cache goes by a file's size and time alone."""
    cached = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if is_installed(Path(loader.path).absolute()):
            return cached(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
