"""The shortcuts by which a large model is judged give what the plain way gives."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import linear

from ortsweep.adapters.judging import collect_gradients, merged_weight
from ortsweep.capture.lazy_weights import LazyWeight
from ortsweep.guard.case import _noise
from ortsweep.guard.comparison import _distances
from ortsweep.guard.module_judge import _adapter_beside
from ortsweep.ir.adapters import Adapters, adapter_of
from ortsweep.ir.stored_tensors import Stored

NAME = "layer.weight"


def stored_matrix(folder, dtype, shape):
    torch.manual_seed(0)
    save_file({NAME: (values := torch.randn(shape).to(dtype))}, folder / "model.safetensors")
    return Stored(folder / "model.safetensors", NAME), values.double()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_matrix_is_multiplied_without_being_widened_whole(tmp_path, monkeypatch, dtype):
    stored, exact = stored_matrix(tmp_path, dtype, (700, 800))  # which is two parts and a rest
    monkeypatch.setattr(LazyWeight, "now", None)
    x, gradient = torch.randn(2, 3, 800, requires_grad=True), torch.randn(2, 3, 700)
    (y := linear(x, LazyWeight.of(stored))).backward(gradient)
    torch.testing.assert_close(y.double(), x.double() @ exact.T, rtol=0, atol=2e-4)
    torch.testing.assert_close(x.grad.double(), gradient.double() @ exact, rtol=0, atol=2e-4)


USES = {
    "by its layer": lambda layer, x: layer(x),
    "by other code too": lambda layer, x: layer(x) @ layer.weight,
    "after a change": lambda layer, x: (layer.weight.data.mul_(2), layer(x))[1],
}


@pytest.mark.parametrize("use", USES)
def test_an_adapter_beside_its_layer_acts_as_if_merged(tmp_path, use):
    stored, exact = stored_matrix(tmp_path, torch.bfloat16, (6, 5))
    matrices = dict(zip(adapter_of(NAME), (torch.randn(2, 5), torch.randn(6, 2)), strict=True))
    case = SimpleNamespace(
        program=SimpleNamespace(
            adapters=Adapters({NAME: True}, 1.5, 0.25), trainable={name: x.shape for name, x in matrices.items()}
        ),
        weight=lambda name: (exact.float() if name == NAME else matrices[name].clone()).numpy(),
        as_stored=lambda _: stored,
    )
    module, x = torch.nn.ModuleDict({"layer": (layer := torch.nn.Linear(5, 6))}), torch.randn(3, 5)
    layer.weight = torch.nn.Parameter(LazyWeight.of(stored), requires_grad=False)
    layer.weight.read_from(lambda: merged_weight(case, NAME, training=True))
    with _adapter_beside(case, NAME, module, layer.weight, training=True) as beside:
        assert beside.keys() == matrices.keys()
        gradients = collect_gradients(case, {NAME: layer.weight}, beside)
        (output := USES[use](layer, x)).square().sum().backward()

    plain = torch.nn.Linear(5, 6).double()
    a, b = (each.double() for each in matrices.values())
    plain.weight.data, plain.bias.data = exact + 2 * b @ a, layer.bias.detach().double()
    (expected := USES[use](plain, x.double())).square().sum().backward()
    torch.testing.assert_close(output.double(), expected, rtol=1e-4, atol=1e-4)
    for found, wanted in zip(gradients.values(), (b.T @ plain.weight.grad, plain.weight.grad @ a.T), strict=True):
        np.testing.assert_allclose(found, 2 * wanted, rtol=1e-4, atol=1e-5 * wanted.norm().item())


def test_no_two_rows_of_a_large_weight_are_moved_alike():
    noise = _noise(np.random.default_rng(0), (4096, 256))
    assert len(np.unique(noise, axis=0)) == 4096
    assert noise.std() == pytest.approx(1, abs=0.02)


def test_only_the_judges_own_infinities_are_excused():
    usual, odd = np.array([1, 2], np.float32), np.array([np.inf, 5], np.float32)
    expected = {"excused": odd, "wrong": usual, "reshaped": usual, "lacking": usual, "empty": usual[:0]}
    found = {"excused": usual, "wrong": odd, "reshaped": usual[None]}
    distances = dict.fromkeys(("wrong", "reshaped", "lacking"), np.inf) | {"excused": 3, "empty": 0}
    assert _distances(expected, iter(found.items())) == distances
