"""Compiles a library of torch operators once, into a cache that concurrent and killed builds cannot damage."""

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
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

logger = logging.getLogger(__name__)

SOURCE_DIR = Path(__file__).parents[1] / "optim/csrc"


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
    has_torch_operators: bool = True
    """Without them, the library is `device_source` alone."""

    @property
    def source_dirs(self) -> list[str]:
        return list(dict.fromkeys([str(self.device_source.parent), str(SOURCE_DIR)]))

    @property
    def path(self) -> Path:
        flags = self.compiler_flags, self.linker_flags, self.nvcc_flags
        machine = sys.platform, platform.machine(), self.target
        digest = hashlib.sha256(repr((flags, machine, torch.__version__, torch.version.git_version)).encode())
        sources = [source for folder in self.source_dirs for source in sorted(Path(folder).glob("[a-z]*.[ch]*"))]
        for source in [*sources, Path(__file__)]:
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
        except (OSError, NotImplementedError) as error:  # the second: a file system without locks
            raise BuildError(
                f"{error}. ORTSWEEP_CACHE_DIR must name a folder that can be written and locked."
            ) from error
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
            except BuildError:
                raise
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

    if library.device_type == "cuda":
        cpp_extension.CUDA_HOME = toolkit = _find_cuda_toolkit(cpp_extension.CUDA_HOME)
        # torch brings its own CUDA runtime, which need not be the version that this nvcc links.
        library = replace(library, linker_flags=(*library.linker_flags, f"-Wl,-rpath,{toolkit}/lib64"))
    sources = [str(SOURCE_DIR / "ops.cpp")] * library.has_torch_operators + [str(library.device_source)]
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
                extra_include_paths=library.source_dirs,
                build_directory=str(folder),
                is_python_module=False,
            )
            return next(folder.glob("*.so"))
        return _compile_without_ninja(library, folder, sources, flags)


def _find_cuda_toolkit(guess: str | None) -> str:
    """torch guesses from where nvcc is on PATH, which is wrong if that is a wrapper script. nvcc itself knows."""
    if guess is None or not Path(guess, "bin/nvcc").exists():
        raise BuildError("nvcc was not found. Put it on PATH, or set CUDA_HOME.")
    if Path(guess, "include/cuda_runtime.h").exists():
        return guess
    steps = subprocess.run([f"{guess}/bin/nvcc", "--dryrun", "-c", "any.cu"], capture_output=True, text=True).stderr
    found = re.search(r"_HERE_=(.+)", steps)
    return str(Path(found[1]).parent) if found else guess


def _compile_without_ninja(library: Library, folder: Path, sources: list[str], flags: list[str]) -> Path:
    from setuptools import Distribution  # type: ignore[import-untyped]
    from torch.utils import cpp_extension

    make_extension = cpp_extension.CUDAExtension if library.device_type == "cuda" else cpp_extension.CppExtension
    extension = make_extension(
        library.name,
        sources,
        extra_compile_args={"cxx": [*flags, "-g0"], "nvcc": list(library.nvcc_flags)},
        extra_link_args=list(library.linker_flags),
        include_dirs=library.source_dirs,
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
