"""Keeps equal files of initial weights on the disk once, as hard links. `weights/` has one more, named by its hash."""

from contextlib import suppress
from pathlib import Path

from ortsweep.files import link, sha256_of

SHARED_FROM_BYTES = 32 << 20  # a smaller model is simply copied
_FOLDER = "weights"


def share(file: Path, output_dir: Path) -> None:
    """Replaces the file by a link to an equal one, if the results have one. Without hard links it does nothing."""
    folder, digest = output_dir / _FOLDER, sha256_of(file)
    folder.mkdir(exist_ok=True)
    known = folder / digest
    with suppress(OSError):  # other jobs do the same at the same time
        if known.exists() and sha256_of(known) != digest:
            known.unlink()
        try:
            known.hardlink_to(file)
        except FileExistsError:
            if not known.samefile(file):
                link(known, file)
    remove_unshared(output_dir)


def remove_unshared(output_dir: Path) -> None:
    """Removes the weights that no result has any more."""
    for each in (output_dir / _FOLDER).glob("*"):
        with suppress(OSError):
            if each.stat().st_nlink == 1:
                each.unlink()
