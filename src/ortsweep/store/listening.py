"""Hears of each file, folder and variable that Python code touches, and of whose code that is."""

import enum
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ortsweep import importing
from ortsweep.importing import PACKAGE_FOLDERS, STANDARD_LIBRARY, is_installed

Event = enum.Enum("Event", "READ WRITE APPEND LOOK_FOR LIST GET_VARIABLE SET_VARIABLE ALL_VARIABLES")
Code = enum.Enum("Code", "USER PACKAGE IMPORTING OURS")  # Python's own is passed over
Listener = Callable[[Event, str, list[Code]], None]  # it gets the callers from the innermost outwards

# Every result rests on these, and provenance.json has their versions. Upgrading them must not restart the trials.
_OUR_PACKAGES = frozenset({"ortsweep", "torch", "numpy", "onnx", "onnxruntime", "safetensors", "transformers"})
_AUDITED = {
    "os.listdir": Event.LIST,
    "os.scandir": Event.LIST,
    "os.mkdir": Event.WRITE,
    "os.putenv": Event.SET_VARIABLE,
}

_ears: list[Callable[[Event, Any], None]] = []
_one_at_a_time = threading.RLock()  # ranks may be threads


@contextmanager
def listening(listener: Listener) -> Iterator[set[Path]]:
    """Tells the listener what this thread, and those that it starts, do within the block. Yields its callers' files."""
    outside = {frame for frame, _ in traceback.walk_stack(sys._getframe())}

    def hear(event: Event, subject: Any) -> None:
        if (thread := threading.get_ident()) in deaf or not isinstance(subject, str | bytes | os.PathLike):
            return
        deaf.add(thread)  # to what the listener does itself
        try:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame not in outside)
            listener(event, os.fsdecode(subject), [x for frame in frames if (x := _code_in(frame.f_code.co_filename))])
        finally:
            deaf.discard(thread)

    _add_audit_hook()
    with _one_at_a_time, ExitStack() as stack:
        deaf = {each.ident for each in threading.enumerate()} - {threading.get_ident()}
        for owner, name, position, event in _unannounced():
            setattr(owner, name, announcing := _announcing(original := getattr(owner, name), position, event))
            stack.callback(setattr, owner, name, original)
            for able in (x for x in (os.supports_follow_symlinks, os.supports_fd, os.supports_dir_fd) if original in x):
                able.add(announcing)  # shutil asks
                stack.callback(able.discard, announcing)
        _ears.append(hear)
        stack.callback(_ears.pop)
        yield {Path(frame.f_code.co_filename).absolute() for frame in outside}


def package_of(file: Path) -> Path | None:
    """The top-level file or folder of the installed package that holds the file, unless that is one of ours."""
    top = next((each for each in (file, *file.parents) if each.parent.name in PACKAGE_FOLDERS), None)
    return top if top and top.name not in (*_OUR_PACKAGES, "__pycache__") else None


@functools.cache
def _code_in(file: str) -> Code | None:
    path = Path(file).absolute()
    is_of_python = path.is_relative_to(STANDARD_LIBRARY) and PACKAGE_FOLDERS.isdisjoint(path.parts)
    if (
        file == importing.__file__
        or file.startswith("<frozen importlib")
        or (is_of_python and "importlib" in path.parts)
    ):
        return Code.IMPORTING
    if is_of_python or file.startswith("<") or file == __file__:
        return None
    return Code.PACKAGE if package_of(path) else Code.OURS if is_installed(path) else Code.USER


def _announce(event: Event, subject: Any) -> None:
    for hear in _ears[-1:]:
        hear(event, subject)


@functools.cache
def _add_audit_hook() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if _ears and event == "open":
            writes = arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            _announce(
                Event.APPEND if arguments[2] & os.O_APPEND else Event.WRITE if writes else Event.READ, arguments[0]
            )
        elif _ears and event in _AUDITED:
            _announce(_AUDITED[event], arguments[0] or ".")

    sys.addaudithook(audit)


def _unannounced() -> Iterator[tuple[Any, str, int, Event]]:
    """The functions that Python's audit hook does not hear of. Each comes with its argument's place."""
    import safetensors

    yield os, "stat", 0, Event.LOOK_FOR
    yield type(os.environ), "__getitem__", 1, Event.GET_VARIABLE
    yield type(os.environ), "__iter__", 1, Event.ALL_VARIABLES
    if torch := sys.modules.get("torch"):
        yield from [(torch.jit, "load", 0, Event.READ), (torch, "save", 1, Event.WRITE)]
    native = safetensors.safe_open
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("safe_open") is native:
            yield module, "safe_open", 0, Event.READ


def _announcing(function: Callable[..., Any], position: int, event: Event) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def announce_and_call(*arguments: Any, **named: Any) -> Any:
        _announce(event, arguments[position] if arguments[position:] else named.get("filename", named.get("f", "")))
        return function(*arguments, **named)

    return announce_and_call
