"""FlatOptimizer's promises to the training loop: resuming, split tensors, and refusals."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ortsweep.optim.fallback import TorchKernels
from ortsweep.optim.flat import FlatOptimizer, Range
from ortsweep.optim.loss_scale import LossScale
from ortsweep.optim.rules import make_rule
from ortsweep.optim.table import CHUNK
from support.reference import ReferenceOptimizer

from .harness import NAMES, Problem, load_backend


@pytest.mark.parametrize("name", NAMES)
def test_weights_moments_and_count_are_the_whole_state(backend, name):
    original, resumed = (Problem(backend, name, [5, CHUNK + 3, 70]) for _ in range(2))
    for _ in range(3):
        original.randomize(original.gradients)
        original.optimizer.step(0.1)
    resumed.weights.copy_(original.weights)
    resumed.optimizer.applied_updates.fill_(3)
    for target, source in zip(resumed.optimizer.moments, original.optimizer.moments, strict=True):
        target.copy_(source)
    for _ in range(2):
        original.randomize(original.gradients)
        resumed.gradients.copy_(original.gradients)
        original.optimizer.step(0.1)
        resumed.optimizer.step(0.1)
    assert resumed.has_state(original.state())


def test_ranges_of_one_tensor_share_its_trust_ratio(backend):
    weights, gradients = backend.tensor([1, 2, 5, 300, 400]), backend.tensor([1, -2, 3, 4, -5])
    indices = {0: [2], 1: [0, 1, 3, 4]}
    reference = ReferenceOptimizer("lamb", {tensor: weights[at] for tensor, at in indices.items()})
    reference.step({tensor: gradients[at] for tensor, at in indices.items()}, 0.1)
    ranges = [Range(3, 2, 1), Range(2, 1, 0), Range(0, 2, 1)]
    FlatOptimizer(make_rule("lamb"), weights, gradients, ranges, [0, 0], kernels=backend.kernels).step(0.1)
    torch.testing.assert_close({tensor: weights[at].cpu() for tensor, at in indices.items()}, reference.weights)


class Ranks:
    """Three threads. Tensor 0 is cut in two, 1 is on one rank, 2 is on two, and the last rank holds nothing."""

    RANGES = ([Range(0, 30, 0), Range(120, 10, 2)], [Range(30, 70, 0), Range(100, 20, 1), Range(120, 10, 2)], [])
    WHOLE = (Range(0, 100, 0), Range(100, 20, 1), Range(120, 10, 2))

    def __init__(self, kernels, name):
        self.barrier, self.offered = threading.Barrier(3, timeout=30), []
        start = torch.linspace(0.01, 3, 130) ** 3
        self.weights, self.gradients = [start.clone() for _ in range(4)], [start.clone() for _ in range(4)]
        rule, decays = make_rule(name, max_norm=1.0), [0.0 if name == "sgd" else 0.1] * 3
        options = [{"all_reduce": self.all_reduce, "counted_elsewhere": copies} for copies in ([], [2], [])] + [{}]
        *self.optimizers, self.whole = (
            FlatOptimizer(rule, weights, gradients, ranges, decays, kernels=kernels, **extra)
            for weights, gradients, ranges, extra in zip(
                self.weights, self.gradients, (*self.RANGES, self.WHOLE), options, strict=True
            )
        )

    def all_reduce(self, sums):
        self.offered.append(sums.clone())
        self.barrier.wait()
        sums.copy_(sum(self.offered[-3:]))
        self.barrier.wait()

    def step(self):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda optimizer: optimizer.step(0.1), self.optimizers))


@pytest.mark.parametrize("backend_name", ["native-cpu", "torch-cpu"])
@pytest.mark.parametrize("name", NAMES)
def test_split_and_replicated_tensors_give_the_weights_of_one_process(backend_name, name):
    ranks = Ranks(load_backend(backend_name).kernels, name)
    for seed in range(3):
        for gradients in ranks.gradients:
            gradients.normal_(generator=torch.Generator().manual_seed(seed))
        ranks.step()
        ranks.whole.step(0.1)
    for optimizer, weights, ranges in zip(ranks.optimizers, ranks.weights, ranks.RANGES, strict=False):
        torch.testing.assert_close(optimizer.grad_norm, ranks.whole.grad_norm, rtol=1e-6, atol=0)
        torch.testing.assert_close(optimizer.trust_ratios, ranks.whole.trust_ratios, rtol=1e-6, atol=0)
        for offset, length, _ in ranges:
            torch.testing.assert_close(weights.narrow(0, offset, length), ranks.weights[3].narrow(0, offset, length))
    assert len(ranks.offered) == 3 * 3 * (2 if name == "lamb" else 1)


@pytest.mark.parametrize("position", [50, 125], ids=["in a slice", "in an uncounted copy"])
def test_an_overflow_on_one_rank_skips_the_update_on_all(position):
    ranks = Ranks(load_backend("native-cpu").kernels, "lamb")
    ranks.gradients[1][position] = math.inf
    ranks.step()
    assert [optimizer.applied_updates.item() for optimizer in ranks.optimizers] == [0, 0, 0]
    assert all(torch.equal(weights, ranks.weights[3]) for weights in ranks.weights[:3])


@pytest.mark.parametrize("name", NAMES)
def test_the_python_side_of_a_step_reads_no_value(name):
    """Tensors on the meta device raise when their values are asked for, which on a GPU would be a wait."""
    weights, gradients = torch.empty(2, 10, device="meta")
    optimizer = FlatOptimizer(make_rule(name), weights, gradients, [Range(0, 10, 0)], [0.0], kernels=TorchKernels())
    scale = LossScale(0, "meta")
    optimizer.step(0.1, scale.value)
    scale.update(optimizer.grad_norm)
    with pytest.raises(RuntimeError, match="meta"):
        optimizer.grad_norm.item()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ranges": [Range(0, 6, 0), Range(5, 2, 1)]}, "overlaps"),
        ({"ranges": [Range(8, 3, 0)]}, "outside the buffers"),
        ({"ranges": [Range(-1, 3, 0)]}, "outside the buffers"),
        ({"ranges": [Range(0, 3, 2)]}, "tensor id from 0 to 1"),
        ({"gradients": torch.zeros(9)}, "gradients must be a flat tensor of 10"),
        ({"decays": []}, "at least one tensor"),
        ({"decays": [0.0, -0.1]}, "decay must be finite and at least 0"),
        ({"rate_scales": [1.0]}, "one factor for each"),
        ({"rule": make_rule("sgd"), "moment_dtype": torch.float16}, "sgd has no moments"),
        ({"counted_elsewhere": [0]}, "needs all_reduce"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    arguments = {"rule": make_rule("lamb"), "weights": torch.zeros(10), "gradients": torch.zeros(10)}
    with pytest.raises(ValueError, match=message):
        FlatOptimizer(**arguments | {"ranges": [Range(0, 10, 0)], "decays": [0.0, 0.0]} | change)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("adamw", {}, "name must be"),
        ("adam", {"alpha": 1.0}, "alpha must be"),
        ("adam", {"beta": math.nan}, "beta must be"),
        ("adam", {"epsilon": -1.0}, "epsilon must be"),
        ("adam", {"weight_decay_mode": 2}, "weight_decay_mode must be 0 or 1"),
        ("sgd", {"max_norm": 0.0}, "max_norm must be above 0"),
        ("lamb", {"ratio_min": 2.0, "ratio_max": 1.0}, "ratio_min must be between"),
        ("adam", {"ratio_max": 5.0}, "ratio_max has no effect on adam"),
        ("sgd", {"alpha": 0.5}, "alpha has no effect on sgd"),
        ("lamb", {"weight_decay_mode": 1}, "weight_decay_mode has no effect on lamb"),
    ],
)
def test_a_bad_rule_is_refused(name, fields, message):
    with pytest.raises(ValueError, match=message):
        make_rule(name, **fields)
