"""Compiles a library of torch operators once, into a cache that concurrent and killed builds cannot damage."""

import contextlib
import hashlib
import logging
import os
import platform
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

logger = logging.getLogger(__name__)

SOURCE_DIR = Path(__file__).parent / "csrc"


class BuildError(RuntimeError):
    pass


@dataclass(frozen=True)
class Library:
    """`ops.cpp` and one device's code. Its operators appear under `torch.ops.<name>`."""

    name: str
    device_type: str
    device_source: Path
    compiler_flags: tuple[str, ...] = ()
    linker_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    target: str = ""
    """Whatever else decides the machine code, for the cache key."""

    @property
    def path(self) -> Path:
        flags = self.compiler_flags, self.linker_flags, self.nvcc_flags
        machine = sys.platform, platform.machine(), self.target
        digest = hashlib.sha256(repr((flags, machine, torch.__version__, torch.version.git_version)).encode())
        sources = {*SOURCE_DIR.iterdir(), *self.device_source.parent.iterdir(), Path(__file__)}
        for source in sorted(filter(Path.is_file, sources), key=lambda source: source.name):
            digest.update(source.read_bytes())
        return cache_dir() / f"{self.name}-{digest.hexdigest()[:16]}" / f"{self.name}.so"


def cache_dir() -> Path:
    if chosen := os.environ.get("ORTSWEEP_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ortsweep"


def load(library: Library) -> Any:
    """The library's operators. Builds it unless the cache has it."""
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
    from filelock import FileLock

    compiler = os.environ.get("CXX", "c++")
    if not shutil.which(compiler.partition(" ")[0]):
        raise BuildError(f"the C++ compiler '{compiler}' was not found. Install g++, or name a compiler in CXX.")
    path.parent.mkdir(parents=True, exist_ok=True)
    # The system releases this lock when its holder dies. torch's own lock file would stay, so each attempt gets a
    # new folder, and only a finished library ever has the final name.
    with FileLock(path.parent / "lock"):
        if _try_loading(path):
            return
        for abandoned in path.parent.glob("attempt-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        logger.info("Compiling %s into %s", library.name, path.parent)
        with tempfile.TemporaryDirectory(prefix="attempt-", dir=path.parent, ignore_cleanup_errors=True) as attempt:
            try:
                built = _compile(library, Path(attempt))
            except Exception as error:  # torch and setuptools report a failed build with many types
                log = path.parent / "build.log"
                log.write_text(f"{error}\n")
                raise BuildError(f"the build failed; see {log}.") from error
            with built.open("rb") as file:
                os.fsync(file.fileno())
            built.replace(path)


def _compile(library: Library, folder: Path) -> Path:
    """Builds the library in `folder`, and loads it."""
    from torch.utils import cpp_extension

    sources = [str(SOURCE_DIR / "ops.cpp"), str(library.device_source)]
    flags = [
        f"-DORTSWEEP_NAMESPACE={library.name}",
        f"-DORTSWEEP_DEVICE={library.device_type.upper()}",
        "-fvisibility=hidden",
        *library.compiler_flags,
    ]
    with _environment_scripts_on_path():
        if cpp_extension.is_ninja_available():
            cpp_extension.load(
                library.name,
                sources,
                extra_cflags=flags,
                extra_cuda_cflags=list(library.nvcc_flags),
                extra_ldflags=list(library.linker_flags),
                build_directory=str(folder),
                is_python_module=False,
            )
            return next(folder.glob("*.so"))
        return _compile_without_ninja(library, folder, sources, flags)


def _compile_without_ninja(library: Library, folder: Path, sources: list[str], flags: list[str]) -> Path:
    from setuptools import Distribution  # type: ignore[import-untyped]
    from torch.utils import cpp_extension

    make_extension = cpp_extension.CUDAExtension if library.device_type == "cuda" else cpp_extension.CppExtension
    extension = make_extension(
        library.name,
        sources,
        extra_compile_args={"cxx": [*flags, "-g0"], "nvcc": list(library.nvcc_flags)},
        extra_link_args=list(library.linker_flags),
    )
    command: Any = cpp_extension.BuildExtension(Distribution({"ext_modules": [extension]}), use_ninja=False)
    command.build_lib = command.build_temp = str(folder)
    command.ensure_finalized()
    command.run()
    built = next(folder.glob("*.so"))
    torch.ops.load_library(str(built))
    return built


@contextlib.contextmanager
def _environment_scripts_on_path() -> Iterator[None]:
    """torch looks for ninja only on PATH, where an environment that was not activated is missing."""
    original = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join([original, sysconfig.get_path("scripts")])
    try:
        yield
    finally:
        os.environ["PATH"] = original
