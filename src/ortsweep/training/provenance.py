"""What a trial's weights came from."""

import functools
import hashlib
import platform
import re
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ortsweep.config.settings import Settings
from ortsweep.files import data_of, mirror, sha256_of
from ortsweep.store import records
from ortsweep.store.attempts import attempts_of
from ortsweep.store.paths import TrialPaths

_PACKAGES = ("ortsweep", "torch", "onnx", "numpy", "safetensors", "transformers", "snakemake")
_LIBRARY = Path(__file__).parents[1]


def write_provenance(
    settings: Settings, paths: TrialPaths, hashes: dict[str, str], machine: dict[str, Any]
) -> dict[str, Any]:
    """Writes `provenance.json`, after the weights. Returns `machine` as the record has it.

    An earlier record of the same weights stays, since this run may only have copied them.
    """
    path, files = paths.folder / records.PROVENANCE, (paths.weights, data_of(paths.weights))
    hashes = hashes | {file.name: sha256_of(file) for file in files if file.exists()}
    if not records.read_if_whole(path):
        mirror(paths.kept(path), path)
    if not settings.is_perf_test and (earlier := records.read_if_whole(path)).get("hashes") == hashes:
        recorded = {"executor": "onnxruntime"} | earlier["hardware"]  # a record that names none had no other
        return {key: recorded[key] for key in machine}
    record = {
        "trial": paths.name,
        "config": settings.model_dump(),
        "working_directory": str(Path.cwd()),
        "hashes": hashes,
        "packages": _versions(),
        "code": _library() | {"project": _revision(Path())},
        "hardware": _hardware(machine["device"]) | machine,
        "slurm_jobs": list(dict.fromkeys(each.slurm_job for each in attempts_of(paths) if each.slurm_job)),
    }
    records.write(path, record)
    return machine


@functools.cache
def _library() -> dict[str, str | None]:
    """Once, since a process keeps the code that it has imported."""
    return {"ortsweep": _revision(_LIBRARY), "ortsweep_sources": _hash_of_sources()}


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "onnxruntime": sys.modules["onnxruntime"].__version__}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _revision(folder: Path) -> str | None:
    """None unless git tracks the folder: an installed package may lie within someone else's repository."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()

    with suppress(OSError, subprocess.SubprocessError):
        git("ls-files", "--error-unmatch", ".")
        return git("rev-parse", "HEAD") + "-dirty" * bool(git("status", "--porcelain", "--untracked-files=no", "."))
    return None


def _hash_of_sources() -> str:
    sources = (path for path in _LIBRARY.rglob("*") if path.suffix in (".py", ".h", ".cpp", ".cu"))
    own = sorted(path for path in sources if path.relative_to(_LIBRARY).parts[0] != "workflow")
    return hashlib.sha256(b"".join(path.read_bytes() for path in own)).hexdigest()


def _hardware(device: str) -> dict[str, Any]:
    processor = None
    with suppress(OSError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": processor[1] if processor else platform.machine(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "system": platform.platform(),
        "host": platform.node(),
    }
