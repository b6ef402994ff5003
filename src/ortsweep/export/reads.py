"""Finds out which of the user's files an export reads: modules, weights, and whatever else a factory opens."""

import functools
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import torch

_OF_THE_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/run", "/usr")
_OF_PACKAGES = {"site-packages", "dist-packages", ".snakemake"}
_OF_PYTHON = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])

_watchers: list[dict[str, bool]] = []  # for each file that was opened, whether it was ever opened for writing


@contextmanager
def files_read() -> Iterator[set[Path]]:
    """Yields a set, which at the end holds the user's imported modules and the files that were read meanwhile.

    Files that were also written, installed packages, and caches in hidden folders outside the project are left out.
    """
    _start_listening()
    found: set[Path] = set()
    opened: dict[str, bool] = {}
    _watchers.append(opened)
    try:
        yield found
    finally:
        _watchers.pop()
    names = {name for name, was_written in opened.items() if not was_written}
    imported = (module for name, module in list(sys.modules.items()) if name not in ("__main__", "__mp_main__"))
    names |= {name for name in map(_file_of, imported) if isinstance(name, str)}
    names -= {frame.filename for frame in traceback.extract_stack()}  # the tracer reads its callers' source
    project = Path.cwd()
    found.update(path for path in map(_source_of, names) if _is_the_users(path, project) and path.is_file())


@functools.cache
def _start_listening() -> None:
    """Python announces each file that it opens. Two common loaders open theirs in native code, and are made to."""
    sys.addaudithook(_note)
    torch.jit.load = _announcing(torch.jit.load)
    native, announcing = safetensors.safe_open, _announcing(safetensors.safe_open)
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("safe_open") is native:
            module.__dict__["safe_open"] = announcing


def _announcing(load: Callable[..., Any]) -> Callable[..., Any]:
    def announce_and_load(*arguments: Any, **named: Any) -> Any:
        for each in (*arguments[:1], named.get("filename"), named.get("f")):
            _note("open", (each, "r", os.O_RDONLY))
        return load(*arguments, **named)

    return announce_and_load


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _watchers and isinstance(arguments[0], str | bytes | os.PathLike):
        name = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100 (resolving would miss a link that is changed)
        _watchers[-1][name] = _watchers[-1].get(name, False) or bool(arguments[2] & os.O_WRONLY)


def _file_of(module: Any) -> object:
    """Asking for the attribute would make a lazy module import all its parts."""
    return getattr(module, "__dict__", {}).get("__file__")


def _source_of(name: str) -> Path:
    with suppress(ValueError):
        name = importlib.util.source_from_cache(name)
    return Path(name).absolute()


def _is_the_users(path: Path, project: Path) -> bool:
    if _OF_PACKAGES & set(path.parts) or any(map(path.is_relative_to, _OF_PYTHON)):
        return False
    if path.is_relative_to(project):
        return True
    is_hidden = any(part.startswith(".") and part not in project.parts for part in path.parts[:-1])
    return not is_hidden and not any(map(path.is_relative_to, _OF_THE_SYSTEM))
