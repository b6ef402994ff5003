import math
from functools import cache

import pytest
import torch

from ortsweep.errors import UserError
from ortsweep.parallel.backends.base import Alone
from ortsweep.parallel.data_parallel.replicas import ReplicaOptions
from ortsweep.parallel.mesh import Mesh
from support.reference import ReferenceOptimizer

from .simulation import DECAYS, RATE, SHAPES, Trainer, distance, gradient, initial_weights, on_threads

UPDATES, BATCH = 6, 6


def reference_step(optimizer, update, samples):
    mean = {t: sum(gradient(t, w, update, s) for s in samples) / len(samples) for t, w in optimizer.w.items()}
    optimizer.step(mean, RATE)


@cache
def reference(rule):
    optimizer = ReferenceOptimizer(rule, initial_weights(), decays=dict(enumerate(DECAYS)))
    for update in range(1, UPDATES + 1):
        reference_step(optimizer, update, range(BATCH))
    return optimizer


def assert_near(weights, expected):
    for tensor, values in weights.items():
        assert distance(values, expected[tensor]) < 1e-6, tensor


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("rule", "ranks", "stage", "group_size"),
    [
        ("lamb", 1, 2, 1024),
        ("lamb", 2, 0, 1024),
        ("lamb", 3, 1, 1024),
        ("lamb", 2, 2, 1024),
        ("lamb", 3, 2, 1),
        ("lamb", 6, 2, 10**6),
        ("adam", 3, 1, 1),
        ("sgd", 2, 2, 3000),
    ],
)
def test_replicas_give_the_weights_of_one_float64_process(rule, ranks, stage, group_size, overlap):
    options = ReplicaOptions(stage, group_size, overlap=overlap)
    trainers = on_threads(lambda world: Trainer(world, options, rule).train(UPDATES, BATCH, scale=1024.0), ranks)
    assert_near(trainers[0].weights, reference(rule).w)
    for trainer in trainers:
        assert torch.equal(trainer.flat, trainers[0].flat)
        assert torch.equal(trainer.half, trainer.flat.half())


def test_buckets_and_overlap_do_not_change_a_bit():
    results = [
        on_threads(lambda world, options=options: Trainer(world, options).train(3, BATCH).flat, 3)[0]
        for options in (ReplicaOptions(), ReplicaOptions(0, 1, overlap=True), ReplicaOptions(0, 3000, overlap=True))
    ]
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("stage", [1, 2])
def test_the_parts_assemble_whole_moments(stage):
    trainers = on_threads(lambda world: Trainer(world, ReplicaOptions(stage)).train(UPDATES, BATCH), 3)
    pieces = {tensor: [] for tensor in SHAPES}
    for trainer in trainers:
        first_moments = trainer.optimizer.moments[0]
        assert abs(len(first_moments) - len(trainer.flat) / 3) <= 16
        for part in trainer.replicas.parts:
            assert part.first == sum(map(len, pieces[part.tensor]))
            pieces[part.tensor].append(first_moments.narrow(0, part.offset, part.length))
    assert len(pieces[4]) == 3
    assert_near({tensor: torch.cat(each) for tensor, each in pieces.items()}, reference("lamb").m)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_more_ranks_than_there_is_to_share(stage):
    trainers = on_threads(lambda world: Trainer(world, ReplicaOptions(stage), tensors=[0]).train(2, 3), 3)
    assert_near(trainers[2].weights, Trainer(Alone(), ReplicaOptions(), tensors=[0]).train(2, 3).weights)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_a_stage_with_nothing_to_train(stage):
    trainers = on_threads(lambda world: Trainer(world, ReplicaOptions(stage), tensors=[]).train(2, 4), 2)
    assert trainers[0].optimizer.grad_norm == 0


@pytest.mark.parametrize(
    "options",
    [ReplicaOptions(0), ReplicaOptions(1, overlap=True), ReplicaOptions(2), ReplicaOptions(2, 1, overlap=True)],
    ids=str,
)
def test_tensors_tied_across_stages(options):
    def stage(world):
        mesh = Mesh(world, data=3, pipeline=2)
        tied = dict.fromkeys([1, 5], mesh.across([0, 1]))
        tensors = [[0, 1, 2, 3, 5], [5, 4, 6, 1, 7]][mesh.stage]
        copies = {*(tied if mesh.stage else ()), *(tensors if mesh.replica and not options.zero_stage else ())}

        def share_of_gradient(tensor, *others):
            return gradient(tensor, *others) * ([0.25, 0.75][mesh.stage] if tensor in tied else 1)

        trainer = Trainer(mesh.data, options, tensors=tensors, tied=tied, sums_over=world, copies=copies)
        return trainer.train(UPDATES, BATCH, gradient=share_of_gradient).weights

    first, *_, last = on_threads(stage, 6)
    assert_near(first | last, reference("lamb").w)
    assert torch.equal(first[1], last[1]) and torch.equal(first[5], last[5])


def test_replicas_that_step_alone_average_their_weights():
    optimizers = [ReferenceOptimizer("lamb", initial_weights(), decays=dict(enumerate(DECAYS))) for _ in range(2)]
    expected = []
    for update in range(1, 6):
        for rank, optimizer in enumerate(optimizers):
            reference_step(optimizer, update, range(rank, 4, 2))
        if update in (3, 5):
            mean = {tensor: (optimizers[0].w[tensor] + optimizers[1].w[tensor]) / 2 for tensor in SHAPES}
            optimizers[0].w, optimizers[1].w = mean, dict(mean)
        expected.append([dict(optimizer.w) for optimizer in optimizers])

    def replica(world):
        trainer = Trainer(world, ReplicaOptions(auto_sync_gradients=False, sync_period=3))
        for update in range(1, 6):
            trainer.update(update, 4, last=update == 5)
            assert_near(trainer.weights, expected[update - 1][world.rank])
            assert torch.equal(trainer.half, trainer.flat.half())
        return world.traffic.bytes_sent / trainer.flat.nbytes

    assert on_threads(replica, 2) == pytest.approx([2, 2], abs=0.01)


def test_replicas_that_step_alone_take_their_own_mean():
    """SGD is linear, so averaging after each step is then the same as averaging gradients."""
    options = ReplicaOptions(auto_sync_gradients=False)
    trainers = on_threads(lambda world: Trainer(world, options, "sgd").train(UPDATES, BATCH), 3)
    assert_near(trainers[0].weights, reference("sgd").w)


@pytest.mark.parametrize("poison", [math.inf, math.nan])
@pytest.mark.parametrize("victim", [0, 4])
@pytest.mark.parametrize(
    "options",
    [
        *(ReplicaOptions(stage, compression=compression) for stage in range(3) for compression in (None, "bfloat16")),
        ReplicaOptions(compression="powersgd"),
        ReplicaOptions(auto_sync_gradients=False, sync_period=9),
    ],
)
def test_an_overflow_on_one_rank_skips_the_update_on_all(options, victim, poison):
    def overflowing(tensor, weights, update, sample):
        values = gradient(tensor, weights, update, sample)
        if (tensor, sample) == (victim, 1):
            values[2] = poison
        return values

    def replica(world):
        trainer = Trainer(world, options)
        trainer.update(1, 2)
        before = trainer.flat.clone()
        trainer.update(2, 2, gradient=overflowing)
        assert not trainer.optimizer.grad_norm.isfinite() and torch.equal(trainer.flat, before)
        assert all(state.isfinite().all() for state in trainer.replicas.state.values())
        trainer.update(3, 2)
        return trainer.optimizer.applied_updates.item()

    assert on_threads(replica, 2) == [2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero_stage": 1, "auto_sync_gradients": False}, "only its slice"),
        ({"zero_stage": 2, "compression": "powersgd"}, "PowerSGD"),
        ({"auto_sync_gradients": False, "compression": "bfloat16"}, "none to compress"),
    ],
)
def test_options_that_exclude_each_other(options, message):
    with pytest.raises(UserError, match=message):
        ReplicaOptions(**options)
