"""Hashes of files' contents. A large file is read again only after it was written, moved or touched."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ortsweep.files import sha256_of

_QUICKER_TO_READ = 1 << 16  # bytes of a single file
_SECOND = 10**9
_CLOCK_TICK = _SECOND // 50


@dataclass(frozen=True)
class Digests:
    """Hashes files, and remembers in `folder` each hash with the state of its files. The folder may be deleted."""

    folder: Path

    def of_content(self, *paths: Path) -> str:
        """Returns the SHA-256 of the files' contents, joined in that order."""
        return self._of_content(paths, list(map(os.stat, paths)))

    def of_files(self, paths: Sequence[Path], base: Path | None = None) -> str:
        """Hashes the files' contents and their names. With `base`, the names start at that folder."""
        states = list(map(os.stat, paths))
        names = [path.relative_to(base) for path in paths] if base else paths
        listing = [(str(name), state.st_size) for name, state in zip(names, states, strict=True)]
        return _of_value((listing, self._of_content(paths, states)))

    def of_path(self, path: Path) -> str | None:
        """Hashes a file, or the visible files below a folder. Returns None if there is neither."""
        if path.is_dir():
            return self.of_files(sorted(files_below(path)), path)
        return self.of_content(path) if path.is_file() else None

    def remembered(self, paths: Sequence[Path], compute: Callable[[], str]) -> str:
        """Returns the line of text that `compute` makes of these files. A folder serves one such function."""
        return self._remembered(paths, list(map(os.stat, paths)), compute)

    def _of_content(self, paths: Sequence[Path], states: list[os.stat_result]) -> str:
        return self._remembered(paths, states, lambda: sha256_of(*paths))

    def _remembered(self, paths: Sequence[Path], states: list[os.stat_result], compute: Callable[[], str]) -> str:
        if len(paths) <= 1 and sum(state.st_size for state in states) < _QUICKER_TO_READ:
            return compute()
        # Each new link to a file changes its state, so its names share one entry.
        is_linked = len(paths) == 1 and states[0].st_nlink > 1
        entry = self.folder / _of_value(states[0].st_ino if is_linked else list(map(str, paths)))[:32]
        # No program can set the inode's change time back, as `cp -p` and rsync do with the modification time.
        signature = _of_value([(x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in states])
        with suppress(OSError, ValueError):
            known_signature, digest, _ = entry.read_text().split("\n")
            if known_signature == signature:
                return digest
        _await_next_tick(max(state.st_ctime_ns for state in states))
        digest = compute()
        with suppress(OSError):  # the results may be read-only
            self.folder.mkdir(parents=True, exist_ok=True)
            entry.write_text(f"{signature}\n{digest}\n")
        return digest


def files_below(folder: Path) -> Iterator[Path]:
    """Yields the visible files, in no order."""
    for each in folder.glob("[!.]*"):
        if each.is_file():
            yield each
        elif each.is_dir() and not each.is_symlink() and each.name != "__pycache__":
            yield from files_below(each)


def _await_next_tick(changed: int) -> None:
    """A second write within one tick of the file system's clock would leave the file's state as it is."""
    tick = _CLOCK_TICK if changed % _SECOND else 2 * _SECOND
    time.sleep(max(0, min(tick, changed + tick - time.time_ns())) / _SECOND)


def _of_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
