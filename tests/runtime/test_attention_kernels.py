"""Every kernel of attention that this machine has, against autograd in float64."""

import numpy as np
import pytest
import torch

from ortsweep.ir.attention import EVENLY, SAMPLES, UNEVENLY
from ortsweep.runtime.torch.operators import attention_blocks
from ortsweep.runtime.torch.operators.attention import attention, attention_gradient, attention_mask
from ortsweep.runtime.torch.operators.registry import DTYPES, KernelOptions

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GENERATION = torch.cuda.get_device_capability()[0] if DEVICE == "cuda" else 0
# Each product rounds its operands and its result, to 11 and to 8 bits.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
BATCH, HEADS, WIDTH = 3, 4, 16


def operands(length, groups, dtype):
    """As views of one projection, which is how a model has them."""
    torch.manual_seed(0)
    heads = torch.randn(BATCH, length, 2 * HEADS + 2 * groups, WIDTH).to(DEVICE, dtype).transpose(1, 2)
    return heads.split([HEADS, groups, groups, HEADS], 1)


def bias_for(kind, length):
    places, lengths = torch.arange(length), torch.tensor([length, length // 2, 3]).view(-1, 1, 1, 1)
    causal = places <= places[:, None]
    seen = {"none": places >= 0, "causal": causal, "keys": places < lengths}
    seen |= {"padded": causal & (places < lengths), "left": causal & (places >= length - lengths)}
    return torch.where(seen[kind], 0, torch.finfo(torch.float32).min).to(DEVICE)


def both_passes(q, k, v, dy, masks, deterministic, dropout=(None, None), **settings):
    settings |= {"scale": 0.3, "same_widths": 1, "options": KernelOptions(deterministic, GENERATION)}
    saved = attention(q, k, v, *masks, *dropout, **settings)
    return saved[0], *attention_gradient(q, k, v, *masks, *dropout, dy, *saved, **settings)


def assert_matches_autograd(found, q, k, v, dy, bias, kept=1.0):
    leaves = [each.double().requires_grad_() for each in (q, k, v)]
    keys, values = (each.repeat_interleave(HEADS // k.shape[1], 1) for each in leaves[1:])
    scores = (0.3 * leaves[0] @ keys.mT).masked_fill(bias < 0, -1e30)
    result = (scores.softmax(-1) * kept) @ values
    for actual, expected in zip(found, [result, *torch.autograd.grad(result, leaves, dy.double())], strict=True):
        assert actual.dtype == q.dtype
        assert (actual - expected).norm() < TOLERANCES[q.dtype] * expected.norm()


@pytest.fixture(params=[True, False] if DEVICE == "cuda" else [True])
def deterministic(request):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(request.param and DEVICE == "cuda")
    yield request.param
    torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("length", "groups"), [(21, 2), (64, 4), (320, 2)])
@pytest.mark.parametrize("kind", ["none", "causal", "keys", "padded", "left"])
def test_masks_and_groups(kind, length, groups, dtype, deterministic):
    inputs, bias = operands(length, groups, dtype), bias_for(kind, length)
    code = next(code for code, each in DTYPES.items() if each == dtype)
    flags = {"none": (None, None, None), "causal": ("causal", None, None)}
    masks = flags.get(kind) or attention_mask(bias, rank=4, to=code)
    found = both_passes(*inputs, masks, deterministic)
    assert_matches_autograd(found, *inputs, bias)
    if deterministic:
        assert all(map(torch.equal, found, both_passes(*inputs, masks, deterministic)))


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_dropout_in_blocks_uses_the_counter_based_masks(dtype, monkeypatch):
    monkeypatch.setitem(attention_blocks._SCORES_AT_ONCE, DEVICE, 2 * HEADS * 21 * 21)
    random = np.random.default_rng(0)
    elements, keys = (random.integers(-(2**31), 2**31, shape, np.int32) for shape in [(1, 1, HEADS * 21 * 21), BATCH])
    kept = torch.tensor(elements * keys[:, None] < 2**30).view(BATCH, HEADS, 21, 21).to(DEVICE) / 0.75
    inputs, tables = operands(21, 2, dtype), [torch.tensor(each).to(DEVICE) for each in (elements, keys)]
    found = both_passes(*inputs, ("causal", None, None), True, tables, threshold=2**30, factor=1 / 0.75)
    assert_matches_autograd(found, *inputs, bias_for("causal", 21), kept)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("absorbs", "same_widths"), [(SAMPLES, 1), (EVENLY, 1), (UNEVENLY, 1), (UNEVENLY, 0)])
def test_an_added_mask_passes_on_the_gradient_of_a_query_that_sees_no_key(absorbs, same_widths, dtype, deterministic):
    q, k, v, dy = operands(21, 2, dtype)
    bias = bias_for("left", 21).sign() * 1e9
    others = {SAMPLES: bias.narrow(2, 12, 1), UNEVENLY: bias + bias_for("causal", 21).sign() * 1e9}
    bias = others.get(absorbs, bias)
    masks = attention_mask(bias, rank=4, to=next(code for code, each in DTYPES.items() if each == dtype))
    settings = {"scale": 0.3, "same_widths": same_widths, "options": KernelOptions(deterministic, GENERATION)}
    saved = attention(q, k, v, *masks, None, None, **settings)
    found = attention_gradient(q, k, v, *masks, None, None, dy, *saved, absorbs=absorbs, **settings)

    leaves = [each.float().detach().requires_grad_() for each in (q, k, v)]  # float64 would not absorb the scores
    keys, values = (each.repeat_interleave(2, 1) for each in leaves[1:])
    result = (0.3 * leaves[0] @ keys.mT + bias).softmax(-1) @ values
    for actual, expected in zip(found, torch.autograd.grad(result, leaves, dy.float()), strict=True):
        assert (actual - expected).norm() < TOLERANCES[dtype] * expected.norm()


def test_a_bias_reaches_the_kernels_with_contiguous_rows():
    by_head_last = torch.randn(16, 16, HEADS, device=DEVICE).permute(2, 0, 1)
    assert attention_mask(by_head_last, rank=4)[0].stride(-1) == 1


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("length", [40, 64])
def test_a_kernels_own_dropout_has_one_mask_in_both_passes(length, dtype):
    """With the identity for values, the result is the weights, and shows which were kept."""
    torch.manual_seed(0)
    q, k, dy = torch.randn(3, BATCH, HEADS, length, length).to(DEVICE, dtype) / 2
    v = torch.eye(length).expand_as(k).to(DEVICE, dtype)
    found = both_passes(q, k, v, dy, (None, None, None), False, factor=1 / 0.75)
    assert (found[0] != 0).float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert_matches_autograd(found, q, k, v, dy, bias_for("none", length), (found[0] != 0) / 0.75)
