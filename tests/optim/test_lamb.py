"""ortsweep.optim.Lamb, used as any torch optimizer is."""

import copy
import io
import math
import weakref

import pytest
import torch
from torch import nn

from ortsweep.optim import Lamb, lamb, lamb_tables
from ortsweep.optim.fallback import TorchKernels
from support.reference import ReferenceOptimizer

from .harness import DEVICES

pytestmark = pytest.mark.parametrize("device", DEVICES)


def make_model(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 2)).to(device)


@torch.backends.cudnn.flags(enabled=True, deterministic=True)
def backward(model, seed):
    model.zero_grad()
    inputs = torch.randn(5, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    loss = (model(inputs.to(model[0].weight.device)) - 3).square().sum()
    loss.backward()
    return loss


def assert_at_reference(params, reference):
    for name, expected in reference.weights.items():
        torch.testing.assert_close(params[name].detach().cpu().double(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_follows_the_reference_under_a_scheduler(device, memory_format):
    model = make_model(device).to(memory_format=memory_format)
    params = dict(model.named_parameters())
    optimizer = Lamb(model.parameters(), lr=0.05, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    reference = ReferenceOptimizer("lamb", params, decays=dict.fromkeys(params, 0.1))
    for update in range(20):
        backward(model, update)
        norm = reference.step({name: param.grad for name, param in params.items()}, 0.05 * 0.9**update)
        optimizer.step()
        scheduler.step()
        assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-5)
    assert_at_reference(params, reference)


def test_groups_have_their_own_settings_and_share_one_norm(device):
    torch.manual_seed(0)
    types = {"a": torch.float32, "b": torch.float64, "c": torch.float32, "d": torch.float32}
    params = {name: nn.Parameter(torch.randn(30, dtype=dtype, device=device)) for name, dtype in types.items()}
    params["c"].data *= 100
    own = {"lr": 0.3, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.2, "bias_correction": False}
    own |= {"ratio_min": 3.0, "ratio_max": 4.0, "max_norm": 2.0}
    optimizer = Lamb([{"params": [params["a"], params["b"]]}, {"params": [params["c"], params["d"]], **own}], lr=0.1)
    fields = {"alpha": 0.5, "beta": 0.6, "epsilon": 0.1, "do_bias_correction": False, "ratio_min": 3, "ratio_max": 4}
    first = ReferenceOptimizer("lamb", {name: params[name] for name in "ab"})
    second = ReferenceOptimizer("lamb", {name: params[name] for name in "cd"}, decays={"c": 0.2, "d": 0.2}, **fields)
    for _ in range(3):
        for param in params.values():
            param.grad = torch.randn_like(param)
        gradients = {name: param.grad.cpu().double() for name, param in params.items()}
        norm = torch.cat(list(gradients.values())).norm()
        first.update({name: gradients[name] / norm for name in "ab"}, 0.1)
        second.update({name: gradients[name] * 2 / norm for name in "cd"}, 0.3)
        optimizer.step()
    assert_at_reference(params, first)
    assert_at_reference(params, second)


def test_resumes_from_a_saved_state_dict_bit_for_bit(device):
    def train(model, optimizer, updates):
        for update in updates:
            optimizer.step(lambda seed=update: backward(model, seed))

    model = make_model(device)
    optimizer = Lamb(model.parameters(), lr=0.05, weight_decay=0.1, ratio_max=0.1)
    train(model, optimizer, range(3))
    saved, resumed_model = io.BytesIO(), copy.deepcopy(model)
    torch.save(optimizer.state_dict(), saved)
    resumed = Lamb(resumed_model.parameters())
    resumed.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), map_location="cpu", weights_only=True))
    train(model, optimizer, range(3, 6))
    train(resumed_model, resumed, range(3, 6))
    torch.testing.assert_close(resumed_model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert resumed.param_groups[0]["step"].item() == 6


def test_leaves_alone_what_has_no_gradient_and_skips_an_overflow(device):
    used, unused = (nn.Parameter(torch.ones(3, device=device)) for _ in range(2))
    optimizer = Lamb([{"params": [used]}, {"params": [unused]}], lr=0.5, weight_decay=0.1)
    assert optimizer.step(lambda: "loss") == "loss"
    used.grad = torch.tensor([1, math.inf, 1], device=device)
    optimizer.step()
    assert (used.tolist(), optimizer.param_groups[0]["step"].item()) == ([1, 1, 1], 0)
    used.grad = torch.ones_like(used)
    optimizer.step()
    assert (used.tolist(), unused.tolist()) == (pytest.approx([0.5] * 3), [1, 1, 1])


def test_gradients_that_share_memory_or_have_other_strides(device):
    torch.manual_seed(0)
    params = {name: nn.Parameter(torch.randn(4, 4, device=device)) for name in "abc"}
    shared = torch.randn(20, device=device)
    params["a"].grad, params["b"].grad = shared[:16].view(4, 4), shared[4:].view(4, 4)
    params["c"].grad = torch.randn(4, 4, device=device).T
    reference = ReferenceOptimizer("lamb", params, epsilon=0.1)
    reference.step({name: param.grad for name, param in params.items()}, 0.1)
    Lamb(params.values(), lr=0.1, eps=0.1).step()
    assert_at_reference(params, reference)


def test_autograd_notices_that_a_step_changed_the_weights(device):
    param = nn.Parameter(torch.ones(3, device=device))
    loss = param.square().sum()
    loss.backward(retain_graph=True)
    Lamb([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("setting", "value"), [("lr", -1), ("betas", (0.9, 1)), ("eps", -1), ("weight_decay", math.nan), ("max_norm", 0)]
)
def test_a_bad_setting_is_refused_by_name(device, setting, value):
    with pytest.raises(ValueError, match=f"{setting} must be"):
        Lamb([{"params": make_model(device).parameters(), setting: value}])


def test_unsupported_parameters_are_refused_before_anything_moves(device):
    good = nn.Parameter(torch.ones(3, device=device))
    half, sparse = nn.Parameter(good.detach().half()), nn.Parameter(good.detach().clone())
    elsewhere = nn.Parameter(torch.ones(3, device="meta"))
    for param in (good, half, elsewhere):
        param.grad = torch.ones_like(param)
    sparse.grad = torch.ones_like(good).to_sparse()
    for bad, message in ((half, r"cannot be torch\.float16"), (sparse, "dense gradients"), (elsewhere, "one device")):
        with pytest.raises(ValueError, match=message):
            Lamb([{"params": [good]}, {"params": [bad]}]).step()
    assert good.tolist() == [1, 1, 1]


def stepped_twice(device):
    """An optimizer whose tables have been made and used again, and its four parameters, with new gradients."""
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(4, 4, device=device)) for _ in range(4)]
    optimizer = Lamb([{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.5}], lr=0.1, eps=0.1)
    for steps in (True, True, False):
        for param in params:
            param.grad = torch.randn_like(param)
        if steps:
            optimizer.step()
    return optimizer, params


def exchange(first, second, key):
    first[key], second[key] = second[key], first[key]


def load_other_moments(optimizer, params):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][1]["exp_avg"] += 1
    optimizer.load_state_dict(saved)


def give_states_to_other_parameters(optimizer, params):
    states = [optimizer.state.pop(param) for param in params]
    optimizer.state.update(zip(reversed(params), states, strict=True))


def add_group(optimizer, params):
    params.append(nn.Parameter(params[0].detach() + 1))
    params[-1].grad = params[0].grad + 1
    optimizer.add_param_group({"params": params[-1:]})


def narrow_a_gradient(optimizer, params):
    params[2].grad.data = params[2].grad.bfloat16()


CHANGES = {
    "nothing": lambda o, p: None,
    "loaded state": load_other_moments,
    "cleared state": lambda o, p: o.state.clear(),
    "exchanged moments": lambda o, p: exchange(o.state[p[0]], o.state[p[3]], "exp_avg"),
    "exchanged states": give_states_to_other_parameters,
    "a moment's data": lambda o, p: setattr(o.state[p[1]]["exp_avg"], "data", torch.ones_like(p[1])),
    "a transposed moment": lambda o, p: o.state[p[1]]["exp_avg"].t_(),
    "a weight's data": lambda o, p: setattr(p[1], "data", p[1].data + 1),
    "a transposed weight": lambda o, p: setattr(p[1], "data", p[1].data.T),
    "a transposed gradient": lambda o, p: p[1].grad.t_(),
    "a narrow gradient": narrow_a_gradient,
    "a shared gradient": lambda o, p: setattr(p[3], "grad", p[0].grad),
    "no gradient": lambda o, p: setattr(p[0], "grad", None),
    "another group": lambda o, p: o.param_groups[0]["params"].append(o.param_groups[1]["params"].pop(0)),
    "an added group": add_group,
    "another decay": lambda o, p: o.param_groups[0].update(weight_decay=2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_steps_after_a_change_are_those_of_plain_torch_which_keeps_no_tables(device, change, monkeypatch):
    def after_the_change():
        optimizer, params = stepped_twice(device)
        CHANGES[change](optimizer, params)
        for _ in range(2):
            optimizer.step()
            for param in params:
                if param.grad is not None:
                    param.grad.copy_(torch.randn(4, 4))
        return params, optimizer.state_dict()["state"]

    found = after_the_change()
    monkeypatch.setattr(lamb, "kernels_for", lambda device_type: TorchKernels())
    torch.testing.assert_close(found, after_the_change())


def test_tables_are_made_once_while_gradients_move_and_keep_no_tensor_alive(device, monkeypatch):
    optimizer, params = stepped_twice(device)
    monkeypatch.setattr(lamb_tables, "TensorTable", None)
    optimizer.step()
    monkeypatch.undo()
    optimizer.state.clear()
    optimizer.step()
    held = [weakref.ref(each) for param in params for each in (param.grad, *optimizer.state[param].values())]
    optimizer.zero_grad()
    optimizer.state.clear()
    assert [each() for each in held] == [None] * 12


def test_a_copied_optimizer_steps_its_own_parameters(device):
    optimizer, params = stepped_twice(device)
    before, twin = [param.detach().clone() for param in params], copy.deepcopy(optimizer)
    copies = [param for group in twin.param_groups for param in group["params"]]
    for own, param in zip(copies, params, strict=True):
        own.grad = param.grad.clone()
    twin.step()
    assert all(map(torch.equal, params, before))
    optimizer.step()
    assert all(map(torch.equal, params, copies))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda o, p: setattr(p[3], "grad", p[3].grad.to_sparse()), "dense gradients"),
        (lambda o, p: o.state[p[3]].update(exp_avg=o.state[p[3]]["exp_avg"][:2]), "does not fit"),
        (lambda o, p: o.param_groups[1]["params"].__setitem__(1, p[0]), "listed twice"),
        (lambda o, p: o.param_groups[1].update(lr=-1), "lr must be"),
    ],
)
def test_a_fault_that_comes_later_is_refused_each_time_before_anything_moves(device, fault, message):
    optimizer, params = stepped_twice(device)
    before = [param.detach().clone() for param in params]
    fault(optimizer, params)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            optimizer.step()
    assert all(map(torch.equal, params, before))
