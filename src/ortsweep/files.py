"""Writing files so that a crash leaves the old content or the new, never a part; and hashing them."""

import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ortsweep.errors import Damaged, UserError

PARTIAL_SUFFIX = ".partial"

Result = TypeVar("Result")


def data_of(model: Path) -> Path:
    """Returns the file that holds the weights of a model that we wrote, if it is over 2 GB."""
    return model.with_name(f"{model.name}.data")


def partial_path(path: Path) -> Path:
    """Returns the hidden name under which `path` is written until it is whole."""
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary name for a file or a folder. On success it is synced and renamed to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    remove(partial)
    try:
        yield partial
        for written in [*partial.rglob("*"), partial]:
            sync(written)
        partial.replace(path)
        sync(path.parent)
    finally:
        remove(partial)


@contextmanager
def revising(folder: Path) -> Iterator[Path]:
    """Yields a copy of a folder, made of hard links, to change by renaming. On success it takes the folder's place."""
    folder = folder.resolve()
    partial, former = partial_path(folder), folder.with_name(f".{folder.name}.former")
    if former.is_dir() and not folder.exists():  # killed between the two renames below
        former.rename(folder)
    folder.mkdir(parents=True, exist_ok=True)
    remove(former)
    remove(partial)
    try:
        shutil.copytree(folder, partial, symlinks=True, copy_function=lambda old, new: link(Path(old), Path(new)))
        yield partial
        folder.rename(former)
        partial.rename(folder)
        sync(folder.parent)
    finally:
        if not folder.exists():
            former.rename(folder)
        remove(partial)
        remove(former)


def mirror(source: Path | None, destination: Path) -> None:
    """Copies a file or a folder. Where there is none, an earlier copy is removed."""
    if not (source and source.is_file()):
        remove(destination)
    if source and source.exists():
        with atomically(destination) as partial:
            shutil.copytree(source, partial) if source.is_dir() else shutil.copyfile(source, partial)


def link(source: Path, destination: Path) -> None:
    """Gives a file a second name, or copies it where the file system cannot."""
    with atomically(destination) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, partial)


def remove(path: Path) -> None:
    """Removes a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def check_writable(folder: Path, setting: str) -> None:
    """Raises UserError unless files can be made in the folder, which need not exist yet. `setting` names it."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        problem = "is read-only" if nearest.is_dir() else "is not a folder"
        raise UserError(f"{setting} cannot be written, because {nearest} {problem}. Change that, or name another.")


def sync(path: Path) -> None:
    """Waits until the file, or the entries of the folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 text atomically."""
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_record(path: Path, version: int, record: dict[str, Any]) -> None:
    """Writes a JSON object that states its format version."""
    write_text(path, json.dumps({"format_version": version, **record}, indent=2, allow_nan=False) + "\n")


def read_record(path: Path, version: int) -> dict[str, Any]:
    """Reads what `write_record` wrote, less the version."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        found = int(record.pop("format_version"))
    except (ValueError, LookupError, AttributeError, TypeError):
        raise Damaged(f"{path} is damaged. Run the sweep again, which repairs it.") from None
    if found > version:
        raise UserError(
            f"{path} has format version {found}, and this ortsweep reads up to {version}. Upgrade ortsweep."
        )
    return record


def as_text_in_spreadsheets(cell: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if re.match(r"[=@\t\r]|[-+](?![\d.]+(e[-+]?\d+)?$)", cell) else cell


def sha256_of(*paths: Path) -> str:
    """Returns the SHA-256 of the files' contents, joined in that order."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def read_once(read: Callable[..., Result], *paths: Path) -> Result:
    """Returns `read(*paths)`, and remembers it until one of the files changes. Callers must not alter the result."""
    states = ((path.absolute(), path.stat()) for path in paths)
    return _remembered(read, *((path, state.st_ino, state.st_ctime_ns, state.st_size) for path, state in states))


@functools.lru_cache(256)
def _remembered(read: Callable[..., Any], *files: tuple[Path, int, int, int]) -> Any:
    return read(*(path for path, *_ in files))
