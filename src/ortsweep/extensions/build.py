"""Compiles a C++ or CUDA library once, into a cache that concurrent and killed builds cannot damage."""

import contextlib
import hashlib
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ortsweep.extensions import attempts
from ortsweep.files import sync
from ortsweep.machine import cache_dir

logger = logging.getLogger(__name__)

_VECTOR_FLAGS = {
    "AVX2": ("-mavx2",),
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"),
}


class BuildError(RuntimeError):
    """A library cannot be built. The message completes a sentence that ends in "because"."""


@dataclass(frozen=True)
class Library:
    """A shared library to build. Any torch operators that it registers appear under `torch.ops.<name>`."""

    name: str
    sources: tuple[Path, ...]
    """The files to compile. All C++ and CUDA files in their folders can be included, and count for the cache key."""
    compiler_flags: tuple[str, ...] = ()
    linker_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    target: str = ""
    """Whatever else decides the machine code, for the cache key."""

    @property
    def source_dirs(self) -> list[str]:
        return list(dict.fromkeys(str(source.parent) for source in self.sources))

    @property
    def path(self) -> Path:
        """Its place in the cache, which changes with the sources, the flags, the kind of machine and torch."""
        flags = self.compiler_flags, self.linker_flags, self.nvcc_flags
        machine = sys.platform, platform.machine(), self.target
        digest = hashlib.sha256(repr((flags, machine, torch.__version__, torch.version.git_version)).encode())
        sources = [source for folder in self.source_dirs for source in sorted(Path(folder).glob("[a-z]*.[ch]*"))]
        for source in [*sources, Path(__file__)]:
            digest.update(source.read_bytes())
        return cache_dir() / f"{self.name}-{digest.hexdigest()[:16]}" / f"{self.name}.so"


def vector_flags() -> tuple[str, ...]:
    """The compiler's flags for the widest vector instructions that torch uses on this processor."""
    return _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())


def load(library: Library) -> Any:
    """Loads the library, after building it unless the cache has it, and returns `torch.ops.<name>`."""
    path = library.path
    if not _try_loading(path):
        try:
            _build_once(library, path)
        except OSError as error:
            raise BuildError(f"{error}. ORTSWEEP_CACHE_DIR must name a folder that can be written.") from error
    return getattr(torch.ops, library.name)


def _try_loading(path: Path) -> bool:
    try:
        torch.ops.load_library(str(path))
    except OSError:  # missing, or built on a node whose system libraries are newer
        return False
    return True


def _build_once(library: Library, path: Path) -> None:
    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler.partition(" ")[0]):
        raise BuildError(f"the C++ compiler '{compiler}' was not found. Install g++, or name a compiler in CXX.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with attempts.taking_turns(path.parent):
        is_there, log = path.exists(), path.with_name("build.log")
        if _try_loading(path):
            return
        failure = BuildError(f"the build failed; see {log}.")
        # So a trial's ranks fail once between them, and the next trial tries again.
        if attempts.is_newer_than_this_process(log):
            raise failure
        logger.info("Compiling %s into %s", library.name, path.parent)
        with attempts.new_folder(path.parent) as folder:
            try:
                built = _compile(library, folder)
            except BuildError:
                raise
            except Exception as error:  # torch reports a failed build with many types
                log.write_text(f"{error}\n")
                raise failure from error
            _publish(built, path, is_there)


def _publish(built: Path, path: Path, replaces: bool) -> None:
    """A library that another node has finished meanwhile stays: on NFS, replacing it would crash those who use it."""
    sync(built)
    try:
        path.hardlink_to(built)
    except OSError as error:  # some file systems have no links
        if replaces or not isinstance(error, FileExistsError):
            built.replace(path)


def _compile(library: Library, folder: Path) -> Path:
    """Builds the library in `folder`, and loads it."""
    from torch.utils import cpp_extension

    if any(source.suffix == ".cu" for source in library.sources):
        cpp_extension.CUDA_HOME = toolkit = _find_cuda_toolkit(cpp_extension.CUDA_HOME)
        # torch brings its own CUDA runtime, which need not be the version that this nvcc links.
        library = replace(library, linker_flags=(*library.linker_flags, f"-Wl,-rpath,{toolkit}/lib64"))
    with _ninja_on_path():
        cpp_extension.load(
            library.name,
            list(map(str, library.sources)),
            extra_cflags=["-fvisibility=hidden", *library.compiler_flags],
            extra_cuda_cflags=list(library.nvcc_flags),
            extra_ldflags=list(library.linker_flags),
            extra_include_paths=library.source_dirs,
            build_directory=str(folder),
            is_python_module=False,
        )
    return next(folder.glob("*.so"))


def _find_cuda_toolkit(guess: str | None) -> str:
    """torch guesses from where nvcc is on PATH, which is wrong if that is a wrapper script. nvcc itself knows."""
    if guess is None or not Path(guess, "bin/nvcc").exists():
        raise BuildError("nvcc was not found. Put it on PATH, or set CUDA_HOME.")
    if Path(guess, "include/cuda_runtime.h").exists():
        return guess
    steps = subprocess.run([f"{guess}/bin/nvcc", "--dryrun", "-c", "any.cu"], capture_output=True, text=True).stderr
    found = re.search(r"_HERE_=(.+)", steps)
    return str(Path(found[1]).parent) if found else guess


@contextlib.contextmanager
def _ninja_on_path() -> Iterator[None]:
    """torch looks for ninja only on PATH, where an environment that was not activated is missing."""
    original = os.environ.get("PATH", os.defpath)
    folders = [original, sysconfig.get_path("scripts")]
    with contextlib.suppress(ImportError):  # conda's ninja has no module
        import ninja

        folders += filter(None, [ninja.BIN_DIR])  # elsewhere after `pip install --user`
    if not shutil.which("ninja", path=(path := os.pathsep.join(folders))):
        raise BuildError("ninja was not found. Run `pip install ninja`.")
    os.environ["PATH"] = path
    try:
        yield
    finally:
        os.environ["PATH"] = original
