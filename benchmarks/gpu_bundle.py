"""Packs this checkout, with the packages that it needs, for a machine with a GPU but without a network.

That machine needs Python 3.12, nvcc, make and the packages in EXPECTED. Run this in the project's environment.
"""

import argparse
import lzma
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
NAME, MOST_MB = "ortsweep-gpu", 60
# They are large, or come with torch. What they need is expected too.
EXPECTED = {"torch", "triton", "numpy", "scipy", "pandas", "pyarrow", "scikit-learn", "pillow", "tensorboard"}
EXPECTED |= {"onnx", "onnxscript", "ml-dtypes", "protobuf", "sympy", "safetensors", "tokenizers", "sentencepiece"}
EXPECTED |= {"hf-xet", "regex", "psutil", "pyyaml", "markupsafe", "ninja", "setuptools", "pytest", "pytest-xdist"}
_RIVALS, _NOT_INSTALLED = ["peft", "bitsandbytes", "sentence-transformers"], ["liger-kernel"]
_UNUSED = ["bin", *(f"pulp/solverdir/cbc/{each}" for each in ("osx", "win", "linux/arm64", "linux/i32"))]
_RUN = """#!/bin/sh
# Runs a command in the checkout, with the packages beside it: run make test-gpu
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$here/project/src:$here/packages" HF_HUB_OFFLINE=1
unset PYTHONDONTWRITEBYTECODE  # or every process would compile all that it imports
cd "$here/project" && exec "$@"
"""


def needed(requirements: Iterable[str]) -> set[str]:
    """Returns those packages and all that they need, apart from the expected ones."""
    waiting, seen = [Requirement(each) for each in requirements], set[tuple[str, str]]()
    while waiting:
        name = canonicalize_name((requirement := waiting.pop()).name)
        for extra in ("", *requirement.extras) if name not in EXPECTED else ():
            if (name, extra) not in seen:
                seen.add((name, extra))
                own = map(Requirement, metadata.requires(name) or ())
                waiting += [each for each in own if not each.marker or each.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def packages() -> set[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return needed([*project["dependencies"], *project["optional-dependencies"]["huggingface"], *_RIVALS])


def copy(files: Iterable[Path], source: Path, target: Path) -> None:
    for file in (each for each in files if (source / each).is_file() and not {"..", "__pycache__"} & {*each.parts}):
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / file, target / file)


def gather_packages(folder: Path, cuda: str) -> None:
    """Those in plain Python come from this environment, since some have no wheel."""
    fetched = [*_NOT_INSTALLED]
    for name in sorted(packages() | needed(["trl"])):  # whose dependencies only the benchmarks install
        if "-none-any" in (installed := metadata.distribution(name)).read_text("WHEEL"):
            copy(map(Path, installed.files), Path(installed.locate_file("")), folder)
        else:
            fetched.append(name)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
    pip += ["--constraint", ROOT / "envs/constraints.txt", "--only-binary=:all:", "--python-version=3.12"]
    pip += [f"--platform=manylinux{each}_x86_64" for each in ("1", "2014", *(f"_2_{n}" for n in range(17, 29)))]
    subprocess.run([*pip, *fetched], check=True)
    for name in _UNUSED:
        shutil.rmtree(folder / name)
    libraries = {each.stem.partition("_")[2]: each for each in folder.glob("bitsandbytes/libbitsandbytes_*.so")}
    if (wanted := f"cuda{cuda.replace('.', '')}") not in libraries:
        sys.exit(f"bitsandbytes has no library for CUDA {cuda}. It has {', '.join(sorted(libraries))}.")
    for name in libraries.keys() - {wanted, "cpu"}:
        libraries[name].unlink()


def gather_project(folder: Path) -> None:
    git = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(git, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    copy(map(Path, listed.split("\0")), ROOT, folder)


def pack(archive: Path, cuda: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, NAME)).mkdir()
        gather_packages(folder / "packages", cuda)
        gather_project(folder / "project")
        (folder / "run").write_text(_RUN)
        (folder / "run").chmod(0o755)
        archive.parent.mkdir(parents=True, exist_ok=True)
        filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6}]  # most of it is machine code
        with lzma.open(archive, "wb", filters=filters) as stream, tarfile.open(fileobj=stream, mode="w|") as tar:
            tar.add(folder, NAME)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / f"build/{NAME}.tar.xz")
    parser.add_argument("--cuda", default="13.0", help="the version that the other machine's torch was built for")
    arguments = parser.parse_args()
    pack(arguments.output, arguments.cuda)
    megabytes = arguments.output.stat().st_size / 1e6
    print(f"{arguments.output} has {megabytes:.1f} MB. Copy it, and run there:")
    print(f"    tar xf {arguments.output.name} && {NAME}/run make bench-gpu")
    if megabytes > MOST_MB:
        sys.exit(f"It should have at most {MOST_MB} MB.")


if __name__ == "__main__":
    main()
