"""The kernels one at a time: optional inputs and outputs, alignment, conversions and long tensors."""

import itertools
import math
import mmap

import pytest
import torch

from ortsweep.optim.kernels import Scalars
from ortsweep.optim.rules import make_rule
from ortsweep.optim.table import CHUNK, TensorTable
from support.reference import ReferenceOptimizer, as_float64

from .harness import BACKENDS, NARROW, TYPES, assert_rounded, largest, load_backend, same_bits, type_names

SGD = make_rule("sgd")


@pytest.mark.parametrize("types", TYPES, ids=type_names)
@pytest.mark.parametrize("sizes", [[CHUNK + 37], [5, 0, 1, CHUNK + 37, 300]], ids=["single", "multi"])
def test_lambs_three_functions_on_separate_tensors(backend, sizes, types):
    generator = torch.Generator().manual_seed(0)

    def column(dtype, draw=torch.randn):
        return [backend.tensor(draw(size, generator=generator, dtype=torch.float64), dtype) for size in sizes]

    def by_id(name):
        return dict(enumerate(map(as_float64, columns[name])))

    columns = {"weights": column(types[0]), "gradients": column(types[1]), "directions": column(types[0])}
    columns |= {"first_moments": column(types[2]), "second_moments": column(types[2], torch.rand)}
    columns |= {"deltas": column(types[1])} | ({} if types is TYPES[-1] else {"half_weights": column(torch.float16)})
    table = TensorTable(**{name: tensors[0] if len(sizes) == 1 else tensors for name, tensors in columns.items()})
    old_weights, gradients = by_id("weights"), by_id("gradients")
    reference = ReferenceOptimizer("lamb", old_weights, decays=dict.fromkeys(old_weights, 0.1), max_norm=20.0)
    reference.m, reference.v, reference.t = by_id("first_moments"), by_id("second_moments"), 2
    scaled_norm = 4 * reference.step(gradients, 0.5, loss_scale=4.0)

    corrections = backend.tensor([1 - 0.9**3, 1 - 0.999**3])
    scalars = Scalars(backend.tensor([4], torch.float32), backend.tensor([scaled_norm]), corrections)
    rule, decays = make_rule("lamb", max_norm=20.0), backend.tensor([0.1] * len(sizes))
    sums, ratios = decays.new_full((len(sizes), 2), math.nan), torch.empty_like(decays)
    backend.kernels.lamb_direction(table, rule, scalars, decays)
    backend.kernels.lamb_reduction(table, sums)
    backend.kernels.lamb_update(table, rule, scalars, 0.5, sums, ratios)

    expected = {"weights": reference.w, "first_moments": reference.m, "second_moments": reference.v}
    expected |= {"gradients": gradients, "directions": reference.directions}
    expected["deltas"] = {tensor: reference.w[tensor] - old for tensor, old in old_weights.items()}
    for name, tensors in expected.items():
        for actual, wanted in zip(columns[name], tensors.values(), strict=True):
            assert_rounded(actual, wanted, largest(wanted) if len(wanted) else 0)
    for half, weights in zip(columns.get("half_weights", []), columns["weights"], strict=False):
        assert same_bits(half, weights.half())
    squares = [[old_weights[i].square().sum(), reference.directions[i].square().sum()] for i in range(len(sizes))]
    torch.testing.assert_close(sums.cpu(), torch.tensor(squares), rtol=32 * torch.finfo(types[0]).eps, atol=0)


@pytest.mark.parametrize("gradient_type", [torch.float32, torch.float16], ids=str)
def test_every_element_is_visited_once_at_every_alignment(backend, gradient_type):
    # Unequal offsets leave no element that is aligned in both columns.
    for offset, skew, length in itertools.product(range(8), (0, 1), (3, 8, 21)):
        weights, gradients = backend.tensor([0] * 32, torch.float32), backend.tensor(range(32), gradient_type)
        used = gradients.narrow(0, offset + skew, length)
        table, sums = TensorTable(weights=weights.narrow(0, offset, length), gradients=used), backend.tensor([math.nan])
        backend.kernels.gradient_squares(table, sums)
        backend.kernels.sgd_update(table, SGD, Scalars(), 1.0)
        assert sums.item() == used.double().square().sum().item()
        assert weights.tolist() == [0] * offset + (-used).tolist() + [0] * (32 - offset - length)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_conversions_agree_with_torch_on_every_value_and_tie(backend, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    widened = backend.tensor([0] * len(every), torch.float32)
    backend.kernels.sgd_update(TensorTable(weights=widened, gradients=every.to(backend.device)), SGD, Scalars(), -1.0)
    # The CPU kernels read float32's subnormal numbers as zero.
    tiny = torch.finfo(torch.float32).smallest_normal
    torch.testing.assert_close(widened.cpu(), every.float(), rtol=0, atol=tiny, equal_nan=True)

    ties = ((every[:-1].double() + every[1:].double()) / 2).float()
    edges = torch.tensor([65519.99, 65520, 1e10, 3.4e38, -3.4e38])
    values = torch.cat([every.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), edges])
    weights, narrowed = values.to(backend.device, copy=True), backend.tensor(torch.zeros_like(values), dtype)
    table = TensorTable(weights=weights, gradients=torch.zeros_like(weights), half_weights=narrowed)
    backend.kernels.sgd_update(table, SGD, Scalars(), 1.0)
    torch.testing.assert_close(narrowed.cpu().float(), values.to(dtype).float(), rtol=0, atol=tiny, equal_nan=True)


@pytest.mark.parametrize("name", [name for name in BACKENDS if not name.startswith("torch")])
def test_a_tensor_longer_than_32_bit_indices_reach(name, request):
    backend, length = load_backend(name), 2**31 + CHUNK + 3

    def zeros(dtype):
        if backend.device == "cuda":
            return torch.zeros(length, dtype=dtype, device="cuda")
        # Private pages take no memory until they are written.
        return torch.frombuffer(mmap.mmap(-1, length * dtype.itemsize, flags=mmap.MAP_PRIVATE), dtype=dtype)

    try:
        weights, gradients = zeros(torch.float32), zeros(torch.bfloat16)
    except (OSError, torch.OutOfMemoryError):
        pytest.skip("needs 13 GB of address space")
    gradients[2**31 - 1], gradients[2**31], gradients[-1] = 1, 2, 4
    table, sums = TensorTable(weights=weights, gradients=gradients), backend.tensor([math.nan])
    if name == "shim":
        request.getfixturevalue("shim_state").block_limit = 4
        table.chunk_sums.zero_()
    backend.kernels.gradient_squares(table, sums)
    assert sums.item() == 1 + 4 + 16


def test_cpu_kernels_flush_subnormal_moments_and_restore_the_mode():
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("only x86 needs it")
    columns = {name: torch.zeros(3) for name in ("weights", "gradients", "second_moments")}
    first_moments = torch.full((3,), 1e-40)
    table, decays = TensorTable(first_moments=first_moments, **columns), torch.zeros(1, dtype=torch.float64)
    load_backend("native-cpu").kernels.adam_update(table, make_rule("adam"), Scalars(), 0.1, decays)
    assert not first_moments.view(torch.int32).any()
    assert (torch.tensor(1e-40) * 0.5).item() > 0


def test_native_operators_refuse_arguments_that_would_corrupt_memory():
    kernels = load_backend("native-cpu").kernels
    table = TensorTable(weights=[torch.ones(3)] * 2, gradients=[torch.ones(3)] * 2)
    with pytest.raises(ValueError, match="sums must be a contiguous tensor of 2 Double on cpu, not one of 1"):
        kernels.gradient_squares(table, torch.zeros(1, dtype=torch.float64))
    with pytest.raises(ValueError, match="The table has no directions"):
        kernels.lamb_reduction(table, torch.zeros(2, 2, dtype=torch.float64))
    with pytest.raises(ValueError, match="loss_scale must be a contiguous tensor of 1 Float"):
        kernels.sgd_update(table, SGD, Scalars(loss_scale=torch.ones(1, dtype=torch.float16)), 0.1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"weights": []}, "at least one tensor"),
        ({"weights": torch.ones(4).half()}, "weights cannot be torch.float16"),
        ({"gradients": torch.ones(5)}, "gradients must match the weights"),
        ({"gradients": torch.ones(8)[::2]}, "dense and contiguous"),
        ({"gradients": torch.ones(4, device="meta")}, "on cpu"),
        ({"gradients": torch.ones(4).double()}, "gradients cannot be torch.float64 beside torch.float32"),
        ({"half_weights": torch.ones(4)}, "half_weights cannot be torch.float32"),
        ({"gradient": torch.ones(4)}, "no column 'gradient'"),
        ({"tensor_ids": [1]}, "tensor id from 0 to 0"),
    ],
)
def test_a_bad_table_is_refused(columns, message):
    with pytest.raises(ValueError, match=message):
        TensorTable(**{"weights": torch.ones(4)} | columns)
