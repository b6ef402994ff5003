import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ortsweep.parallel import RankError
from ortsweep.parallel.data_parallel.buckets import make_buckets
from ortsweep.parallel.data_parallel.replicas import ReplicaOptions, Replicas

from .simulation import Trainer, lay_out, on_threads


def test_buckets_reach_the_minimum():
    ranges, _ = lay_out(dict(enumerate([10, 500, 600, 2000, 5, 7, 1024, 3])))
    assert [each.tensors for each in make_buckets(ranges, 1024)] == [[0, 1, 2], [3], [4, 5, 6, 7]]
    assert [each.tensors for each in make_buckets(ranges, 1024, alone={4})] == [[0, 1, 2], [3], [4], [5, 6, 7]]
    assert len(make_buckets(ranges, 1)) == 8
    with pytest.raises(ValueError, match="in order"):
        make_buckets(ranges[::-1], 1)


@pytest.mark.parametrize(
    ("options", "messages", "whole_gradients_sent"),
    [
        (ReplicaOptions(0, 64), 40, 1),
        (ReplicaOptions(0, 64, overlap=True), 40, 1),
        (ReplicaOptions(0, 640, overlap=True), 4, 1),
        (ReplicaOptions(1, 64), 40 + 1, 0.5 + 0.5),
        (ReplicaOptions(2, 64), 3 * 8 + 1, 3 * 0.5 + 0.5),
        (ReplicaOptions(2, 640), 3 * 4 + 1, 3 * 0.5 + 0.5),
    ],
)
def test_what_an_update_of_three_micro_batches_sends(options, messages, whole_gradients_sent):
    ranges, size = lay_out(dict.fromkeys(range(40), 64))

    def replica(world):
        replicas = Replicas(world, torch.zeros(size), ranges, options)
        replicas.begin(accumulate=True)
        for micro_batch in range(3):
            for count in range(1, len(replicas.buckets) + 1):
                replicas.ready(count, last_micro_batch=micro_batch == 2)
        replicas.before_step()
        replicas.after_step(1, torch.ones(1), last_update=False)
        return world.traffic.messages, world.traffic.bytes_sent

    assert on_threads(replica, 2) == [(messages, whole_gradients_sent * 4 * size)] * 2


@pytest.mark.parametrize("overlap", [False, True])
def test_stage_2_holds_a_slice_and_the_longest_bucket(overlap):
    ranges, size = lay_out({tensor: 1024 if tensor % 5 else 4096 for tensor in range(20)})
    replicas, _ = on_threads(
        lambda world: Replicas(world, torch.zeros(size), ranges, ReplicaOptions(2, overlap=overlap)), 2
    )
    storages = [each.untyped_storage() for each in (*replicas.gradient_of.values(), replicas.optimizer_view.gradients)]
    held = sum({each.data_ptr(): each.nbytes() // 4 for each in storages}.values())
    assert held == size // 2 + 4096 * (1 + overlap)
    assert replicas.cuts == [1, 5, 6, 10, 11, 15, 16, 20]


def test_stage_2_refuses_a_missed_cut():
    def make(world):
        return Trainer(world, ReplicaOptions(2)).replicas

    with pytest.raises(RankError, match="reuses its memory after 1 buckets"):
        on_threads(lambda world: make(world).ready(3, last_micro_batch=True), 2)
    with pytest.raises(RankError, match="each of the cuts"):
        on_threads(lambda world: make(world).before_step(), 2)


class LargestAllocation(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view and not operator._schema.is_mutable:
            self.bytes = max(self.bytes, result.nbytes)
        return result


@pytest.mark.parametrize(
    "options", [ReplicaOptions(0), ReplicaOptions(1), ReplicaOptions(2), ReplicaOptions(1, compression="bfloat16")]
)
def test_an_update_makes_no_large_temporary(options):
    ranges, size = lay_out(dict.fromkeys(range(2), 2**22))

    def replica(world):
        replicas = Replicas(world, torch.zeros(size), ranges, options)
        with LargestAllocation() as largest:
            replicas.begin(accumulate=True)
            for cut in replicas.cuts:
                replicas.ready(cut, last_micro_batch=True)
            replicas.before_step()
            replicas.after_step(1, torch.ones(1), last_update=False)
        return largest.bytes

    assert 0 < max(on_threads(replica, 3)) <= 4 * size / 8
