"""Decides what a user's function depends on, from the files, folders and variables that it touches."""

import ast
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ortsweep.files import read_once
from ortsweep.importing import is_installed
from ortsweep.store import reads
from ortsweep.store.listening import Code, Event, listening, package_of
from ortsweep.store.paths import digests_in
from ortsweep.store.reads import Reads

_OF_THE_KERNEL, _OF_THE_SYSTEM = ("/proc", "/sys", "/dev"), ("/etc", "/usr")
# These differ between two terminals, or between two jobs, and say nothing about a model.
_OF_THE_SHELL = re.compile(
    r"_|SHLVL|(OLD)?PWD|PATH|HOME|USER|LOGNAME|SHELL|HOSTNAME|DISPLAY|COLUMNS|LINES|LANG(UAGE)?|T(E?MP|MPDIR)|PS1|STY"
    r"|(LC_|SSH_|TERM|TMUX|XDG_|DBUS_|PYTHON|VIRTUAL_ENV|CONDA|LD_|KMP_|SLURM|SNAKEMAKE|ORTSWEEP_|CUDA_VISIBLE).*"
    r"|.*(_THREADS|COLOR|_PROXY|_proxy)"
)
_RESULTS = ("best", "trials", "summary.csv", "report.html")


class Watcher:
    """Collects all that is read within its `watching` blocks."""

    def __init__(self) -> None:
        self._read: dict[Path, int | None] = {}  # when each file had last changed, at its first reading
        self._written: set[Path] = set()
        self._caches: set[Path] = set()  # written after the user's code had missed them, so the next run reads them
        self._missed: set[Path] = set()
        self._asked_about: set[tuple[str, Path]] = set()  # with the prefix for a listing or for a presence
        self._given_as_relative: set[Path] = set()
        self._packages: set[Path] = set()
        self._variables: set[str] = set()
        self._own_variables: set[str] = set()  # which the code has set
        self._copied: set[str] = set()  # along with the whole environment
        self._to_be_copied: set[str] = set()
        self._of_callers: set[Path] = set()  # their source, which torch's tracer reads
        self._began = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._began = time.time_ns()
        with listening(self._note) as of_callers:
            self._of_callers |= of_callers
            yield

    def found(self, output_dir: Path, source: Path, named: object = (), apart_from: Iterable[Path] = ()) -> Reads:
        """Hashes what the function in `source` has read, beside that file. One that has changed since gets None.

        A native library opens files unseen, so those count too whose names are in the code or among the `named`.
        Such a file is `WRITTEN` if it turns out to be the function's output.
        """
        unwanted = {*self._of_callers, *(path.absolute() for path in apart_from), source.absolute()}
        opened = self._read.keys() - unwanted - self._written
        modules, imported = _with_imports({source.absolute(), *(path for path in opened if path.suffix == ".py")})
        texts = {text for module in modules for text in read_once(_words_in, module)[0]}
        mentioned = {*_texts_in(named), *(text for text in texts if not _is_a_result(text, output_dir))}
        mentions = {self._path_of(text) for text in mentioned if os.path.isfile(text)} | self._caches  # noqa: PTH113
        files = (opened | modules) - {source.absolute()}

        def name_of(path: Path) -> str:
            """A copy of the project checks its own files, and a project that has moved finds the others."""
            is_beside_source = not source.is_absolute() and path.is_relative_to(source.resolve().parent)
            is_near = is_beside_source or path in self._given_as_relative or path.is_relative_to(Path.cwd())
            return os.path.relpath(path) if is_near else str(path)

        names = {name_of(path) for path in files if _may_be_the_users(path)}
        names |= {reads.MENTION + name_of(path) for path in mentions - files - unwanted if _may_be_the_users(path)}
        names |= {kind + name_of(x) for kind, x in self._asked_about if self._written.isdisjoint([x, *x.parents])}
        packages = self._packages | set(filter(None, map(package_of, imported)))
        names |= {reads.PACKAGE + (x.name if reads.find_package(x.name) == x else str(x)) for x in packages}
        names |= self._variables | {reads.VARIABLE + name for name in self._copied & texts}
        found = {name: reads.state_of(name, digests_in(output_dir)) for name in sorted(names)}
        changed = (name_of(x) for x in opened if x.exists() and self._read[x] != _time_of(x))
        outputs = (x for x in mentions - self._caches if x in self._written or (_time_of(x) or 0) > self._began)
        others = dict.fromkeys(changed) | {reads.MENTION + name_of(path): reads.WRITTEN for path in outputs}
        return found | {name: state for name, state in others.items() if name in found}

    def _path_of(self, name: str) -> Path:
        path = Path(os.path.abspath(name))  # noqa: PTH100 (resolving would miss a link that is changed)
        if not Path(name).is_absolute():
            self._given_as_relative.add(path)
        return path

    def _note(self, event: Event, name: str, callers: list[Code]) -> None:
        # What a package touches counts only if the user's code led there, and not by way of ortsweep or torch.
        is_for_user = next((each for each in callers if each in (Code.USER, Code.OURS)), None) == Code.USER
        is_by_user = callers[:1] == [Code.USER]
        if event in (Event.GET_VARIABLE, Event.SET_VARIABLE, Event.ALL_VARIABLES):
            if is_for_user and not _OF_THE_SHELL.fullmatch(name):
                self._note_variable(event, name, is_by_user)
        elif is_installed(path := self._path_of(name)):
            if event == Event.READ and is_for_user and (package := package_of(path)):
                is_asked_for = next(each for each in callers if each != Code.IMPORTING) == Code.USER
                self._packages.update([package] * (is_asked_for or package.suffix != ".dist-info"))
        elif event in (Event.WRITE, Event.APPEND):
            if not path.is_dir():  # one that is there is not being made
                self._written.add(path)
            (self._caches.add if event == Event.WRITE and path in self._missed else self._caches.discard)(path)
        elif event == Event.READ:
            is_meant = is_by_user or not _is_of_libraries(path) or _is_cached_for_user(path, callers)
            if is_meant and (path.is_file() or (Code.USER in callers and not path.exists())):
                self._read.setdefault(path, _time_of(path))
        elif is_by_user or (is_for_user and callers[0] == Code.PACKAGE and not _is_searched_by_libraries(path)):
            if _may_be_the_users(path):
                self._asked_about.add((reads.LISTING if event == Event.LIST else reads.PRESENCE, path))
            (self._missed.add if is_by_user and not path.exists() else self._missed.discard)(path)

    def _note_variable(self, event: Event, name: str, is_by_user: bool) -> None:
        if event == Event.ALL_VARIABLES:
            self._to_be_copied = set(os.environ)
        elif event == Event.SET_VARIABLE:
            self._own_variables.add(name)
        elif name in self._to_be_copied:
            self._to_be_copied.remove(name)
            self._copied.add(name)
        elif name not in self._own_variables:
            self._variables.add(reads.VARIABLE + name)
            self._variables.update([reads.SETUP] * (is_by_user and reads.is_set_for_this_job(name)))


def _may_be_the_users(path: Path) -> bool:
    return not is_installed(path) and not _is_within(path, _OF_THE_KERNEL)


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


def _is_searched_by_libraries(path: Path) -> bool:
    return _is_of_libraries(path) or path in (Path(each).absolute() for each in sys.path)


def _is_cached_for_user(path: Path, callers: list[Code]) -> bool:
    """As when `torch.load` is given a file in ~/.cache. The system's own files differ from node to node."""
    is_for_user = Code.USER in callers and Code.IMPORTING not in callers[: callers.index(Code.USER)]
    return is_for_user and not _is_within(path, _OF_THE_SYSTEM)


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
