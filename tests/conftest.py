import gc
import importlib.util
import logging
import os
import shutil
import sys

import pytest

# Most tests of the workflow count jobs in Snakemake's own account of them.
os.environ["ORTSWEEP_CONSOLE"] = "snakemake"
# Tests plant faults in the compiler, and count compilations.
os.environ["ORTSWEEP_SHARE_PROGRAMS"] = "0"


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name != "workflow")


def pytest_collection_finish():
    """Or each full collection of garbage would walk through all of torch and transformers."""
    gc.freeze()


@pytest.fixture
def workdir(tmp_path, monkeypatch, caplog):
    """An empty working directory, from which the paths in a config start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    caplog.set_level(logging.INFO, "ortsweep")
    return tmp_path


@pytest.fixture(params=["onnxruntime", "torch"])
def executor(request, monkeypatch):
    """Runs a test under each executor, in all trials that name none."""
    from support import project

    monkeypatch.setitem(project.FOR_EVERY_TRIAL, "executor", request.param)
    return request.param


@pytest.fixture
def backend(request, monkeypatch):
    """A backend's name, from indirect parametrization. Skips one that cannot run here."""
    if request.param == "mpi":
        if not (importlib.util.find_spec("mpi4py") and shutil.which("mpiexec")):
            pytest.skip("needs mpi4py and mpiexec")
        monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
        monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    if request.param == "nccl" and pytest.importorskip("torch").cuda.device_count() < 3:
        pytest.skip("needs three GPUs")
    return request.param
