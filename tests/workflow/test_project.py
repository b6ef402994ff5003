import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ortsweep.config.tasks import TASKS

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]


def versions(lines):
    return {canonicalize_name(each.name): str(each.specifier) for each in map(Requirement, lines)}


def constraints():
    return versions(line for line in (ROOT / "envs/constraints.txt").read_text().splitlines() if line[0] != "#")


def environment(name):
    return versions(yaml.safe_load((ROOT / f"envs/{name}.yaml").read_text())["dependencies"][-1]["pip"])


def test_all_that_the_makefile_installs_is_pinned():
    extras = PROJECT["optional-dependencies"].values()
    waiting = set(versions([*PROJECT["dependencies"], *(line for extra in extras for line in extra)])) - {"ortsweep"}
    needed = set()
    while waiting:
        needed.add(name := waiting.pop())
        # What torch needs depends on its build, and its CUDA build pins its own libraries.
        required = map(Requirement, [] if name == "torch" else metadata.requires(name) or [])
        applying = (each for each in required if not each.marker or each.marker.evaluate({"extra": ""}))
        waiting |= {canonicalize_name(each.name) for each in applying} - needed
    assert needed - constraints().keys() == set()


@pytest.mark.parametrize(
    ("name", "runtime"), [("cpu", "onnxruntime"), ("cuda", "onnxruntime-gpu"), ("compiler", "onnxruntime-training-cpu")]
)
def test_a_conda_environment_has_one_runtime_and_the_makefiles_versions(name, runtime):
    pinned, found = constraints(), environment(name)
    pinned["onnxruntime-gpu"] = pinned["onnxruntime"]
    assert [package for package in found if package.startswith("onnxruntime")] == [runtime]
    assert found == {package: pinned[package] for package in found}


def test_the_cpu_environment_has_all_that_a_job_needs():
    extras = PROJECT["optional-dependencies"]
    needed = versions(PROJECT["dependencies"] + extras["huggingface"] + extras["mpi"])
    assert needed.keys() - environment("cpu").keys() == {
        "onnxruntime-training-cpu",
        "snakemake",
        "snakemake-executor-plugin-slurm",
    }


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("compiler", ["jobs.compile"]),
        (
            "cuda",
            [
                "jobs.train_on_slurm",
                "training.run",
                "jobs.evaluate",
                "jobs.answer",
                *(f"tasks.{name}" for name in TASKS),
            ],
        ),
    ],
)
def test_a_lean_environment_has_what_its_rules_import(name, modules):
    absent = {"pillow": "PIL", "scikit-learn": "sklearn", "pyarrow": "pyarrow", "psutil": "psutil"}
    absent |= {"pandas": "pandas"}
    blocked = [module for package, module in absent.items() if package not in environment(name)]
    program = f"import sys; sys.modules.update(dict.fromkeys({blocked}))"
    subprocess.run([sys.executable, "-c", "; import ortsweep.".join([program, *modules])], check=True)


def test_an_unsupported_python_gets_a_clear_message(tmp_path):
    command = ["make", "-C", ROOT, "demo", f"VENV={tmp_path}/venv", "PYTHONS=false"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert "ortsweep needs Python 3.11 or 3.12" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_another_processor_gets_a_clear_message(tmp_path):
    (uname := tmp_path / "uname").write_text("#!/bin/sh\necho Linux aarch64\n")
    uname.chmod(0o755)
    command = ["make", "-C", ROOT, "demo", f"VENV={tmp_path}/venv", "PYTHONS=false"]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert "ortsweep needs Linux on x86-64, and this is Linux aarch64" in done.stderr
    assert done.returncode != 0


@pytest.mark.parametrize("name", ["torch", "transformers"])
def test_a_library_whose_private_names_are_used_ends_at_the_pinned_minor_version(name):
    allowed = versions(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["huggingface"])[name]
    major, minor, _ = constraints()[name].removeprefix("==").split(".")
    assert f"<{major}.{int(minor) + 1}" in allowed.split(",")
