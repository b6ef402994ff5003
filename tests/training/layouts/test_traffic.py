"""The settings that change what replicas send."""

import math

import numpy as np
import pytest

from ortsweep.store.programs import load_program
from support.layouts import layout, trained
from support.project import final_weights, metrics, record, relative_error

pytestmark = pytest.mark.usefixtures("transformer")


def performance(**sharding):
    return record(trained(layout(dp=2, **sharding)), "perf.json")


def test_an_update_sends_each_gradient_once():
    trial = trained(layout(dp=2))
    found = record(trial, "perf.json")
    gradient_bytes = 4 * sum(map(math.prod, load_program(trial.inputs.artifacts).trainable.values()))
    assert [rank["bytes_sent"] for rank in found["ranks"]] == pytest.approx([20 * gradient_bytes] * 2, rel=0.02)
    assert found["bytes_sent"] == sum(rank["bytes_sent"] for rank in found["ranks"])
    assert all(found["seconds"][key] > 0 for key in ("compute", "communication", "optimizer", "data"))
    assert record(trained({}), "perf.json")["bytes_sent"] == 0


def test_larger_groups_make_fewer_messages():
    counts = [performance(minimum_parameter_group_size=size)["ranks"][0]["messages"] for size in (1, 1024, 10**6)]
    assert counts[0] > 2 * counts[1] > 4 * counts[2]


@pytest.mark.parametrize(("method", "share"), [("bfloat16", 0.51), ("powersgd", 0.5)])
def test_compression_sends_less_and_still_learns(method, share):
    sharding = {"enable_gradient_compression": True, "compression_method": method}
    assert performance(**sharding)["bytes_sent"] < share * performance()["bytes_sent"]
    exact, compressed = (metrics(trained(layout(dp=2, **each)), "loss") for each in ({}, sharding))
    assert compressed != exact
    assert np.mean(compressed[-5:]) == pytest.approx(np.mean(exact[-5:]), rel=0.05)


def test_averaging_weights_after_each_plain_step_equals_averaging_gradients():
    plain = {"training_optimizer_name": "SGD", "optimizer.max_norm": None, "lr_params.initial_lr": 0.05}
    manual, expected = (final_weights(trained(each | plain)) for each in (layout(dp=2, auto_sync_gradients=False), {}))
    assert max(relative_error(manual[name], expected[name]) for name in expected if name.endswith("weight")) < 1e-4


def test_a_sync_period_divides_the_traffic():
    every, fifth = (performance(auto_sync_gradients=False, sync_period=period)["bytes_sent"] for period in (1, 5))
    assert every / fifth == pytest.approx(5, rel=0.02)
