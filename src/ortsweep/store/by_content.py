"""Keeps what a job made under a key for the content that it was made from, so that a job with that key need not work.

An entry is `<output_dir>/<kind>/<key's hash>-<circumstances' hash>/`. It appears by one rename, and is checked at each
use. A small one also goes into the user's cache, where other projects find it. Locks only spare work: where they
fail, two jobs make the same entry, and one of them stays.
"""

import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import shutil
import socket
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ortsweep.errors import Damaged
from ortsweep.files import atomically, link, read_record, remove, sha256_of, write_record
from ortsweep.logs import noting_warnings
from ortsweep.machine import cache_dir, locking
from ortsweep.store.paths import digests_in
from ortsweep.store.sharing import SHARED_FROM_BYTES

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RECORD, _FILES, _USERS = "entry.json", "files", "users"
_PACKAGES = ("torch", "transformers", "numpy", "onnx", "onnxruntime-training-cpu", "onnxruntime", "onnxruntime-gpu")
_ABANDONED_AFTER, _UNUSED_AFTER = 24 * 3600, 30 * 24 * 3600  # seconds
_LARGEST_IN_CACHE, _MOST_IN_CACHE = 32 << 20, 50  # bytes of an entry, and entries of a kind
SHARING_VARIABLE = "ORTSWEEP_SHARE_PROGRAMS"  # "0" leaves the user's cache out

Make = Callable[[Path], Collection[str] | None]


def obtain(
    output_dir: Path, kind: str, key: Any, destination: Path, make: Make, circumstances: Mapping[str, Any] | None = None
) -> bool:
    """Puts the files that `make` writes into an empty folder into `destination`. Returns whether they were stored ones.

    `key` and the values of `circumstances` are anything that JSON can hold. The result always depends on the key. If
    `make` finds that it also depends on some of the circumstances, such as a seed, it returns their names.
    A destination has one entry of each kind, and its other files stay. Large files are hard links, so replace them, and
    never write into them.
    """
    shelf = _Shelf(output_dir, kind, key, destination, circumstances or {})
    while True:
        with locking(shelf.folder / f".{(name := shelf.likely_name())}.lock") as is_alone:
            if name != shelf.likely_name():  # the job that held the lock has shown what the result depends on
                continue
            is_reused = any(map(shelf.take, shelf.fitting())) or shelf.take_from_cache()
            if not is_reused:
                shelf.add(make, f".{name}.{socket.gethostname()}.{0 if is_alone else os.getpid()}.making")
                shelf.add_to_cache()
        shelf.tidy()
        return is_reused


@functools.cache
def digest_of_library() -> str:
    """Hashes ortsweep's own sources, and the versions of the packages that shape a graph."""
    package, versions = Path(__file__).parents[1], {}
    for name in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    sources = (path for path in package.rglob("[!.]*") if path.suffix in (".py", ".h", ".cpp", ".yaml"))
    return _digest([sha256_of(*sorted(sources)), versions])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:20]


class _Shelf:
    """The entries of one kind, as one job sees them."""

    def __init__(
        self, output_dir: Path, kind: str, key: Any, destination: Path, circumstances: Mapping[str, Any]
    ) -> None:
        self.folder, self._destination, self._circumstances = output_dir / kind, destination, circumstances
        self._key, self._digests = _digest([key, digest_of_library()]), digests_in(output_dir)
        self._user = os.path.relpath(destination, self.folder)
        self._taken: Path | None = None
        self._cache = None if os.environ.get(SHARING_VARIABLE) == "0" else cache_dir() / "results" / kind
        for folder in (self.folder, destination):
            folder.mkdir(parents=True, exist_ok=True)

    def likely_name(self) -> str:
        """The name of the job's entry, if it depends on what the others of its key depend on."""
        return self._name({name for names in self._dependencies().values() for name in names})

    def fitting(self, folder: Path | None = None) -> list[Path]:
        """The entries that would do. The one that the destination has had comes first."""
        found = [entry for entry, names in self._dependencies(folder).items() if entry.name == self._name(names)]
        return sorted(found, key=lambda entry: not (entry / _USERS / _digest(self._user)).exists())

    def take(self, entry: Path) -> bool:
        """Delivers the entry's files if they are whole, and else discards it."""
        try:
            self._note_use(entry)
            record = read_record(entry / _RECORD, FORMAT_VERSION)
            if self._hashes(entry) != record["files"]:
                raise Damaged(str(entry))
            self._deliver(entry)
        except (FileNotFoundError, Damaged, KeyError):
            logger.info("%s is damaged, and is made again.", entry)
            self._discard(entry)
            return False
        for warning in record.get("warnings", ()):
            logger.warning("%s", warning)
        self._taken = entry
        return True

    def add(self, make: Make, temporary_name: str) -> None:
        """Makes the files, delivers them, and keeps them as an entry."""
        made, warnings = self.folder / temporary_name, list[str]()
        remove(made)
        (made / _FILES).mkdir(parents=True)
        try:
            with noting_warnings(warnings):
                depends_on = sorted(make(made / _FILES) or ())
            record = {"depends_on": depends_on, "files": self._hashes(made), "warnings": warnings}
            write_record(made / _RECORD, FORMAT_VERSION, record)
            self._note_use(made)
            self._deliver(made)
            self._taken = entry = self.folder / self._name(depends_on)
            if entry not in self._dependencies():  # its record is damaged, if it exists
                self._discard(entry)
            with suppress(OSError):  # a job on another machine was quicker
                made.rename(entry)
        finally:
            remove(made)

    def take_from_cache(self) -> bool:
        """Copies an entry that another project has made, and takes it."""
        for cached in self.fitting(self._cache) if self._cache else ():
            if _copy_entry(cached, own := self.folder / cached.name) and self.take(own):
                with suppress(OSError):
                    os.utime(cached)
                return True
            self._discard(cached)
        return False

    def add_to_cache(self) -> None:
        """Also removes what no project has taken for a long time."""
        if not (self._cache and (entry := self._taken)):
            return
        with suppress(OSError):  # the cache may be full or read-only
            if sum(each.stat().st_size for each in entry.rglob("*")) <= _LARGEST_IN_CACHE:
                _copy_entry(entry, self._cache / entry.name)
            dated = sorted((each.stat().st_mtime, each) for each in self._cache.iterdir())
            for number, (used, each) in enumerate(reversed(dated)):
                if number >= _MOST_IN_CACHE or time.time() - used > _UNUSED_AFTER:
                    self._discard(each)

    def tidy(self) -> None:
        """Removes the entries that no result uses any more, and what killed jobs left."""
        for entry in self.folder.glob("[!.]*"):
            with suppress(OSError):  # other jobs do the same at the same time
                if entry != self._taken:
                    remove(entry / _USERS / _digest(self._user))
                    if not any((self.folder / each.read_text()).exists() for each in entry.glob(f"{_USERS}/*")):
                        self._discard(entry)
        for hidden in self.folder.glob(".*"):
            with suppress(OSError):
                if time.time() - hidden.stat().st_mtime > _ABANDONED_AFTER:
                    remove(hidden)

    def _name(self, depends_on: Collection[str]) -> str:
        return f"{self._key}-{_digest({name: self._circumstances.get(name) for name in depends_on})}"

    def _dependencies(self, folder: Path | None = None) -> dict[Path, list[str]]:
        found = {}
        for entry in sorted((folder or self.folder).glob(f"{self._key}-*")):
            with suppress(OSError, Damaged, KeyError):
                found[entry] = read_record(entry / _RECORD, FORMAT_VERSION)["depends_on"]
        return found

    def _hashes(self, entry: Path) -> dict[str, str]:
        files = filter(Path.is_file, (entry / _FILES).rglob("*"))
        return {str(path.relative_to(entry)): self._digests.of_content(path) for path in files}

    def _note_use(self, entry: Path) -> None:
        (entry / _USERS).mkdir(exist_ok=True)
        (entry / _USERS / _digest(self._user)).write_text(self._user)

    def _deliver(self, entry: Path) -> None:
        for source in (entry / _FILES).iterdir():
            own = self._destination / source.name
            if source.is_dir():
                remove(own)
                with atomically(own) as partial:
                    shutil.copytree(source, partial, copy_function=lambda old, new: _pass_on(Path(old), Path(new)))
            else:
                _pass_on(source, own)

    def _discard(self, entry: Path) -> None:
        with suppress(OSError):
            remove(entry.rename(entry.with_name(f".{entry.name}.{os.getpid()}.discarded")))


def _copy_entry(entry: Path, copy: Path) -> bool:
    """Returns whether the copy is there afterwards. It has no users yet."""
    partial = copy.with_name(f".{copy.name}.{socket.gethostname()}.{os.getpid()}.copying")
    with suppress(OSError):
        shutil.copytree(entry, partial, ignore=shutil.ignore_patterns(_USERS), copy_function=shutil.copyfile)
        partial.rename(copy)
    with suppress(OSError):
        remove(partial)
    return copy.is_dir()


def _pass_on(source: Path, destination: Path) -> None:
    """Small files are copied, since Snakemake touches a job's outputs, and would touch every other name of a link."""
    if source.stat().st_size <= SHARED_FROM_BYTES:
        with atomically(destination) as partial:
            shutil.copyfile(source, partial)
    elif not (destination.exists() and destination.samefile(source)):
        link(source, destination)
