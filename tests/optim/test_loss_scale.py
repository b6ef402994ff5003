import json
import math

import pytest
import torch

from ortsweep.optim.loss_scale import LossScale, can_halve

from .harness import DEVICES


def feed(scale, norm, times=1):
    for _ in range(times):
        scale.update(torch.tensor([norm], device=scale.value.device))
    return scale.value.item()


@pytest.mark.parametrize("device", DEVICES)
def test_doubles_after_2000_finite_updates_in_a_row(device):
    scale = LossScale(0, device)
    address = scale.value.data_ptr()
    assert feed(scale, 1.0, 1999) == 2**16
    assert feed(scale, math.inf) == 2**15
    assert feed(scale, 1.0, 1999) == 2**15
    assert feed(scale, 1.0) == 2**16
    assert feed(scale, 1.0, 1999) == 2**16
    assert feed(scale, 1.0) == 2**17
    assert scale.value.data_ptr() == address


def test_stays_within_its_bounds():
    scale = LossScale(0)
    assert (feed(scale, math.nan, 15), can_halve(scale.value.item())) == (2, True)
    assert (feed(scale, math.nan, 3), can_halve(scale.value.item())) == (1, False)
    scale.load_state_dict(scale.state_dict() | {"value": 2**24, "finite_updates": 1999})
    assert feed(scale, 1.0) == 2**24


def test_a_fixed_scale_never_moves():
    scale = LossScale(128)
    scale.load_state_dict(LossScale(0).state_dict())
    assert (feed(scale, math.inf), feed(scale, 1.0, 2000), scale.is_dynamic) == (128, 128, False)


def test_a_dynamic_scale_takes_nothing_from_a_fixed_one():
    scale = LossScale(0)
    scale.load_state_dict(LossScale(1).state_dict())
    assert scale.value.item() == 2**16


def test_resumes_in_the_middle_of_a_run_of_finite_updates():
    original, resumed = LossScale(0), LossScale(0)
    feed(original, math.inf)
    feed(original, 1.0, 1998)
    resumed.load_state_dict(json.loads(json.dumps(original.state_dict())))
    assert [feed(resumed, 1.0), feed(resumed, 1.0)] == [2**15, 2**16]


@pytest.mark.parametrize("setting", [-1.0, math.inf, math.nan])
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(ValueError, match="loss_scale must be finite and at least 0"):
        LossScale(setting)
