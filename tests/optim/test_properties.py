"""Every backend against the float64 reference, on seeded random tensors."""

import math
import random

import pytest
import torch

from ortsweep.optim.table import CHUNK

from .harness import NAMES, NARROW, TYPES, Problem, load_backend, type_names

AWKWARD_SIZES = [0, 1, 2, 7, 15, 16, 17, 255, 257, 0, 2049, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 13]
NON_FINITE = [math.inf, -math.inf, math.nan]


def random_rule(name, generator):
    choices = {"max_norm": [None, 0.3, 1e4]}
    if name != "sgd":
        choices |= {"alpha": [0, 0.5, 0.9], "beta": [0, 0.9, 0.999], "epsilon": [1e-8, 1e-6, 1e-2]}
        choices |= {"do_bias_correction": [True, False]}
    if name == "adam":
        choices |= {"weight_decay_mode": [0, 1]}
    if name == "lamb":
        choices |= {"ratio_min": [None, 0.05], "ratio_max": [None, 0.5]}
    return {field: generator.choice(values) for field, values in choices.items()}


@pytest.mark.parametrize("types", TYPES, ids=type_names)
@pytest.mark.parametrize("name", NAMES)
def test_every_type_combination(backend, name, types):
    seed = TYPES.index(types)
    half = None if types[0] is torch.float64 else [None, *NARROW][(seed + seed // 3) % 3]
    problem = Problem(backend, name, AWKWARD_SIZES, seed=seed, types=types, half=half)
    for loss_scale in (None, 128.0, 3.0):
        problem.randomize(problem.gradients, loss_scale or 1.0)
        problem.check_step(loss_scale=loss_scale)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", NAMES)
def test_random_tensor_lists_and_rules(backend, name, seed):
    generator = random.Random(seed)
    sizes = [generator.choice([*AWKWARD_SIZES, generator.randrange(3 * CHUNK)]) for _ in range(generator.randint(1, 8))]
    types = TYPES[-1] if seed % 3 == 0 else TYPES[0]
    problem = Problem(backend, name, sizes, seed=seed, types=types, **random_rule(name, generator))
    for _ in range(3):
        problem.randomize(problem.gradients)
        problem.check_step(generator.choice([0.01, 0.5]), generator.choice([None, 16.0]))


@pytest.mark.parametrize("name", NAMES)
def test_more_than_1024_tensors(backend, name):
    sizes = [0 if tensor % 97 == 0 else 3 + tensor % 41 for tensor in range(1100)]
    Problem(backend, name, sizes).check_step()


def test_a_tensor_with_more_chunks_than_a_block_has_threads(backend):
    Problem(backend, "lamb", [5, 260 * CHUNK + 3]).check_step()


@pytest.mark.parametrize("name", NAMES)
def test_twenty_updates_stay_with_the_reference(backend, name):
    problem = Problem(backend, name, [3, 100, CHUNK + 5])
    for _ in range(20):
        problem.randomize(problem.gradients)
        problem.step(0.02)
    for tensor, actual in problem.by_id(problem.weights).items():
        expected = problem.reference.weights[tensor]
        assert (actual - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize(("max_norm", "length"), [(2.0, 2.0), (6.0, 5.0), (None, 5.0)])
def test_clipping_compares_the_unscaled_norm(backend, max_norm, length):
    problem = Problem(backend, "sgd", [1, 1], max_norm=max_norm)
    for weight, gradient, value in zip(*map(problem.split, (problem.weights, problem.gradients)), (3, 4), strict=True):
        weight.zero_()
        gradient.fill_(value * 1024)
    problem.check_step(1.0, loss_scale=1024.0)
    assert problem.optimizer.grad_norm.item() == 5
    assert torch.cat(problem.split(problem.weights)).norm().item() == pytest.approx(length)


def test_a_zero_norm_gives_ratio_one_whatever_the_bounds(backend):
    problem = Problem(backend, "lamb", [40, 40, 40, 0], decay=0.0, ratio_min=2.0, ratio_max=2.0)
    problem.split(problem.weights)[0].zero_()
    problem.split(problem.gradients)[1].zero_()
    problem.check_step()
    assert problem.optimizer.trust_ratios.tolist() == [1, 1, 2, 1]


def test_ratios_are_clamped_at_both_ends(backend):
    problem = Problem(backend, "lamb", [40, 40, 40], decay=0.0, ratio_min=0.05, ratio_max=5.0)
    for weights, value in zip(problem.split(problem.weights), (1e-3, 1.0, 1e3), strict=True):
        weights.fill_(value)
    problem.check_step()
    assert problem.optimizer.trust_ratios.tolist() == [0.05, pytest.approx(1, rel=0.1), 5]


@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("gradient_type", [torch.float32, *NARROW], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_one_non_finite_gradient_skips_the_update(backend, name, gradient_type, value):
    types = torch.float32, gradient_type, torch.float32
    problem = Problem(backend, name, [9, CHUNK + 21], types=types, half=torch.float16)
    problem.check_step()
    state, ratios = problem.state(), problem.optimizer.trust_ratios.clone()
    for position in (0, 1000, -1):
        problem.randomize(problem.gradients)
        problem.split(problem.gradients)[1][position] = value
        assert not math.isfinite(problem.step())
        assert not problem.optimizer.grad_norm.isfinite()
        assert problem.has_state(state)
        assert torch.equal(problem.optimizer.trust_ratios, ratios)
    problem.randomize(problem.gradients)
    problem.check_step()
    assert problem.optimizer.applied_updates.item() == 2


@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("poisoned", ["weights", "first moment", "second moment"])
@pytest.mark.parametrize("ratio_max", [None, 5.0])
def test_lamb_contains_a_non_finite_element(backend, ratio_max, poisoned, value):
    problem = Problem(backend, "lamb", [300, 300], ratio_max=ratio_max)
    problem.check_step()
    problem.randomize(problem.gradients)
    buffers = problem.weights, *problem.optimizer.moments
    target = buffers[["weights", "first moment", "second moment"].index(poisoned)]
    problem.split(target)[0][[0, 150, 299]] = value
    problem.check_step()
    assert sum((~buffer.isfinite()).sum().item() for buffer in buffers) == 3


def test_lamb_keeps_a_weight_that_would_overflow(backend):
    problem = Problem(backend, "lamb", [2], decay=0.0, ratio_min=1.0, ratio_max=1.0, epsilon=0.0)
    problem.split(problem.weights)[0].fill_(3e38)
    problem.split(problem.gradients)[0].copy_(torch.tensor([-0.5, 0.5]))
    problem.optimizer.step(1e38)
    assert problem.split(problem.weights)[0].tolist() == pytest.approx([3e38, 2e38])


def test_lamb_drops_a_direction_that_float16_cannot_hold(backend):
    problem = Problem(backend, "lamb", [4], types=(torch.float32, torch.float16, torch.float32), decay=1.0)
    weights, first_moments = problem.split(problem.weights)[0], problem.split(problem.optimizer.moments[0])[0]
    weights.copy_(torch.tensor([1e5, 1e4, 1e4, 1e4]))
    problem.optimizer.step(0.01)
    assert (weights[0].item(), first_moments[0].item()) == (1e5, 0)
    assert (weights[1:] < 1e4).all()


@pytest.mark.parametrize("types", [TYPES[0], TYPES[5], TYPES[-1]], ids=type_names)
@pytest.mark.parametrize("name", NAMES)
def test_cpu_results_do_not_depend_on_the_thread_count(name, types, set_threads):
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        # Large enough to be given five threads.
        problem = Problem(
            load_backend("native-cpu"), name, [2_000_003, *AWKWARD_SIZES, 700_001], types=types, max_norm=1
        )
        for _ in range(2):
            problem.optimizer.step(0.1)
        results.append((problem.state(), problem.optimizer.grad_norm.item()))
        assert problem.has_state(results[0][0])
        assert results[-1][1] == results[0][1]
