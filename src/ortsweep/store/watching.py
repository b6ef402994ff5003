"""Finds out what a user's function reads: modules, packages, files, folders and environment variables."""

import ast
import functools
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from ortsweep import importing
from ortsweep.config.identity import digest_of
from ortsweep.files import read_once
from ortsweep.importing import PACKAGE_FOLDERS, STANDARD_LIBRARY, is_installed
from ortsweep.store import reads
from ortsweep.store.digests import Digests
from ortsweep.store.paths import digests_in
from ortsweep.store.reads import Reads

# Every result rests on these, and provenance.json has their versions. Upgrading them must not restart the trials.
_OUR_PACKAGES = frozenset({"ortsweep", "torch", "numpy", "onnx", "onnxruntime", "safetensors", "transformers"})
_OF_THE_KERNEL, _OF_THE_SYSTEM = ("/proc", "/sys", "/dev"), ("/etc", "/usr")
# These differ between two terminals, or between two jobs, and say nothing about a model.
_OF_THE_SESSION = re.compile(
    r"_|SHLVL|(OLD)?PWD|PATH|HOME|USER|LOGNAME|SHELL|HOSTNAME|DISPLAY|COLUMNS|LINES|LANG(UAGE)?|T(E?MP|MPDIR)|PS1|STY"
    r"|(LC_|SSH_|TERM|TMUX|XDG_|DBUS_|PYTHON|VIRTUAL_ENV|CONDA|LD_|SLURM|SNAKEMAKE|ORTSWEEP_|CUDA_VISIBLE).*"
    r"|.*(_THREADS|COLOR|_PROXY|_proxy)"
)
_RESULTS = ("best", "trials", "summary.csv", "report.html")
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_USER, _PACKAGE, _PYTHON, _IMPORTING, _US = range(5)  # whose code a frame runs

_active: list["Watcher"] = []
_one_at_a_time = threading.RLock()  # ranks may be threads


class Watcher:
    """Collects all that is read within its `watching` blocks."""

    def __init__(self) -> None:
        self._names: set[str] = set()  # of all but files and packages
        self._packages: set[Path] = set()
        self._read: dict[Path, int | None] = {}  # when each file had last changed, at its first reading
        self._written: dict[Path, int] = {}  # with which flags
        self._outside: set[FrameType] = set()
        self._of_callers: set[Path] = set()  # their source, which torch's tracer reads
        self._ignored: set[int | None] = set()  # threads that ran before the watch, or are within `note`

    @contextmanager
    def watching(self) -> Iterator[None]:
        _start_listening()
        self._outside = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        self._of_callers |= {Path(frame.f_code.co_filename).absolute() for frame in self._outside}
        with _one_at_a_time, ExitStack() as stack:
            self._ignored = {each.ident for each in threading.enumerate()} - {threading.get_ident()}
            for owner, name, position, event in _unannounced():
                setattr(owner, name, _announcing(original := getattr(owner, name), position, event))
                stack.callback(setattr, owner, name, original)
            _active.append(self)
            stack.callback(_active.pop)
            stack.callback(self._outside.clear)
            yield

    def found(self, output_dir: Path, source: Path, named: object = (), apart_from: Iterable[Path] = ()) -> Reads:
        """Hashes what the function in `source` has read, beside that file. One that has changed since gets None.

        A native library opens files unseen, so those count too whose names are in the code or among the `named`.
        """
        unwanted = {*self._written, *self._of_callers, *(path.absolute() for path in apart_from)}
        opened = self._read.keys() - unwanted
        modules, imported = _with_imports({source.absolute(), *(path for path in opened if path.suffix == ".py")})
        in_code = (text for module in modules for text in read_once(_words_in, module)[0])
        texts = [*_texts_in(named), *(text for text in in_code if not _is_a_result(text, output_dir))]
        files = {Path(text).absolute() for text in texts if os.path.isfile(text)} - unwanted  # noqa: PTH113
        files = {*files, *opened, *modules} - {source.absolute()}
        # A file that is looked for and then written is a cache, which the next run would read.
        files |= {
            path
            for path, flags in self._written.items()
            if reads.PRESENCE + os.path.relpath(path) in self._names and not flags & os.O_APPEND
        }
        files = {path for path in files if not is_installed(path) and not _is_within(path, _OF_THE_KERNEL)}
        packages = self._packages | set(filter(None, map(_package_of, imported)))

        names = {*self._names, *map(os.path.relpath, files)}
        names |= {reads.PACKAGE + (x.name if reads.find_package(x.name) == x else str(x)) for x in packages}
        changed = {os.path.relpath(x) for x in files if x.exists() and self._read.get(x, _time_of(x)) != _time_of(x)}
        return {
            name: None if name in changed else reads.state_of(name, digests_in(output_dir)) for name in sorted(names)
        }

    def note(self, event: str, subject: Any, flags: int) -> None:
        """Takes the opening, the listing or the looking for a path, or the reading of a variable."""
        if (thread := threading.get_ident()) in self._ignored or not isinstance(subject, str | bytes | os.PathLike):
            return
        self._ignored.add(thread)
        try:
            self._note(event, os.fsdecode(subject), flags, list(self._callers()))
        finally:
            self._ignored.discard(thread)

    def _note(self, event: str, name: str, flags: int, callers: list[int]) -> None:
        nearest = next((each for each in callers if each != _PYTHON), _US)
        # What a package reads counts only if the user's code led there, and not by way of ortsweep or torch.
        leading = next((each for each in callers if each in (_USER, _US)), _US)
        if event == "variable":
            if leading == _USER and not _OF_THE_SESSION.fullmatch(name):
                self._note_variable(name)
            return
        path = Path(os.path.abspath(name))  # noqa: PTH100 (resolving would miss a link that is changed)
        if is_installed(path):
            if event == "open" and leading == _USER and (package := _package_of(path)):
                self._packages.update([package] * (nearest == _USER or package.suffix != ".dist-info"))
        elif event != "open":
            is_meant = nearest == _USER or (nearest == _PACKAGE and leading == _USER and not _is_of_libraries(path))
            if is_meant and not _is_within(path, _OF_THE_KERNEL):
                self._names.add((reads.PRESENCE if event == "stat" else reads.LISTING) + os.path.relpath(path))
        elif flags & _WRITING:
            self._written[path] = flags
        elif nearest == _USER or not _is_of_libraries(path) or _is_cached_for_user(path, callers):
            is_missed_by_user = _USER in callers and not path.exists()
            if path.is_file() or is_missed_by_user:
                self._read.setdefault(path, _time_of(path))

    def _note_variable(self, name: str) -> None:
        self._names.add(variable := reads.VARIABLE + name)
        if reads.state_of(variable, Digests(Path())) != (digest_of(os.environ[name]) if name in os.environ else None):
            self._names.add(reads.SETUP)

    def _callers(self) -> Iterator[int]:
        """Whose code led to the event, from the innermost frame to that of the `with` block."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame in self._outside:
                return
            yield _owner_of(frame.f_code.co_filename)


@functools.cache
def _owner_of(file: str) -> int:
    path = Path(file).absolute()
    if file.startswith("<frozen importlib") or file == importing.__file__:
        return _IMPORTING
    if file.startswith("<") or file == __file__:
        return _PYTHON
    if _package_of(path):
        return _PACKAGE
    if not is_installed(path):
        return _USER
    return _PYTHON if path.is_relative_to(STANDARD_LIBRARY) and PACKAGE_FOLDERS.isdisjoint(path.parts) else _US


def _package_of(file: Path) -> Path | None:
    """The top-level file or folder of the installed package that holds the file, unless that is one of ours."""
    top = next((each for each in (file, *file.parents) if each.parent.name in PACKAGE_FOLDERS), None)
    return top if top and top.name not in (*_OUR_PACKAGES, "__pycache__") else None


def _is_within(path: Path, folders: Iterable[str]) -> bool:
    return any(map(path.is_relative_to, folders)) and not path.is_relative_to(Path.cwd())


def _is_a_result(text: str, output_dir: Path) -> bool:
    """The same file may hold code that uses the winner."""
    return os.path.abspath(text).startswith(tuple(str(output_dir.absolute() / x) for x in _RESULTS))  # noqa: PTH100


def _is_of_libraries(path: Path) -> bool:
    """Whether it lies where libraries keep their settings and caches: in the system's folders, or in hidden ones."""
    own = Path.cwd().parts
    is_hidden = any(x == ".snakemake" or (x.startswith(".") and x not in own) for x in path.parts[:-1])
    is_in_project = path.is_relative_to(Path.cwd()) and ".snakemake" not in path.parts
    return not is_in_project and (is_hidden or _is_within(path, (*_OF_THE_KERNEL, *_OF_THE_SYSTEM)))


def _is_cached_for_user(path: Path, callers: list[int]) -> bool:
    """As when `torch.load` is given a file in ~/.cache. The system's own files differ from node to node."""
    return (
        _USER in callers and _IMPORTING not in callers[: callers.index(_USER)] and not _is_within(path, _OF_THE_SYSTEM)
    )


def _time_of(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        return path.stat().st_ctime_ns
    return None


def _file_of(module: Any) -> Path | None:
    """Asking for the attribute would make a lazy module import all its parts."""
    name = getattr(module, "__dict__", {}).get("__file__")
    return Path(name).absolute() if isinstance(name, str) else None


def _with_imports(files: set[Path]) -> tuple[set[Path], set[Path]]:
    """Returns the user's modules among those files and below them, and all that they import.

    A module that was imported before the watch began is not opened again.
    """
    modules: set[Path] = set()
    while new := {x for x in files - modules if x.suffix == ".py" and not is_installed(x) and x.is_file()}:
        modules |= new
        names = (name for module in new for name in read_once(_words_in, module)[1])
        files = files | set(filter(None, (_file_of(sys.modules.get(name)) for name in names)))
    return modules, files


def _words_in(module: Path) -> tuple[list[str], list[str]]:
    """The texts in a module's source, and the names that it imports."""
    try:
        nodes = list(ast.walk(ast.parse(module.read_bytes())))
    except (SyntaxError, ValueError):
        return [], []
    names = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    for node in (each for each in nodes if isinstance(each, ast.ImportFrom) and not each.level):
        names += [str(node.module), *(f"{node.module}.{each.name}" for each in node.names)]
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    return texts, names


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)
    elif isinstance(value, str):
        yield value


def _announce(event: str, subject: Any, flags: int) -> None:
    for watcher in _active[-1:]:
        watcher.note(event, subject, flags)


@functools.cache
def _start_listening() -> None:
    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if _active and event == "open":
            _announce(event, arguments[0], arguments[2])
        elif _active and event in ("os.listdir", "os.scandir"):
            _announce("list", arguments[0] or ".", 0)

    sys.addaudithook(listen)


def _unannounced() -> Iterator[tuple[Any, str, int, str]]:
    """Python announces each file that it opens. These functions do not. Each comes with its argument's place."""
    import safetensors

    yield from [(os, "stat", 0, "stat"), (type(os.environ), "__getitem__", 1, "variable")]
    if torch := sys.modules.get("torch"):
        yield from [(torch.jit, "load", 0, "open"), (torch, "save", 1, "write")]
    native = safetensors.safe_open
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("safe_open") is native:
            yield module, "safe_open", 0, "open"


def _announcing(function: Callable[..., Any], position: int, event: str) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def announce_and_call(*arguments: Any, **named: Any) -> Any:
        for each in (*arguments[position : position + 1], named.get("filename"), named.get("f")):
            _announce("open" if event == "write" else event, each, os.O_WRONLY * (event == "write"))
        return function(*arguments, **named)

    return announce_and_call
