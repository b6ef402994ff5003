import ctypes

import pytest
import torch

from .harness import BACKENDS, SHIM, ShimState, load_backend


@pytest.fixture(params=BACKENDS)
def backend(request):
    return load_backend(request.param)


@pytest.fixture
def shim_state():
    load_backend("shim")
    state = ShimState.in_dll(ctypes.CDLL(str(SHIM.path)), "shim_state")
    yield state
    state.expected_stream = state.backwards = state.block_limit = 0


@pytest.fixture(autouse=True)
def set_threads():
    """Tests start on one thread: on a busy machine, threads that wait for each other make small operations crawl."""
    original = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch.set_num_threads
    torch.set_num_threads(original)
