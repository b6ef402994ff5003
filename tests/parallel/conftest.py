import importlib.util
import shutil

import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other make small operations crawl."""
    original = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(original)


@pytest.fixture
def backend(request, monkeypatch):
    """A backend's name, from indirect parametrization. Skips one that cannot run here."""
    if request.param == "mpi":
        if not (importlib.util.find_spec("mpi4py") and shutil.which("mpiexec")):
            pytest.skip("needs mpi4py and mpiexec")
        monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT", "1")
        monkeypatch.setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
    if request.param == "nccl" and torch.cuda.device_count() < 3:
        pytest.skip("needs three GPUs")
    return request.param
