"""Rates and decays for each tensor, momentum and the average, against torch's optimizers and plain formulas."""

import math

import pytest
import torch

from ortsweep.optim.average import WeightAverage
from ortsweep.optim.flat import FlatOptimizer, Range
from ortsweep.optim.rules import make_rule
from support.reference import ReferenceOptimizer

SIZES, SCALES, DECAYS = [700, 33, 5], [1, 0.25, 0], [0.1, 0.3, 0.2]


def trained(backend, rule):
    """Returns the initial weights, each step's gradients and the final weights. A fourth step overflows."""
    start, *gradients = torch.randn(4, sum(SIZES), generator=torch.Generator().manual_seed(0))
    weights, gradient = start.clone().to(backend.device), torch.zeros(sum(SIZES), device=backend.device)
    ranges = [Range(sum(SIZES[:number]), size, number) for number, size in enumerate(SIZES)]
    optimizer = FlatOptimizer(rule, weights, gradient, ranges, DECAYS, rate_scales=SCALES, kernels=backend.kernels)
    for each in [gradients[0], gradients[0] * math.inf, *gradients[1:]]:
        gradient.copy_(8 * each)
        optimizer.step(0.1, torch.tensor([8.0], device=backend.device))
    return start.double().split(SIZES), [each.double().split(SIZES) for each in gradients], weights.cpu().double()


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}])
def test_sgd_is_that_of_torch(backend, options):
    weights, gradients, final = trained(backend, make_rule("sgd", **options))
    groups = zip(weights, SCALES, DECAYS, strict=True)
    optimizer = torch.optim.SGD([{"params": [w], "lr": 0.1 * s, "weight_decay": d} for w, s, d in groups], **options)
    for step in gradients:
        for weight, gradient in zip(weights, step, strict=True):
            weight.grad = gradient
        optimizer.step()
    torch.testing.assert_close(final, torch.cat(weights), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("name", "options"), [("adam", {}), ("adam", {"weight_decay_mode": 1}), ("lamb", {})])
def test_each_tensor_steps_as_it_would_alone_at_its_rate(backend, name, options):
    weights, gradients, final = trained(backend, make_rule(name, max_norm=None, **options))
    for number, found in enumerate(final.split(SIZES)):
        alone = ReferenceOptimizer(name, {0: weights[number]}, decays={0: DECAYS[number]}, max_norm=None, **options)
        for step in gradients:
            alone.step({0: step[number]}, 0.1 * SCALES[number])
        torch.testing.assert_close(found, alone.weights[0], rtol=1e-6, atol=1e-6)


def test_the_average_leaves_out_the_start_and_skipped_updates():
    average = WeightAverage(weights := torch.full([3], 100.0), 0.5)
    for value, norm in [(100, math.inf), (1, 1), (1, math.nan), (2, 1), (4, 1)]:
        weights.fill_(value)
        average.update(torch.tensor([norm], dtype=torch.float64))
    average.swap()
    assert weights.tolist() == pytest.approx([(1 / 4 + 2 / 2 + 4) / (1 / 4 + 1 / 2 + 1)] * 3)
    assert average.values.tolist() == [4] * 3
