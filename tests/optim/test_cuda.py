"""What only the CUDA kernels promise. Their results are compared with the reference through the `backend` fixture."""

import re
import shutil
import subprocess

import pytest
import torch

from ortsweep.optim import Lamb, native
from ortsweep.optim.loss_scale import LossScale
from ortsweep.optim.table import CHUNK

from .harness import NAMES, Backend, Problem, load_backend

pytestmark = pytest.mark.slow

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=["sm_80", "sm_90"])
def compiled(request, tmp_path_factory):
    """The assembler's report, and each kernel's PTX by name."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp(request.param)
    options = ["-std=c++17", *native.NVCC_FLAGS, f"-arch={request.param}", "--Werror=all-warnings", "-Xptxas=-v"]
    command = ["nvcc", *options, "--cubin", "--keep", native.SOURCE_DIR / "cuda.cu"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    entries = (folder / "cuda.ptx").read_text().split(".entry ")[1:]
    return result.stderr, {entry.partition("(")[0]: entry for entry in entries}


def test_no_kernel_spills_registers_or_uses_a_stack(compiled):
    report, kernels = compiled
    pattern = r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
    usage = {name: tuple(map(int, sizes)) for name, *sizes in re.findall(pattern, report)}
    assert kernels
    assert usage.keys() >= kernels.keys()
    assert usage == dict.fromkeys(usage, (0, 0, 0))


def test_elements_move_16_bytes_at_a_time_and_sums_use_no_atomics(compiled):
    _, kernels = compiled
    streaming = {name: code for name, code in kernels.items() if "apply_kernel" in name}
    assert len(streaming) == 7 * 3  # each rule for float32, mixed types and float64
    for name, code in streaming.items():
        wide = r"(\.global)?\.(v4\.[fbu]32|v2\.[fbu]64)"
        assert re.search(rf"\sld{wide}", code), name
        assert re.search(rf"\sst{wide}", code) or re.search("GradientSquares|LambReduction", name), name
        assert not re.search(r"\s(ld|st)(\.global)?\.v[24]\.[fbu]16", code), name
    assert not [name for name, code in kernels.items() if re.search(r"\s(atom|red)\.", code)]


@pytest.mark.parametrize(("name", "launches"), [("sgd", 4), ("adam", 4), ("lamb", 7)])
def test_launches_are_few_for_any_number_of_tensors_and_on_the_callers_stream(shim_state, name, launches):
    kernels = native.NativeKernels(load_backend("shim").kernels.operators)
    shim_state.expected_stream = 0x7F12_3456_7890
    kernels.stream = lambda device: shim_state.expected_stream
    for tensors in (1, 300):
        shim_state.launches = shim_state.launches_on_expected_stream = 0
        Problem(Backend("shim", kernels, "cpu"), name, [5] * tensors).optimizer.step(0.1)
        assert shim_state.launches == shim_state.launches_on_expected_stream == launches


@pytest.mark.parametrize("name", NAMES)
def test_results_do_not_depend_on_the_order_of_blocks_and_threads(shim_state, name):
    forwards, backwards = (Problem(load_backend("shim"), name, [3 * CHUNK + 1, 9, 700], max_norm=1) for _ in range(2))
    forwards.check_step()
    shim_state.backwards = 1
    backwards.check_step()
    assert backwards.has_state(forwards.state())


@needs_gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_step_replays_from_a_cuda_graph_bit_for_bit(name):
    """Capture fails on a wait for the device, and leaves out work that is not on the capturing stream."""
    eager, replayed = (Problem(load_backend("native-cuda"), name, [40 * CHUNK + 1, 9], max_norm=1) for _ in range(2))
    scales = LossScale(0, "cuda"), LossScale(0, "cuda")

    def step(problem, scale):
        problem.optimizer.step(0.1, scale.value)
        scale.update(problem.optimizer.grad_norm)

    step(eager, scales[0])
    step(replayed, scales[1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(replayed, scales[1])
    for _ in range(3):
        step(eager, scales[0])
        graph.replay()
    assert replayed.has_state(eager.state())


@needs_gpu
def test_lamb_never_waits_for_the_device():
    assert native.prepare("cuda") == "native"
    param = torch.nn.Parameter(torch.ones(9, device="cuda"))
    param.grad = torch.ones_like(param)
    torch.cuda.set_sync_debug_mode("error")
    try:
        Lamb([param], lr=0.5).step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert param.tolist() == pytest.approx([0.5] * 9)


@needs_gpu
def test_lamb_replays_from_a_cuda_graph_after_a_step_with_other_gradients():
    eager, replayed = (torch.nn.Parameter(torch.ones(9, device="cuda")) for _ in range(2))
    optimizers, recorded = {param: Lamb([param], lr=0.1) for param in (eager, replayed)}, torch.empty_like(eager)

    def step(param, gradient):
        param.grad = gradient
        optimizers[param].step()

    for param in optimizers:
        step(param, torch.arange(9.0, device="cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(replayed, recorded)
    for param in optimizers:
        step(param, -torch.arange(9.0, device="cuda"))
    step(eager, recorded.fill_(2).clone())
    graph.replay()
    assert torch.equal(replayed, eager)
