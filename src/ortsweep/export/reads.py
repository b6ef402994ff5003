"""Finds out which of the user's files an export reads: modules, weights, and whatever else a factory opens."""

import functools
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

import safetensors
import torch

_OF_THE_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr")
_OF_PACKAGES = {"site-packages", "dist-packages", ".snakemake"}
_OF_PYTHON = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
_WRITTEN = -1

# For each file that was opened: when it had last changed at its first reading, or _WRITTEN.
_watchers: list[dict[str, int]] = []


@contextmanager
def files_read() -> Iterator[dict[Path, bool]]:
    """Yields a mapping, which at the end says of each file that was read or imported whether it has changed since.

    Files that were also written, installed packages, and caches in hidden folders outside the project are left out.
    """
    _start_listening()
    found: dict[Path, bool] = {}
    opened: dict[str, int] = {}
    _watchers.append(opened)
    try:
        yield found
    finally:
        _watchers.pop()
    names = {name for name, changed in opened.items() if changed != _WRITTEN}
    imported = (module for name, module in list(sys.modules.items()) if name not in ("__main__", "__mp_main__"))
    names |= {name for name in map(_file_of, imported) if isinstance(name, str)}
    names -= {frame.filename for frame in traceback.extract_stack()}  # the tracer reads its callers' source
    for path in (path for path in map(_source_of, names) if _is_the_users(path) and path.is_file()):
        changed = path.stat().st_ctime_ns
        found[path] = opened.get(str(path), changed) != changed


@functools.cache
def ignore_bytecode_of_the_user() -> None:
    """From now on, compiles the user's modules from source. Python's cache goes by a file's size and time alone."""
    cached = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not _is_the_users(Path(loader.path).absolute()):
            return cached(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]


@functools.cache
def _start_listening() -> None:
    """Python announces each file that it opens. These functions open theirs in native code, and are made to."""
    sys.addaudithook(_note)
    torch.jit.load = _announcing(torch.jit.load, 0, os.O_RDONLY)
    torch.save = _announcing(torch.save, 1, os.O_WRONLY)
    native, announcing = safetensors.safe_open, _announcing(safetensors.safe_open, 0, os.O_RDONLY)
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("safe_open") is native:
            module.__dict__["safe_open"] = announcing


def _announcing(function: Callable[..., Any], position: int, flags: int) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def announce_and_call(*arguments: Any, **named: Any) -> Any:
        for each in (*arguments[position : position + 1], named.get("filename"), named.get("f")):
            _note("open", (each, None, flags))
        return function(*arguments, **named)

    return announce_and_call


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _watchers and isinstance(arguments[0], str | bytes | os.PathLike):
        name = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100 (resolving would miss a link that is changed)
        if arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
            _watchers[-1][name] = _WRITTEN
        elif name not in _watchers[-1]:
            with suppress(OSError, ValueError):
                _watchers[-1][name] = Path(name).stat().st_ctime_ns


def _file_of(module: Any) -> object:
    """Asking for the attribute would make a lazy module import all its parts."""
    return getattr(module, "__dict__", {}).get("__file__")


def _source_of(name: str) -> Path:
    with suppress(ValueError):
        name = importlib.util.source_from_cache(name)
    return Path(name).absolute()


def _is_the_users(path: Path) -> bool:
    if _OF_PACKAGES & set(path.parts) or any(map(path.is_relative_to, _OF_PYTHON)):
        return False
    if path.is_relative_to(project := Path.cwd()):
        return True
    is_hidden = any(part.startswith(".") and part not in project.parts for part in path.parts[:-1])
    return not is_hidden and not any(map(path.is_relative_to, _OF_THE_SYSTEM))
