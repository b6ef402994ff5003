"""Our attention kernels. Without a GPU, Triton's interpreter runs them in another process, which this file also is."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ortsweep.runtime.torch import triton_attention
from ortsweep.runtime.torch.operators.attention_blocks import Dropout
from ortsweep.runtime.torch.operators.elementwise import dropout_mask
from support.devices import HAS_GPU
from support.triton_targets import compiling_for
from support.workflow import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# Of the largest error beside the largest value. The interpreter's products in bfloat16 are wrong.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1.5e-3} | ({torch.bfloat16: 1.2e-2} if HAS_GPU else {})
# sm_86 and sm_89 get the code of sm_80, and have less shared memory than it has.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


class Case(NamedTuple):
    lengths: list[int]
    band: tuple[int, int] = (-1, -1)
    width: int = 16
    heads: int = 2
    groups: int = 2
    table: int | None = 160  # the dropout's length
    layout: str = "merged"


CASES = {
    "all keys": Case([0, 133, 1, 0, 32, 7, 0], width=64),
    "causal, in groups": Case([150, 20], (-1, 0), width=24, heads=4, layout="heads first"),
    "a window": Case([200, 3], (37, 0), heads=2, groups=1, table=None),
    "a window to both sides": Case([157], (2, 41), width=8, heads=1, groups=1),
    "only the right side": Case([70], (0, -1), width=80, heads=1, groups=1),
    "nothing aligned": Case([41, 6], width=7, table=43, layout="shifted"),
    "the widest": Case([35, 2], (-1, 0), width=256, heads=2, groups=1),
}


def operands(case, dtype, device="cpu"):
    """The result's gradient, and the arguments of `forward`."""
    generator = torch.Generator().manual_seed(0)
    counts = [case.heads, case.heads, case.groups, case.groups]
    merged = torch.randn(sum(case.lengths), sum(counts), case.width + 1, generator=generator).to(device, dtype)
    merged = merged[..., 1:] if case.layout == "shifted" else merged[..., 1:].contiguous()
    if case.layout == "heads first":
        merged = merged.transpose(0, 1).contiguous().transpose(0, 1)
    gradient, query, key, value = merged.split(counts, 1)
    starts = torch.tensor([0, *case.lengths]).cumsum(0).to(device, torch.int32)
    dropout = None
    if case.table:
        sizes = [case.heads, case.table, case.table], [max(len(case.lengths) - 3, 2)]
        odd = [torch.randint(-(2**31), 2**31, size, generator=generator, dtype=torch.int32) | 1 for size in sizes]
        dropout = Dropout(odd[0].to(device), odd[1].to(device), 2**30, 4 / 3)
    return gradient, (query, key, value, starts, case.table or 1000, case.band, case.width**-0.5, dropout)


def both_passes(gradient, arguments):
    result, log_sum = triton_attention.forward(*arguments)
    return result, log_sum, *triton_attention.backward(gradient, *arguments[:3], result, log_sum, *arguments[3:])


def by_autograd(gradient, arguments):
    *tensors, starts, _, (left, right), scale, dropout = arguments
    leaves = [each.double().requires_grad_() for each in tensors]
    heads, results, log_sums = gradient.shape[1], [], []
    whole = [each.repeat_interleave(heads // each.shape[1], 1).transpose(0, 1) for each in leaves]
    lengths = starts.diff().tolist()
    for text, (query, key, value) in enumerate(zip(*(each.split(lengths, 1) for each in whole), strict=True)):
        length = lengths[text]
        is_seen = torch.ones(length, length, dtype=torch.bool)
        is_seen = is_seen.triu(-left if left >= 0 else -length).tril(right if right >= 0 else length)
        scores = (query @ key.mT * scale).masked_fill(~is_seen, -torch.inf)
        weights = scores.softmax(-1)
        if dropout:
            own_key = dropout.keys[min(text, len(dropout.keys) - 1)]
            kept = dropout_mask(dropout.elements[:, :length, :length], own_key, dropout.threshold)
            weights = weights * kept * dropout.factor
        results.append(weights @ value)
        log_sums.append(scores.logsumexp(-1))
    result = torch.cat(results, 1).transpose(0, 1)
    return result, torch.cat(log_sums, 1), *torch.autograd.grad(result, leaves, gradient.double())


def run_all(device):
    return {(name, dtype): both_passes(*operands(CASES[name], dtype, device)) for name in CASES for dtype in TOLERANCES}


@pytest.fixture(scope="module")
def computed(tmp_path_factory):
    if HAS_GPU:
        return run_all("cuda")
    file = tmp_path_factory.mktemp("interpreted") / "results.pt"
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": f"{ROOT}/src{os.pathsep}{ROOT}/tests"}
    subprocess.run([sys.executable, __file__, file], env=environment, check=True)
    return torch.load(file)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_those_of_autograd_in_float64(computed, name, dtype):
    expected = by_autograd(*operands(CASES[name], dtype))
    for number, (found, right) in enumerate(zip(computed[name, dtype], expected, strict=True)):
        own_type = torch.float32 if number == 1 else dtype
        assert found.is_contiguous()
        assert (found.dtype, found.shape) == (own_type, right.shape)
        assert (found.cpu() - right).abs().max() <= TOLERANCES[own_type] * right.abs().max(), number


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_cuda_graph_replays_the_same_bits_for_other_texts():
    case = Case([500, 0, 300, 224], (-1, 0), width=64, heads=8, table=512)
    gradient, arguments = operands(case, torch.bfloat16, "cuda")
    both_passes(gradient, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = both_passes(gradient, arguments)
    arguments[3].copy_(torch.tensor([0, 1, 513, 700, 1024]))
    graph.replay()
    assert all(map(torch.equal, replayed, both_passes(gradient, arguments)))


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize(("size", "width"), triton_attention._TILINGS)
def test_every_tiling_compiles_and_fits_with_vector_loads_and_no_atomics(capability, size, width):
    with compiling_for(capability) as kernels:
        both_passes(*operands(Case([99], width=width, heads=4), torch.bfloat16 if size == 2 else torch.float32))
    assert len(kernels) == 3
    for kernel in kernels:
        code = kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES[capability]
        assert not re.search(r"\s(atom|red)\.", code)
        assert ("inputPrecision = tf32x3" in kernel.asm["ttir"]) == (size == 4)
        assert_loads_are_widest(kernel)


def assert_loads_are_widest(kernel):
    """Each thread takes 16 bytes of a block at a time, or its whole share of a smaller one."""
    code, threads = kernel.asm["ttgir"], 32 * kernel.metadata.num_warps
    layouts = re.findall(r"(#blocked\d*) = .*sizePerThread = \[(\d+), (\d+)\]", code)
    at_a_time = {name: int(rows) * int(columns) for name, rows, columns in layouts}
    loads = re.findall(r"(?:tt\.load|async_copy\w+) .*tensor<(\d+)x(\d+)x!tt\.ptr<\D+(\d+)>, (#blocked\d*)>", code)
    assert len(loads) >= 4
    for rows, columns, bits, layout in loads:
        assert at_a_time[layout] == min(128 // int(bits), int(rows) * int(columns) // threads)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "table"), [(torch.bfloat16, 160), (torch.float16, None)])
def test_other_sizes_strides_and_bands_compile_nothing_new(dtype, table):
    first = Case([100, 28], width=64, heads=4, table=table)
    others = [
        first._replace(lengths=[1], band=(1, 0)),
        first._replace(lengths=[3] * 17, layout="heads first", table=table and 37),
        first._replace(layout="shifted"),
    ]
    with compiling_for(90) as kernels:
        for case in [first, *others]:
            both_passes(*operands(case, dtype))
    assert len(kernels) == 12
    assert len(set(kernels)) == 3


@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch would ask the driver")
def test_fake_cuda_tensors_pass_through_two_operators_without_a_launch():
    called = []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.append(str(function))
            return function(*args, **(kwargs or {}))

    with FakeTensorMode(), compiling_for(90) as kernels:
        query, key = (torch.empty(9, heads, 8, device="cuda", dtype=torch.bfloat16) for heads in (4, 2))
        starts, elements = (torch.empty(size, device="cuda", dtype=torch.int32) for size in ([3], [4, 9, 9]))
        with Calls():
            results = both_passes(query, (query, key, key, starts, 9, (-1, 0), 1.0, Dropout(elements, starts, 0, 2.0)))
    assert [name for name in called if not name.startswith("prim.")] == [
        "ortsweep.attention_forward.default",
        "ortsweep.attention_backward.default",
    ]
    assert [each.shape for each in results] == [query.shape, (4, 9), query.shape, key.shape, key.shape]
    assert all(each.is_cuda for each in results)
    assert kernels == []


@pytest.mark.parametrize(
    ("case", "dtype", "longest", "message"),
    [
        (Case([4]), torch.float64, 4, "16 or 32 bits"),
        (Case([4], width=257), torch.float32, 4, "at most 256"),
        (Case([4], heads=3), torch.float32, 4, "equal groups"),
        (Case([4], table=4), torch.float32, 5, "does not cover 2 heads of 5 tokens"),
    ],
)
def test_what_the_kernels_cannot_take_is_refused(case, dtype, longest, message):
    _, arguments = operands(case, dtype)
    with pytest.raises(ValueError, match=message):
        triton_attention.forward(*arguments[:4], longest, *arguments[5:])


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN, so that an unwritten row shows
    torch.save(run_all("cpu"), sys.argv[1])
