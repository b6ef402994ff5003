import copy

import pytest
import torch
from sklearn.datasets import load_digits

from ortsweep.parallel.data_parallel.replicas import ReplicaOptions, Replicas

from .simulation import Trainer, distance, lay_out, on_threads

METHODS = [
    ReplicaOptions(compression="bfloat16"),
    ReplicaOptions(1, compression="bfloat16"),
    ReplicaOptions(2, compression="bfloat16", overlap=True),
    ReplicaOptions(compression="powersgd"),
    ReplicaOptions(compression="powersgd", overlap=True),
]


def constant_gradient(rank, length):
    return torch.randn(length, generator=torch.Generator().manual_seed(rank))


def mean_received(options, gradients, shape, scales):
    """Of gradients that stay the same while the loss scale changes. Returns it unscaled, with each rank's residual."""

    def replica(world):
        ranges, size = lay_out({0: len(gradients[0])})
        replicas = Replicas(world, torch.zeros(size), ranges, options, shapes={0: shape})
        total = torch.zeros_like(replicas.optimizer_view.gradients, dtype=torch.float64)
        for update, scale in enumerate(scales, 1):
            replicas.begin(torch.tensor([scale]), accumulate=False)
            replicas.gradient_of[0].copy_(gradients[world.rank] * scale)
            replicas.ready(1, last_micro_batch=True)
            replicas.before_step()
            total += replicas.optimizer_view.gradients / scale
            replicas.after_step(update, torch.ones(1), last_update=False)
        return total / len(scales), replicas.state["residual/0"].flatten()

    means, residuals = zip(*on_threads(replica, 2), strict=True)
    assert options.zero_stage or torch.equal(*means)
    return torch.cat(means) if options.zero_stage else means[0], residuals


@pytest.mark.parametrize("options", METHODS[:3])
@pytest.mark.parametrize("magnitude", [1e-9, 1e3])
def test_what_rounding_drops_is_sent_later_at_any_scale(options, magnitude):
    # Where the other rank has zeros, the sum itself needs no rounding.
    gradients = [constant_gradient(rank, 1600) * magnitude * (torch.arange(1600) % 2 == rank) for rank in range(2)]
    once, _ = mean_received(options, gradients, (40, 40), [1.0])
    often, _ = mean_received(options, gradients, (40, 40), [2.0**24, 1.0, 2.0**9, 2.0**8] * 16)
    assert 2**-10 < distance(once, sum(gradients)) < 2**-8
    assert distance(often, sum(gradients)) < 2**-8 / 32


def test_bfloat16_slices_of_a_bucket_longer_than_is_converted_at_once():
    gradients = [constant_gradient(rank, 2**20 + 4096) for rank in range(2)]
    received, _ = mean_received(METHODS[1], gradients, (2**20 + 4096,), [1.0])
    assert torch.equal(received.bfloat16(), gradients[0].bfloat16() + gradients[1].bfloat16())


def test_power_sgd_loses_nothing_under_a_changing_scale():
    gradients = [constant_gradient(rank, 60 * 80) for rank in range(2)]
    scales = [2.0**24, 1.0, 2.0**9, 2.0**8] * 50
    once, _ = mean_received(METHODS[3], gradients, (60, 80), [1.0])
    often, residuals = mean_received(METHODS[3], gradients, (60, 80), scales)
    assert torch.linalg.matrix_rank(once.view(60, 80).float()) == 2
    assert distance(often + sum(residuals) / len(scales), sum(gradients)) < 1e-5
    assert distance(often, sum(gradients)) < 0.15 < 0.9 < distance(once, sum(gradients))


@pytest.mark.parametrize("options", METHODS)
def test_its_state_resumes_bit_identically(options):
    def replica(world):
        def state_of(trainer, with_compression=True):
            optimizer, compression = trainer.optimizer, trainer.replicas.state.values() if with_compression else ()
            return [trainer.flat, optimizer.applied_updates, *optimizer.moments, *compression]

        original, resumed, forgetful = Trainer(world, options).train(3, 4), *(Trainer(world, options) for _ in "ab")
        for trainer in (resumed, forgetful):
            for target, source in zip(state_of(trainer, trainer is resumed), state_of(original), strict=False):
                target.copy_(source)
        for trainer in (original, resumed, forgetful):
            for update in (4, 5):
                trainer.update(update, 4)
        return torch.equal(resumed.flat, original.flat), torch.equal(forgetful.flat, original.flat)

    assert on_threads(replica, 2) == [(True, False)] * 2


def test_compressed_training_sends_less_and_learns_digits_as_well():
    features, labels = map(torch.tensor, load_digits(return_X_y=True))
    features = features.float() / 16
    torch.manual_seed(0)
    order = torch.randperm(len(labels))
    train, test = order[:1300], order[1300:]
    batches = train[torch.randint(len(train), (300, 2, 32))]
    initial = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))

    def replica(world, compression):
        model = copy.deepcopy(initial)
        weights = dict(enumerate(model.parameters()))
        ranges, size = lay_out({tensor: each.numel() for tensor, each in weights.items()})
        shapes = {tensor: each.shape for tensor, each in weights.items()}
        replicas = Replicas(world, torch.zeros(size), ranges, ReplicaOptions(compression=compression), shapes=shapes)
        for tensor, each in weights.items():
            each.grad = replicas.gradient_of[tensor].view_as(each)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
        for batch in batches[:, world.rank]:
            replicas.begin(accumulate=True)
            (torch.nn.functional.cross_entropy(model(features[batch]), labels[batch]) / 2).backward()
            replicas.before_step()
            optimizer.step()
        return (model(features[test]).argmax(1) == labels[test]).float().mean().item(), world.traffic.bytes_sent

    (exact, exact_bytes), (rounded, rounded_bytes), (factored, factored_bytes) = (
        on_threads(lambda world, method=method: replica(world, method), 2)[0]
        for method in (None, "bfloat16", "powersgd")
    )
    assert exact > 0.95 and min(rounded, factored) > exact - 0.02
    assert rounded_bytes * 2 == exact_bytes and factored_bytes * 10 <= exact_bytes
